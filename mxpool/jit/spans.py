"""A loop over adjacent elements, a vector at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from . import memory
from .control import counting, when
from .vector import Value


class Span(NamedTuple):
    """One vector's worth of the elements."""

    start: Value
    lanes: int
    #: The elements that are left, where they may be fewer than a vector.
    left: Value | None

    def load(self, first: Value) -> Value:
        """`first` points to element 0. Lanes past the end are 0."""
        place = memory.address(first, first.type.pointee, self.start)
        if self.left is None:
            return memory.load(place, self.lanes)
        return memory.load_lanes(place, self.lanes, self.left)

    def store(self, first: Value, value: Value) -> None:
        place, value = (
            memory.address(first, first.type.pointee, self.start),
            value.splat(self.lanes),
        )
        if self.left is None:
            memory.store(place, value)
        else:
            memory.store_lanes(place, value, self.left)


def for_spans(length: Value, lanes: int, body: Callable[[Span], None]) -> None:
    """Emits `body` twice: for the whole vectors, and for a last partial one."""
    left = length % lanes
    with counting(0, length - left, lanes) as start:
        body(Span(start, lanes, None))
    with when(left > 0):
        body(Span(length - left, lanes, left))
