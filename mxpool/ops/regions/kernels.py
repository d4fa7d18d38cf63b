"""What becomes of a bin's taps, and the gradients.

Boxes overlap, so a gradient is added up in place. A task owns its pixels and takes the boxes in
order, so it needs no atomics, and no sum depends on the thread count.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from mxpool.core.dtypes import DTYPES
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.blocks import Block, Lines, for_each_block, lanes_of
from mxpool.jit.control import Variable, counting, when
from mxpool.jit.vector import I32, I64, Value
from mxpool.ops.resize.taps import weighted_sum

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


# Lanes along rows, for channels-first maps whose bins are rectangles with one weight. Where each
# group has planes of its own, the boxes tap a pixel about once, so packing would not pay.

_PLANES = 4


@contextmanager
def _each_rectangle(task: Task) -> Iterator[tuple[Bin, Value, Value]]:
    """A bin in a register block of planes, its places in the output, and its weight."""
    with (
        task.each_bin([task.real]) as ((maps, rows, columns), (place,)),
        counting(0, task.channels, _PLANES) as first,
    ):
        # Planes past the last repeat it, and store what it does.
        channels = v.minimum(v.joined([first + i for i in range(_PLANES)]), task.channels - 1)
        planes = Lines(memory.advanced(maps.start, channels * task.args.channel), 1)
        weight = v.constant(1, task.real) / v.maximum(rows.size * columns.size, 1).to(task.real)
        yield Bin(planes, rows, columns), memory.advanced(place, channels * task.args.bins), weight


@contextmanager
def _each_vector(bin_: Bin) -> Iterator[tuple[Block, Value]]:
    planes, rows, columns = bin_
    width = lanes_of(planes.start.type.pointee)
    with counting(0, columns.size, width) as x, rows.taps() as row:
        used = v.minimum(columns.size - x, width)
        yield Block(x, width, used=used), planes.at(row.offset + columns.first.offset)


def rectangle_average(task: Task) -> None:
    with _each_rectangle(task) as (bin_, places, weight):
        total = Variable(v.joined([v.constant(0, task.real, lanes_of(task.real))] * _PLANES))
        with _each_vector(bin_) as (block, line):
            total.value += block.load(line)
        sums = total.value
        while half := sums.lanes // 2:
            sums = sums.shuffle(range(half)) + sums.shuffle(range(half, 2 * half))
        memory.store(places, sums * weight)


def rectangle_average_gradient(task: Task) -> None:
    with _each_rectangle(task) as (bin_, places, weight):
        share = memory.load(places) * weight
        with _each_vector(bin_) as (block, line):
            block.store(line, block.load(line) + share)
