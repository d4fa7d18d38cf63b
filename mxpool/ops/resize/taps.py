"""An axis's weighted taps: as NumPy builds them, and as the table that a kernel reads.

The table is 8-byte words. Target `t` has the taps from word ``table[t]`` up to ``table[t + 1]``::

    | start of target 0 | ... | end of the last | offset | weight | offset | weight | ...

The offsets of a row's tap and a column's add up to a place in the source. Instead of a weight, a
tap may have a second offset, into another array.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.blocks import Block, Lines
from mxpool.jit.control import counting
from mxpool.jit.vector import I64, Operand, Value
from mxpool.ops.pooling.windows import Sliding, Table


class WeightedTaps(NamedTuple):
    """A sparse matrix: tap `i` adds ``weight[i]`` times position ``source[i]`` to ``target[i]``."""

    target: Table
    source: Table
    weight: np.ndarray
    targets: int
    sources: int

    @property
    def has_factors(self) -> bool:
        """Whether the weights are second offsets, into an array that has the real ones."""
        return bool(self.weight.dtype.kind == "i")

    def transposed(self) -> WeightedTaps:
        """The taps of the gradient."""
        return WeightedTaps(self.source, self.target, self.weight, self.sources, self.targets)

    def interleaved(self, count: int) -> WeightedTaps:
        """Over `count` elements for each position, which are resized apart."""
        target, source = (np.add.outer(x * count, np.arange(count)).ravel() for x in self[:2])
        lengths = self.targets * count, self.sources * count
        return WeightedTaps(target, source, self.weight.repeat(count), *lengths)

    def run_ends(self) -> Table:
        """For each target, the end of the run of targets that have the same one or two sources."""
        first, last = np.full(self.targets, self.sources), np.full(self.targets, -1)
        np.minimum.at(first, self.target, self.source)
        np.maximum.at(last, self.target, self.source)
        alone = ~np.isin(np.bincount(self.target, minlength=self.targets), (1, 2))
        differs = (np.diff(first) != 0) | (np.diff(last) != 0) | alone[1:] | alone[:-1]
        ends = np.append(differs.nonzero()[0] + 1, self.targets)
        return ends.repeat(np.diff(ends, prepend=0))

    def table(self, step: int, dtype: str) -> Table:
        """Where positions lie `step` elements apart, with weights of this dtype."""
        order = np.lexsort((self.source, self.target))
        taps = np.zeros((len(order), 2), np.int64)
        taps[:, 0] = self.source[order] * step
        words = taps.view(dtype)
        words[:, words.shape[1] // 2] = self.weight[order]
        starts = self.target[order].searchsorted(np.arange(self.targets + 1))
        return np.concatenate([len(starts) + 2 * starts, taps.ravel()])


def of_windows(window: Sliding, length: int) -> WeightedTaps:
    """The taps of a pooling. Each one's weight is its place in its window."""
    windows = window.windows(length)
    positions = np.add.outer(windows.origin, np.arange(window.kernel))
    target, place = ((positions >= 0) & (positions < length)).nonzero()
    return WeightedTaps(target, positions[target, place], place, len(positions), length)


def nearest(sources: int, targets: int) -> WeightedTaps:
    """Repeating each pixel is the gradient of sum pooling."""
    taps = of_windows(Sliding(targets // sources, targets // sources), targets)
    return taps._replace(weight=np.ones(targets)).transposed()


def bilinear(sources: int, targets: int, align_corners: bool) -> WeightedTaps:
    """Positions are rounded to float32 where stock rounds them, whatever the data's dtype."""
    target, ends = np.arange(targets), int(align_corners)
    step = float(np.float32(sources - ends) / np.float32(targets - ends)) if targets > 1 else 0.0
    exact = step * target if align_corners else step * (target + 0.5) - 0.5
    position = exact.astype(np.float32).clip(0, sources - 1)
    low = position.astype(np.int64)
    fraction = position - low
    (between,) = fraction.nonzero()  # a tap of weight 0 would spread a NaN or an infinity
    parts = (target, between), (low, low[between] + 1), (1 - fraction, fraction[between])
    target, source, weight = map(np.concatenate, parts)
    return WeightedTaps(target, source, weight, targets, sources)


class Tap(NamedTuple):
    """In staged code."""

    words: Value

    @property
    def offset(self) -> Value:
        return memory.word(self.words, 0)

    @property
    def second_offset(self) -> Value:
        return memory.word(self.words, 1)

    def weight(self, real: ir.Type) -> Value:
        return memory.load(self.weight_address(real))

    def weight_address(self, real: ir.Type) -> Value:
        return memory.address(memory.advanced(self.words, 1), real)


class Span(NamedTuple):
    """The taps of one target, in staged code."""

    first: Tap
    size: Value

    @classmethod
    def of(cls, table: Value, target: Value) -> Span:
        table = memory.address(table, I64)
        start, stop = (memory.load(memory.advanced(table, target, i)) for i in (0, 1))
        return cls(Tap(memory.advanced(table, start)), (stop - start) >> 1)

    @contextmanager
    def taps(self) -> Iterator[Tap]:
        """``for tap in self:``"""
        with counting(0, self.size) as index:
            yield self.tap(index)

    def tap(self, index: Operand) -> Tap:
        return Tap(memory.advanced(self.first.words, 2 * index))


def line_sum(block: Block, line: Lines, columns: Span, factors: Value | None = None) -> Value:
    """``sum(column.weight * line[column.offset])``

    With `factors`, each element has a weight of its own there, at the tap's second offset.
    """
    real = line.start.type.pointee
    total = block.filled(0, real)
    with columns.taps() as column:
        weight = column.weight(real)
        if factors is not None:
            weight = block.load(memory.advanced(factors, column.second_offset))
        total.value = v.math("fmuladd", block.load(line.at(column.offset)), weight, total.value)
    return total.value


def weighted_sum(
    block: Block, source: Lines, rows: Span, columns: Span, factors: Value | None = None
) -> Value:
    """``sum(row.weight * line_sum(source[row.offset:]))``"""
    real = source.start.type.pointee
    total = block.filled(0, real)
    with rows.taps() as row:
        line = Lines(source.at(row.offset), source.step)
        if factors is None:
            part = line_sum(block, line, columns)
            total.value = v.math("fmuladd", part, row.weight(real), total.value)
        else:
            total.value += line_sum(
                block, line, columns, memory.advanced(factors, row.second_offset)
            )
    return total.value


#: From the lengths of an axis, before and after, to its taps.
Builder = Callable[[int, int], WeightedTaps]
