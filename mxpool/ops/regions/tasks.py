"""How the bins of all the boxes are shared out and walked. A task is one part of one slab."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.layout import Shape, ceil_div
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import table_of, unpack
from mxpool.jit.blocks import Lines, transpose
from mxpool.jit.compiler import native
from mxpool.jit.control import counting, when
from mxpool.jit.isa import lanes
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I64, Value
from mxpool.ops.resize.feature_maps import Maps
from mxpool.ops.resize.taps import Span

from .packing import SLAB, View

#: The bins that are transposed together, for a channels-first output.
_CHUNK = 16


class Part(enum.Enum):
    """Different images, and different groups, have no pixels in common."""

    BOXES, IMAGE, GROUP = range(3)


class _Arguments(NamedTuple):
    boxes: Any
    channels: Any
    bins: Any
    parts: Any
    record_words: Any
    columns_word: Any
    # The View of the maps
    image: Any
    group: Any
    pixel: Any
    channel: Any
    slab_channels: Any
    slab: Any
    #: A table: each bin's row, its column and its group.
    grid: Any = 0


@dataclass(frozen=True)
class _KernelKey(Static):
    formula: Formula
    dtype: str
    part: Part
    #: Whether the output is channels-first.
    planar: bool

    def __repr__(self) -> str:
        return f"{self.formula.__name__} in {self.dtype} by {self.part.name}, {self.planar=}"


class Bin(NamedTuple):
    #: A row for each pixel, from the slab's first channel on.
    maps: Lines
    rows: Span
    columns: Span


class Task:
    """The arrays are the maps, the records, and the outputs; backward, gradients stand for both."""

    def __init__(self, key: _KernelKey, call: Value, number: Value) -> None:
        self.args, self._arrays = args, _ = unpack(_Arguments, call)
        self._key, self._grid = key, table_of(call, args.grid)
        self.planar, self.real = key.planar, memory.ELEMENTS[key.dtype]
        self._part, self._slab = number % args.parts, number // args.parts
        self._channel = self._slab * args.slab_channels
        self.channels = v.minimum(args.channels - self._channel, args.slab_channels)

    def maps(self, box: Value) -> Value:
        offsets = memory.load(self._record(box)) * self.args.image, self._slab * self.args.slab
        return memory.address(self._arrays[0], self.real, *offsets)

    def outputs(self, box: Value, number: Value | int, elements: list[ir.Type]) -> list[Value]:
        """The slab's first channel of a bin, in outputs of these types."""
        args = self.args
        place = self._channel * args.bins + number
        if not self.planar:
            place = args.channels * number + self._channel
        pairs = zip(self._arrays[2:], elements, strict=False)
        return [memory.address(*pair, box * args.bins * args.channels, place) for pair in pairs]

    @contextmanager
    def each_box(self) -> Iterator[Value]:
        boxes, parts = self.args.boxes, self.args.parts
        if self._key.part is Part.BOXES:
            with counting(self._part * boxes // parts, (self._part + 1) * boxes // parts) as box:
                yield box
        else:
            with counting(0, boxes) as box, when(memory.load(self._record(box)) == self._part):
                yield box

    @contextmanager
    def each_bin(
        self, elements: list[ir.Type], reads: bool = False
    ) -> Iterator[tuple[Bin, list[Value]]]:
        """A loop over the task's bins, with their `outputs`.

        Unless the part is a group, a channels-first output is transposed to or from a buffer, so
        that a bin's channels lie side by side.
        """
        bins = self.args.bins
        if self._key.part is Part.GROUP:
            with (
                counting(0, bins) as number,
                when(self._cell(number)[2] == self._part),
                counting(0, self.args.boxes) as box,
            ):
                yield self._bin(box, number), self.outputs(box, number, elements)
        elif not self.planar:
            with self.each_box() as box, counting(0, bins) as number:
                yield self._bin(box, number), self.outputs(box, number, elements)
        else:
            buffers = [Lines(memory.local_array(each, _CHUNK * SLAB), SLAB) for each in elements]
            with self.each_box() as box, counting(0, bins, _CHUNK) as first:
                count = v.minimum(bins - first, _CHUNK)
                planes = (Lines(start, bins) for start in self.outputs(box, first, elements))
                pairs = list(zip(planes, buffers, strict=True))
                for plane, buffer in pairs if reads else ():
                    transpose(buffer, plane, self.channels, count)
                with counting(0, count) as index:
                    yield self._bin(box, first + index), [buffer.at(index) for buffer in buffers]
                for plane, buffer in () if reads else pairs:
                    transpose(plane, buffer, count, self.channels)

    def _record(self, box: Value) -> Value:
        return memory.address(self._arrays[1], I64, box * self.args.record_words)

    def _cell(self, number: Value) -> list[Value]:
        return [memory.word(memory.advanced(self._grid, 3 * number), index) for index in range(3)]

    def _bin(self, box: Value, number: Value) -> Bin:
        args, record, (row, column, group) = self.args, self._record(box), self._cell(number)
        return Bin(
            Lines(memory.advanced(self.maps(box), group * args.group), args.pixel),
            Span.of(memory.advanced(record, 1), row),
            Span.of(memory.advanced(record, args.columns_word), column),
        )


#: Emits a task.
Formula = Callable[[Task], None]


@staged
def _run(key: _KernelKey, call: Value, task: Value) -> None:
    key.formula(Task(key, call, task))


def pool_regions(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run(key, call, task)

    return kernel


class Schedule(NamedTuple):
    images: int
    output: Maps
    planar: bool
    groups: Shape
    record_words: tuple[int, int]
    dtype: DType

    def launch(self, formula: Formula, part: Part, view: View) -> Launch:
        """A slab goes through all its parts before the next one does."""
        (boxes, channels, *bins), (high, wide) = self.output, self.groups
        row, column = np.indices(bins).reshape(2, -1)
        grid = np.stack([row, column, row * high // bins[0] * wide + column * wide // bins[1]], 1)
        # The boxes are not known yet, so take a bin to have a dozen taps.
        vectors = boxes * len(grid) * ceil_div(channels, lanes(self.dtype.itemsize))
        microseconds = 24 * vectors / team.VECTOR_OPS_PER_US
        slabs = ceil_div(channels, view.slab_channels)
        parts = {
            Part.BOXES: min(boxes, ceil_div(team.tasks_for(microseconds), slabs)),
            Part.IMAGE: self.images,
            Part.GROUP: high * wide,
        }[part]
        args = _Arguments(boxes, channels, len(grid), parts, *self.record_words, *view)
        kernel = native(pool_regions, _KernelKey(formula, self.dtype.name, part, self.planar))
        return team.launch(kernel, slabs * parts, microseconds, args, grid=grid)
