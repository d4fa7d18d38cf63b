"""What becomes of a bin's taps, and the gradients.

Boxes overlap, so a gradient is added up in place. A task owns its pixels and takes the boxes in
order, so it needs no atomics, and no sum depends on the thread count.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from mxpool.core.dtypes import DTYPES
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.blocks import Block, Lines, for_each_block, lanes_of
from mxpool.jit.control import Variable, counting, either, when
from mxpool.jit.vector import I32, I64, Value
from mxpool.ops.resize.taps import Span, weighted_sum

from .tasks import Bin, Task

# Lanes across channels


def _reduce(
    task: Task, elements: list[ir.Type], reducer: Callable[[Block, Bin], list[Value]]
) -> None:
    """Stores what `reducer` makes of each bin, in outputs of these types."""
    with task.each_bin(elements) as (bin_, places):

        def store(block: Block) -> None:
            for place, value in zip(places, reducer(block, bin_), strict=False):
                block.store(place, value)

        for_each_block(task.channels, task.real, store)


def average(task: Task) -> None:
    _reduce(task, [task.real], lambda block, bin_: [weighted_sum(block, *bin_)])


def average_gradient(task: Task) -> None:
    """``d_maps[tap] += tap.weight * dy[bin]``"""
    with task.each_bin([task.real], reads=True) as ((maps, rows, columns), (place,)):

        def spread(block: Block) -> None:
            dy = block.load(place)
            with rows.taps() as row:
                share = dy * row.weight(task.real)
                with columns.taps() as column:
                    total, weight = maps.at(row.offset + column.offset), column.weight(task.real)
                    block.store(total, v.math("fmuladd", share, weight, block.load(total)))

        for_each_block(task.channels, task.real, spread)


def _maximum(block: Block, bin_: Bin) -> list[Value]:
    """And its pixel, or -1. As in stock, the first of equals wins, and a NaN never does."""
    maps, rows, columns = bin_
    best = block.filled(DTYPES["float32"].lowest, maps.start.type.pointee)
    winner = block.filled(-1, I32)
    with rows.taps() as row, columns.taps() as column:
        value = block.load(maps.at(pixel := row.offset + column.offset))
        winner.value = v.where(value > best.value, pixel.to(I32), winner.value)
        best.value = v.maximum(value, best.value)
    return [v.where(rows.size * columns.size == 0, 0, best.value), winner.value]


def maximum(task: Task) -> None:
    _reduce(task, [task.real], _maximum)


def maximum_and_pixel(task: Task) -> None:
    _reduce(task, [task.real, I32], _maximum)


def maximum_gradient(task: Task) -> None:
    """``d_maps[winner] += dy``, an element at a time, in the order of the output's memory."""
    args = task.args
    lengths = (task.channels, args.bins) if task.planar else (args.bins, task.channels)
    with task.each_box() as box:
        maps, outputs = Lines(task.maps(box), args.pixel), task.outputs(box, 0, [task.real, I32])
        with counting(0, lengths[0]) as outer, counting(0, lengths[1]) as inner:
            index = outer * (args.bins if task.planar else args.channels) + inner
            dy, winner = (memory.load(memory.advanced(output, index)) for output in outputs)
            with when(winner >= 0, likely=True):
                total = maps.at(winner.to(I64), outer * args.channel if task.planar else inner)
                memory.store(total, memory.load(total) + dy)


# Lanes along rows, for channels-first maps. Where each group has planes of its own, the boxes tap a
# pixel about once, so packing would not pay.

_PLANES = 4


class _Window(NamedTuple):
    """A vector of a bin's columns, in a register block of planes."""

    block: Block
    #: Of each column, or 0 if it is no tap.
    weights: Value
    rows: Span
    planes: Value
    #: In the output.
    places: Value


@contextmanager
def _each_window(task: Task) -> Iterator[_Window]:
    """A bin has at least one, which may be empty."""
    width = lanes_of(task.real)
    with task.each_bin([task.real]) as ((maps, rows, columns), (place,)):
        left, length = either(
            columns.size > 0,
            lambda: (x := columns.first.offset, columns.tap(columns.size - 1).offset + 1 - x),
            lambda: (v.constant(0, I64),) * 2,
        )
        with counting(0, v.maximum(length, 1), width) as x:
            block = Block(x, width, used=v.minimum(length - x, width))
            weights = block.filled(0, task.real)
            with columns.taps() as column:
                is_tap = v.iota(I32, width) == column.offset - left - x
                weights.value = v.where(is_tap, column.weight(task.real), weights.value)
            with counting(0, task.channels, _PLANES) as first:
                # Planes past the last repeat it, and store what it does.
                numbers = v.joined([first + index for index in range(_PLANES)])
                numbers = v.minimum(numbers, task.channels - 1)
                planes = memory.advanced(maps.start, numbers * task.args.channel, left)
                places = memory.advanced(place, numbers * task.args.bins)
                yield _Window(block, weights.value, rows, planes, places)


def average_along_rows(task: Task) -> None:
    with _each_window(task) as (block, weights, rows, planes, places):
        total = Variable(v.joined([v.constant(0, task.real, block.lanes)] * _PLANES))
        with rows.taps() as row:
            line = block.load(memory.advanced(planes, row.offset))
            total.value = v.math("fmuladd", line, row.weight(task.real), total.value)
        sums = v.where(weights > 0, total.value * weights, 0)
        while half := sums.lanes // 2:
            sums = sums.shuffle(range(half)) + sums.shuffle(range(half, 2 * half))
        memory.store(
            places, either(block.start == 0, lambda: sums, lambda: sums + memory.load(places))
        )


def average_gradient_along_rows(task: Task) -> None:
    with _each_window(task) as (block, weights, rows, planes, places):
        shares = v.where(weights > 0, memory.load(places) * weights, 0)
        with rows.taps() as row:
            line = memory.advanced(planes, row.offset)
            block.store(line, v.math("fmuladd", shares, row.weight(task.real), block.load(line)))
