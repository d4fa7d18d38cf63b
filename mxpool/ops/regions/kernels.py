"""Reduces each bin of each box over its taps, with lanes across channels, and the gradients.

Boxes overlap, so a gradient is added up in place. A task owns some channels and takes the boxes in
order, so it needs no atomics, and no sum depends on the thread count.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.launch import Launch
from mxpool.core.layout import Shape, ceil_div
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import table_of, unpack
from mxpool.jit.blocks import Block, Lines, for_each_block, transpose
from mxpool.jit.compiler import native
from mxpool.jit.control import counting, when
from mxpool.jit.isa import lanes
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I32, I64, Value
from mxpool.ops.resize.feature_maps import Maps
from mxpool.ops.resize.taps import Span, weighted_sum

from .packing import SLAB, Packing

#: The bins that are transposed together, for a channels-first output.
_CHUNK = 16


class _Arguments(NamedTuple):
    boxes: Any
    channels: Any
    bins: Any
    record_words: Any
    columns_word: Any
    # The packed view
    image: Any
    pixel: Any
    slab_channels: Any
    slab: Any
    # The data's own, for the positions of maxima
    data_image: Any
    data_pixel: Any
    data_channel: Any
    # A task is a run of channels in one part: a run of boxes, or backward an image.
    parts: Any
    task_boxes: Any
    task_channels: Any
    #: A table: each bin's row, its column, and the offset of its group.
    grid: Any = 0


@dataclass(frozen=True)
class _KernelKey(Static):
    #: Emits a task.
    run: Callable[[_Task], None]
    dtype: str
    #: Whether the output is channels-first.
    planar: bool

    def __repr__(self) -> str:
        return f"{self.run.__name__} in {self.dtype}, planar={self.planar}"


class _Bin(NamedTuple):
    image: Value
    #: A row for each pixel, from the task's first channel on.
    maps: Lines
    rows: Span
    columns: Span


class _Task:
    """The arrays are the packed maps, the records, the output, and the positions of the maxima.

    Backward, the first and the third are their gradients.
    """

    def __init__(self, key: _KernelKey, call: Value, number: Value) -> None:
        self.args, self.arrays = args, _ = unpack(_Arguments, call)
        self.call, self.planar, self.real = call, key.planar, memory.ELEMENTS[key.dtype]
        self.part, self.channel = number % args.parts, number // args.parts * args.task_channels
        self.channels = v.minimum(args.channels - self.channel, args.task_channels)
        slab, channel = self.channel // args.slab_channels, self.channel % args.slab_channels
        self._maps = memory.address(self.arrays[0], self.real, slab * args.slab, channel)

    def record(self, box: Value) -> Value:
        return memory.address(self.arrays[1], I64, box * self.args.record_words)

    @contextmanager
    def each_bin(
        self, box: Value, elements: list[ir.Type], reads: bool = False
    ) -> Iterator[tuple[_Bin, list[Value]]]:
        """A loop over the box's bins, with the place of each in the outputs, of these types.

        In a channels-first output that is a row of a buffer, transposed to or from the output.
        """
        args, record = self.args, self.record(box)
        steps = (args.bins, 1) if self.planar else (1, args.channels)
        outputs = [
            memory.address(array, element, box * args.bins * args.channels, self.channel * steps[0])
            for array, element in zip(self.arrays[2:], elements, strict=False)
        ]
        with counting(0, args.bins, _CHUNK) as first:
            count = v.minimum(args.bins - first, _CHUNK)
            starts = [memory.advanced(output, first * steps[1]) for output in outputs]
            planes = [Lines(start, args.bins) for start in starts if self.planar]
            pixels = [Lines(start, args.channels) for start in starts]
            if self.planar:
                pixels = [Lines(memory.local_array(x, _CHUNK * SLAB), SLAB) for x in elements]
            for plane, buffer in zip(planes * reads, pixels, strict=False):
                transpose(buffer, plane, self.channels, count)
            with counting(0, count) as index:
                yield self._bin(record, first + index), [each.at(index) for each in pixels]
            for plane, buffer in zip(planes * (not reads), pixels, strict=False):
                transpose(plane, buffer, count, self.channels)

    def _bin(self, record: Value, number: Value) -> _Bin:
        args, image = self.args, memory.load(record)
        entry = memory.advanced(table_of(self.call, args.grid), 3 * number)
        row, column, group = (memory.word(entry, index) for index in range(3))
        maps = Lines(memory.advanced(self._maps, image * args.image, group), args.pixel)
        rows = Span.of(memory.advanced(record, 1), row)
        return _Bin(image, maps, rows, Span.of(memory.advanced(record, args.columns_word), column))

    def reduce(
        self, elements: list[ir.Type], reducer: Callable[[Block, _Bin], list[Value]]
    ) -> None:
        """Stores what `reducer` makes of each bin, in outputs of these types."""
        first = self.part * self.args.task_boxes
        with (
            counting(first, v.minimum(first + self.args.task_boxes, self.args.boxes)) as box,
            self.each_bin(box, elements) as (bin_, places),
        ):

            def store(block: Block) -> None:
                for place, value in zip(places, reducer(block, bin_), strict=False):
                    block.store(place, value)

            for_each_block(self.channels, self.real, store)


def average(task: _Task) -> None:
    task.reduce([task.real], lambda block, bin_: [weighted_sum(block, *bin_[1:])])


def _maximum(task: _Task, block: Block, bin_: _Bin) -> list[Value]:
    """And its position in the data. As in stock, the first of equals wins, and a NaN never does."""
    args, (image, maps, rows, columns) = task.args, bin_
    best, winner = block.filled(DTYPES["float32"].lowest, task.real), block.filled(-1, I32)
    with rows.taps() as row, columns.taps() as column:
        value = block.load(maps.at(pixel := row.offset + column.offset))
        winner.value = v.where(value > best.value, pixel.to(I32), winner.value)
        best.value = v.maximum(value, best.value)
    channel = (block.positions(I32) + task.channel) * args.data_channel
    position = winner.value * args.data_pixel + channel + image * args.data_image
    is_empty = (rows.start == rows.stop) | (columns.start == columns.stop)
    return [v.where(is_empty, 0, best.value), v.where(winner.value < 0, -1, position)]


def maximum(task: _Task) -> None:
    task.reduce([task.real], lambda block, bin_: _maximum(task, block, bin_))


def maximum_and_position(task: _Task) -> None:
    task.reduce([task.real, I32], lambda block, bin_: _maximum(task, block, bin_))


def average_gradient(task: _Task) -> None:
    """``d_maps[tap] += tap.weight * dy[bin]``"""
    with (
        counting(0, task.args.boxes) as box,
        when(memory.load(task.record(box)) == task.part),
        task.each_bin(box, [task.real], reads=True) as (bin_, (place,)),
    ):

        def spread(block: Block) -> None:
            dy = block.load(place)
            with bin_.rows.taps() as row:
                share = dy * row.weight(task.real)
                with bin_.columns.taps() as column:
                    total = bin_.maps.at(row.offset + column.offset)
                    weight = column.weight(task.real)
                    block.store(total, v.math("fmuladd", share, weight, block.load(total)))

        for_each_block(task.channels, task.real, spread)


def maximum_gradient(task: _Task) -> None:
    """``d_data[position] += dy``, with the data as it lies and no records."""
    args, (dx, _, dy, positions, *_) = task.args, task.arrays
    outer, inner = (args.boxes, args.bins) if task.planar else (args.boxes * args.bins, 1)
    with counting(0, outer) as row:
        start = (row * args.channels + task.channel) * inner
        with counting(start, start + task.channels * inner) as index:
            position = memory.load(memory.address(positions, I32, index)).to(I64)
            with when(position >= 0, likely=True):
                total = memory.address(dx, task.real, position)
                term = memory.load(memory.address(dy, task.real, index))
                memory.store(total, memory.load(total) + term)


@staged
def _run(key: _KernelKey, call: Value, task: Value) -> None:
    key.run(_Task(key, call, task))


def pool_regions(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run(key, call, task)

    return kernel


class Schedule(NamedTuple):
    output: Maps
    channels_last: bool
    groups: Shape
    packing: Packing
    record_words: tuple[int, int]
    dtype: DType

    def forward(self, run: Callable[[_Task], None]) -> Launch:
        """A slab goes through all the boxes before the next one does."""
        boxes, width = self.output.batch, self.packing.view.slab_channels
        slabs = ceil_div(self.output.channels, width)
        task_boxes = ceil_div(boxes, ceil_div(team.tasks_for(self._microseconds), slabs))
        return self._launch(run, ceil_div(boxes, task_boxes), task_boxes, width)

    def backward(self, run: Callable[[_Task], None], images: int) -> Launch:
        """Channels-last tasks are as wide as the threads allow, to read memory in long runs."""
        parts, vector = images if run is average_gradient else 1, lanes()
        width = v.round_up(ceil_div(self.output.channels, ceil_div(team.CORES, parts)), vector)
        if self.packing.is_needed:  # a task must lie in one slab
            width = SLAB if width >= SLAB and run is average_gradient else vector
        return self._launch(run, parts, 0, width)

    @property
    def _microseconds(self) -> float:
        """The boxes are not known yet, so take a bin to have a dozen taps."""
        boxes, channels, _, _ = self.output
        vectors = boxes * self.output.pixels * ceil_div(channels, lanes(self.dtype.itemsize))
        return 24 * vectors / team.VECTOR_OPS_PER_US

    def _launch(self, run: Callable[[_Task], None], *tasks: int) -> Launch:
        boxes, channels, *bins = self.output
        view, plain = self.packing.view, self.packing.plain
        row, column = np.indices(bins).reshape(2, -1)
        group = (
            row * self.groups[0] // bins[0] * self.groups[1] + column * self.groups[1] // bins[1]
        )
        grid = np.stack([row, column, group * view.group], 1)
        steps = view.image, view.pixel, *view[4:], plain.image, plain.pixel, plain.channel
        args = _Arguments(boxes, channels, len(grid), *self.record_words, *steps, *tasks)
        planar = not self.channels_last and channels > 1
        kernel = native(pool_regions, _KernelKey(run, self.dtype.name, planar))
        count = args.parts * ceil_div(channels, args.task_channels)
        return team.launch(kernel, count, self._microseconds, args, grid=grid)
