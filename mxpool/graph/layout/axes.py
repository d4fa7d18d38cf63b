"""What the axes of a tensor mean, and the orders in which they may be stored.

Axes are a string with one letter per axis: N for the batch, C for channels, S for space, and X for
one whose meaning is not known. A small letter is an axis whose length is always 1. So a global
pooling turns ``NCSS`` into ``NCss``. The empty string is a tensor of unknown rank.

An order is the argument of the `transpose` that turns a tensor into the array that stores it. The
empty order leaves a tensor of any rank as it is.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from mxpool.core.layout import LAYOUTS, Layout

Order = tuple[int, ...]

#: The most axes that stock can transpose, and the most that it can always broadcast or reduce.
MOST_TRANSPOSED, MOST_BROADCAST = 6, 5


def of_layout(layout: Layout) -> str:
    return re.sub("[DHW]", "S", str(layout))


def of_shape(shape: Sequence[int]) -> str:
    return "".join("x" if length == 1 else "X" for length in shape)


def layout_of(axes: str) -> Layout | None:
    """The layout of a tensor with these axes, if it is an image."""
    for last, pattern in ((False, "[NX][CX]S{1,3}"), (True, "[NX]S{1,3}[CX]")):
        if re.fullmatch(pattern, axes.upper()):
            return Layout(len(axes) - 2, last)
    return None


def with_channels_at(axis: int, rank: int) -> str:
    """Those of an image of this rank with its channels there, if a layout has them there."""
    for layout in LAYOUTS.values():
        if layout.rank + 2 == rank and layout.channel_axis == axis % rank:
            return of_layout(layout)
    return ""


def is_spatial(axes: str) -> bool:
    return "S" in axes.upper()


def moving_channels(layout: Layout, last: bool) -> Order:
    """The order that stores a tensor of `layout` with its channels last, or else first."""
    if layout.channels_last == last:
        return ()
    spatial, channel = layout.spatial_axes, layout.channel_axis
    return (0, *spatial, channel) if last else (0, channel, *spatial)


def channels_stored_last(order: Order) -> Layout | None:
    """The array's layout, if this order moves a tensor's second axis to the end."""
    if not 3 <= len(order) <= 5 or order != moving_channels(Layout(len(order) - 2), last=True):
        return None
    return Layout(len(order) - 2, True)


def spelled_out(order: Order, rank: int) -> Order:
    return order or tuple(range(rank))


def simplified(order: Sequence[int]) -> Order:
    return () if list(order) == sorted(order) else tuple(order)


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def permuted(axes: str, order: Order) -> str:
    return "".join(axes[axis] for axis in spelled_out(order, len(axes)))


def keeps_memory(axes: str, order: Order) -> bool:
    """Whether the order moves only axes of length 1, and so no data."""
    return not simplified([axis for axis in order if axes[axis].isupper()])


def without(axes: str, order: Order, dropped: Sequence[int]) -> tuple[str, Order]:
    """The axes and the order of a tensor that loses some axes."""
    kept = [axis for axis in range(len(axes)) if axis not in dropped]
    left = "".join(axes[axis] for axis in kept)
    return left, simplified([kept.index(axis) for axis in order if axis in kept])


def with_unit(axes: str, chosen: Sequence[int], unit: bool) -> str:
    """With the chosen axes known to have length 1, or no longer known to."""
    change = str.lower if unit else str.upper
    return "".join(change(letter) if axis in chosen else letter for axis, letter in enumerate(axes))


def merged(*each: str) -> str:
    """The axes that tensors of one rank broadcast to. The first to know a meaning gives it."""

    def merge(letters: str) -> str:
        meaning = letters.upper().replace("X", "")[:1] or "X"
        return meaning.lower() if letters.islower() else meaning

    return "".join(merge("".join(letters)) for letters in zip(*each, strict=True))


def reshaped(axes: str, codes: Sequence[int]) -> str:
    """The axes after `Reshape`, whose codes 0, -2, -3 and -4 copy, merge and split axes."""
    if not axes and -2 in codes:
        return ""
    source, rest, result = iter(axes), iter(codes), ""
    for code in rest:
        if code == -2:
            result += "".join(source)
            continue
        letter = next(source, "X")
        if code == 0:
            result += letter
        elif code == -3:
            pair = (letter + next(source, "X")).upper()
            result += next(meaning for meaning in "NSCX" if meaning in pair)
        elif code == -4:
            parts = next(rest, -1), next(rest, -1)
            result += "".join(letter.lower() if part == 1 else letter for part in parts)
        else:
            result += of_shape([code])
    # With axes left over, one that was copied has the length of a spatial axis, but not its values.
    return re.sub("[Ss]", "X", result) if next(source, None) else result
