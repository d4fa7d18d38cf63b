"""A problem's windows, on the fewest axes, as tables of what each result gathers.

Every pass is a gather: a *target* position combines some *source* positions. Forward, these are an
output and its window. Backward, they are an input and the outputs whose windows hold it, so each
gradient is written once, in a fixed order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .problem import Problem
from .windows import Table, Windows

#: Backward, rows shorter than this are joined under a global window, to fill the vectors.
_SHORT_ROW = 64


class Taps(NamedTuple):
    """Target `t` gathers sources ``first[t] + step * i`` for ``i < size[t]``, of `sources`."""

    first: Table
    size: Table
    step: int
    sources: int

    @property
    def targets(self) -> int:
        return len(self.first)

    def transposed(self) -> Taps:
        """For each source, the targets that gather it."""

        # A target can gather a source only if its first tap equals it modulo the step. Among those,
        # first and last taps ascend, so the ones that do are consecutive, and bisection finds them.
        def ordinal(position: Table) -> Table:
            return position if self.step == 1 else position % self.step * self.sources + position

        (order,) = self.size.nonzero()
        if not len(order):
            nothing = np.zeros(self.sources, np.int64)
            return Taps(nothing, nothing, 1, self.targets)
        step = 1
        if self.step > 1:
            residue = self.first[order] % self.step
            by_residue = np.argsort(residue, kind="stable")
            order, neighbours = order[by_residue], np.diff(residue[by_residue]) == 0
            step = int(np.diff(order)[neighbours].min()) if neighbours.any() else 1
        first = self.first[order]
        last = first + (self.size[order] - 1) * self.step
        sources = ordinal(np.arange(self.sources))
        begin = ordinal(last).searchsorted(sources, "left")
        count = ordinal(first).searchsorted(sources, "right") - begin
        return Taps(order.take(begin, mode="clip") * (count > 0), count, step, self.targets)


class Repeat(NamedTuple):
    """From `begin` to `end`, targets that lie `period` apart differ only in that their sources lie
    `shift` apart."""

    begin: int = 0
    end: int = 0
    period: int = 1
    shift: int = 0


@dataclass(frozen=True, eq=False)
class Axis:
    taps: Taps
    #: Per output, this axis's factor in an average's divisor.
    divisor: Table
    #: Per input, this axis's term in its *argmax code*, by which max pooling records a winner. A
    #: joined axis has one range per part. Within a window, codes ascend in row-major order and
    #: differ by less than its volume, so the low byte is enough for up to 256 positions.
    code_parts: tuple[range, ...]
    #: The windows before they were clipped to the data. A joined axis has none.
    windows: Windows | None = None

    @property
    def codes(self) -> Table:
        return outer(np.add, [np.arange(r.start, r.stop, r.step) for r in self.code_parts])

    @property
    def code_span(self) -> int:
        """One more than the greatest difference between two codes of a window."""
        return max(int(self.taps.size.max()) - 1, 0) * self.taps.step + 1

    @property
    def is_identity(self) -> bool:
        first, count, _, length = self.taps
        return len(first) == length and bool(
            ((first == np.arange(length)) & (count == 1) & (self.divisor == 1)).all()
        )

    @property
    def is_global(self) -> bool:
        return self.taps.targets == 1 and self.taps.size[0] == self.taps.sources

    def repeat(self, backward: bool) -> Repeat:
        """The interior of the axis, where the table is periodic because no window is clipped."""
        first, size, step, length = self.taps
        if self.is_global:
            return Repeat(0, length if backward else 0)
        middle = len(first) // 2
        stride = int(first[middle] - first[middle - 1])
        if stride < 1 or not size[middle]:
            return Repeat()
        start = first - np.arange(len(first)) * stride
        alike = (start == start[middle]) & (size == size[middle])
        (unlike,) = (~alike | (self.divisor != self.divisor[middle])).nonzero()
        begin = int(unlike[unlike < middle].max(initial=-1)) + 1
        end = int(unlike[unlike > middle].min(initial=len(first)))
        if not backward:
            return Repeat(begin, end, 1, stride)
        # Only the inputs that no window outside the interior reaches, nor would if it were longer.
        last = first + (size - 1) * step
        low = last[:begin].max(initial=max(last[begin] - stride, -1)) + 1
        high = first[end:][size[end:] > 0].min(initial=min(first[end - 1] + stride, length))
        return Repeat(int(low), int(high), stride, 1)

    def joined(self, last: Axis) -> Axis:
        """One axis for this and the global axis after it, whose windows are contiguous."""
        first, count, _, length = self.taps
        width = last.taps.sources
        taps = Taps(first * width, count * width, 1, length * width)
        return Axis(taps, self.divisor * last.divisor[0], self.code_parts + last.code_parts)


def outer(combine: np.ufunc, tables: tuple[np.ndarray, ...] | list[np.ndarray]) -> np.ndarray:
    """Every combination of the tables' entries, in row-major order."""
    result = tables[0] if tables else np.full(1, combine.identity)
    for table in tables[1:]:
        result = combine.outer(result, table).ravel()
    return result


class Geometry(NamedTuple):
    """The pooled axes, and the total lengths of the spatial axes around them that only copy."""

    leading: int
    axes: tuple[Axis, ...]
    trailing: int


def axes_of(problem: Problem) -> Geometry:
    axes: list[Axis] = []
    weight = 1
    for windows in reversed(problem.windows):
        first, count = windows.in_data()
        taps = Taps(first, count, windows.step, windows.length)
        codes = range(0, windows.length * weight, weight)
        axes.insert(0, Axis(taps, problem.divisors(windows), (codes,), windows))
        weight *= windows.length if problem.params.return_indices else axes[0].code_span
    axes[0] = replace(axes[0], divisor=axes[0].divisor * (problem.params.divisor or 1))
    before, after = [], []
    if not problem.params.return_indices:  # then codes are flat positions, which need every axis
        while len(axes) > 1 and axes[-1].is_identity:
            after.append(axes.pop().taps.sources)
        while len(axes) > 1 and axes[0].is_identity:
            before.append(axes.pop(0).taps.sources)
    return Geometry(math.prod(before), tuple(axes), math.prod(after))


def with_long_rows(axes: tuple[Axis, ...], backward: bool) -> tuple[Axis, ...]:
    """`axes`, with global ones at the end joined to the axis before."""
    while len(axes) > 1 and axes[-1].is_global and axes[-2].taps.step == 1:
        if backward and axes[-1].taps.sources >= _SHORT_ROW:
            break  # the table would have an entry for each input of a large plane
        axes = (*axes[:-2], axes[-2].joined(axes[-1]))
    return axes
