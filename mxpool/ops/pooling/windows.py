"""A pooling is a table of windows per axis. This module builds the tables.

Fixed, dilated, global and adaptive pooling differ only in the builder. To add a
`pooling_convention`, add one function to `CONVENTIONS`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mxpool.core.layout import ceil_div

Table = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Windows:
    """Window `i` of an axis taps ``origin[i] + step * j`` for every ``j < taps[i]``.

    The data is ``[0, length)``. Padding is everything else below `padded_end`, and taps from there
    on do not exist. Neither a window's first tap nor its last lies before the previous window's.
    """

    length: int
    origin: Table
    taps: Table
    step: int
    padded_end: int

    def taps_below(self, end: int) -> Table:
        """How many taps of each window lie below `end`."""
        return np.minimum(np.maximum(ceil_div(end - self.origin, self.step), 0), self.taps)

    def in_data(self) -> tuple[Table, Table]:
        """Each window's first tap in the data (0 if it has none), and how many it has there."""
        skipped = self.taps_below(0)
        count = self.taps_below(self.length) - skipped
        return np.where(count > 0, self.origin + skipped * self.step, 0), count

    def as_sliding(self) -> Sliding | None:
        """The `valid` window that has this table, if the windows are evenly spaced."""
        origin, kernel = self.origin, int(self.taps[0])
        stride = int(origin[1] - origin[0]) if len(origin) > 1 else self.length - int(origin[0])
        if stride < 1 or (np.diff(origin) != stride).any() or (self.taps != kernel).any():
            return None
        dilate = self.step if kernel > 1 else 1
        end = int(origin[-1]) + (kernel - 1) * dilate + 1
        return Sliding(kernel, stride, -int(origin[0]), max(end - self.length, 0), dilate)


class Extent(NamedTuple):
    """What a convention decides: the padding on each side, and the number of windows."""

    before: int
    after: int
    outputs: int


@dataclass(frozen=True)
class Sliding:
    """A window of fixed size that moves by a fixed stride."""

    kernel: int
    stride: int = 1
    pad: int = 0
    pad_end: int = 0
    dilate: int = 1
    convention: str = "valid"

    @property
    def span(self) -> int:
        return self.dilate * (self.kernel - 1) + 1

    def travel(self, length: int) -> int:
        """How far the window can move inside the padded data. Negative if it does not fit."""
        return length + self.pad + self.pad_end - self.span

    def outputs(self, length: int) -> int:
        return CONVENTIONS[self.convention](self, length).outputs

    def windows(self, length: int) -> Windows:
        before, after, outputs = CONVENTIONS[self.convention](self, length)
        origin = np.arange(outputs, dtype=np.int64) * self.stride - before
        taps = np.full(outputs, self.kernel, np.int64)
        return Windows(length, origin, taps, self.dilate, length + after)


@dataclass(frozen=True)
class Adaptive:
    """`size` windows that together cover the axis. One is global pooling; None keeps the length."""

    size: int | None

    def outputs(self, length: int) -> int:
        return length if self.size is None else self.size

    def windows(self, length: int) -> Windows:
        outputs = self.outputs(length)
        edges = np.arange(outputs + 1, dtype=np.int64) * length
        origin = edges[:-1] // outputs
        return Windows(length, origin, ceil_div(edges[1:], outputs) - origin, 1, length)


WindowBuilder = Sliding | Adaptive


def _valid(window: Sliding, length: int) -> Extent:
    """Only windows that fit in the padded data."""
    return Extent(window.pad, window.pad_end, window.travel(length) // window.stride + 1)


def _ceil(window: Sliding, length: int) -> Extent:
    """Also a last window that sticks out, if it starts before the data ends."""
    outputs = ceil_div(window.travel(length), window.stride) + 1
    starts_past_data = (outputs - 1) * window.stride >= length + window.pad
    return Extent(window.pad, window.pad_end, outputs - starts_past_data)


def _full(window: Sliding, length: int) -> Extent:
    """Also a last window that sticks out, even if it holds no data. The first must fit."""
    travel = window.travel(length)
    outputs = ceil_div(travel, window.stride) + 1 if travel >= 0 else 0
    return Extent(window.pad, window.pad_end, outputs)


def _same(window: Sliding, length: int) -> Extent:
    """One window per stride, from the start of the data, clipped at its end."""
    return Extent(0, 0, ceil_div(length, window.stride))


def _same_upper(window: Sliding, length: int) -> Extent:
    """One window per stride, centred by padding. The odd pad goes last."""
    outputs = ceil_div(length, window.stride)
    padding = max((outputs - 1) * window.stride + window.span - length, 0)
    return Extent(padding // 2, padding - padding // 2, outputs)


def _same_lower(window: Sliding, length: int) -> Extent:
    """As `same_upper`, but the odd pad goes first."""
    before, after, outputs = _same_upper(window, length)
    return Extent(after, before, outputs)


CONVENTIONS: dict[str, Callable[[Sliding, int], Extent]] = {
    "valid": _valid,
    "full": _full,
    "ceil": _ceil,
    "same": _same,
    "same_upper": _same_upper,
    "same_lower": _same_lower,
}
