"""Shapes, axis orders, and the view ``(outer, spatial..., inner)`` of flat memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from .errors import OperatorError

Shape = tuple[int, ...]
Integers = TypeVar("Integers", int, NDArray[np.int64])

#: The length of an axis that shape inference does not know yet.
UNKNOWN = -1


def ceil_div(a: Integers, b: int) -> Integers:
    return -(-a // b)


def strides_of(shape: Shape) -> Shape:
    """In elements, of a C-ordered array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def filled_in(shape: Shape, *others: Shape | None) -> Shape:
    """`shape`, with its unknown lengths taken from the others that have its rank."""
    for other in others:
        if UNKNOWN in shape and other and len(other) == len(shape):
            shape = tuple(b if a == UNKNOWN else a for a, b in zip(shape, other, strict=True))
    return shape


@dataclass(frozen=True)
class Layout:
    """Where the channel axis stands among a batch axis and `rank` spatial axes."""

    rank: int
    channels_last: bool = False

    def __str__(self) -> str:
        spatial = "DHW"[-self.rank :]
        return f"N{spatial}C" if self.channels_last else f"NC{spatial}"

    @property
    def channel_axis(self) -> int:
        return self.rank + 1 if self.channels_last else 1

    @property
    def spatial_axes(self) -> range:
        first = 1 if self.channels_last else 2
        return range(first, first + self.rank)

    def spatial(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.spatial_axes)

    def with_spatial(self, shape: Shape, spatial: Sequence[int]) -> Shape:
        """`shape` with its spatial axes replaced."""
        axes = self.spatial_axes
        return (*shape[: axes.start], *spatial, *shape[axes.stop :])

    def inner(self, shape: Shape) -> int:
        """How many channels lie side by side in a C-ordered array of this shape."""
        return shape[-1] if self.channels_last else 1


LAYOUTS = {
    str(layout): layout
    for layout in (Layout(rank, last) for rank in (1, 2, 3) for last in (False, True))
}


def layout_of(shape: Shape, declared: Layout | None) -> Layout:
    """The layout of data of this shape: the declared one, or else channels-first."""
    rank = len(shape) - 2
    if not 1 <= rank <= 3:
        raise OperatorError(
            f"data has shape {shape}, but must have 3, 4 or 5 axes: batch, channel and 1 to 3 "
            "spatial axes"
        )
    if declared is not None and declared.rank != rank:
        raise OperatorError(
            f"layout={declared} needs data with {declared.rank + 2} axes, but data has shape "
            f"{shape}"
        )
    return declared or Layout(rank)
