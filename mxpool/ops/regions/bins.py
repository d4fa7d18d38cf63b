"""From boxes to taps. The arithmetic is stock's, step for step, since a rounding can move an edge.

Each box gets a record of 8-byte words, whose offsets count pixels::

    | image | table of its rows' taps | table of its columns' taps |
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.launch import WORD, Launch
from mxpool.core.layout import ceil_div
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import unpack
from mxpool.jit.compiler import native
from mxpool.jit.control import Variable, counting, either, when
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F64, I8, I64, Operand, Value
from mxpool.ops.resize.feature_maps import Maps
from mxpool.ops.resize.taps import Span, Tap

from .operators import MOST_SAMPLES, RegionParams

#: The pixels that share one flag, which says whether any box taps them.
RUN = 16
_FARTHEST = 2**30
_TABULATE = -1


class _Arguments(NamedTuple):
    boxes: Any
    task_boxes: Any
    images: Any
    height: Any
    width: Any
    bin_rows: Any
    bin_columns: Any
    record_words: Any
    columns_word: Any
    image_runs: Any
    sample_ratio: Any
    aligned: Any
    fault: Any  # the one to look for, or _TABULATE
    reals: Any = (0.0,)  # the spatial scale


#: Gives a bin a pixel, with a weight. No pixel may be more than one before an earlier one.
AddTap = Callable[[Value, Value], None]


class Side(ABC):
    """One side of a box, from `low` to `high` in the image, in staged code."""

    #: What can be wrong with one, in the order of `faults`.
    FAULTS: tuple[str, ...]
    faults: list[Value]

    def __init__(self, dtype: str, args: _Arguments, ends: list[Value], bins: Value) -> None:
        self.dtype, self.args, self.real = dtype, args, ends[0].element
        self.measure(ends[0], ends[1], args.reals[0].to(self.real), bins.to(self.real))

    @staticmethod
    @abstractmethod
    def skips(index: Value, in_range: Value) -> Value:
        """Whether a box with this batch index is all zeros, instead of an error."""

    @abstractmethod
    def measure(self, low: Value, high: Value, scale: Value, bins: Value) -> None: ...

    @abstractmethod
    def tap(self, bin_: Value, length: Value, add: AddTap) -> None:
        """`length` is the axis's."""


class Snapped(Side):
    """A bin averages the whole pixels between two edges."""

    FAULTS = (f"a coordinate that is not finite, or is beyond {_FARTHEST} when it is scaled",)

    @abstractmethod
    def edge(self, bin_: Value) -> Value: ...

    def stored(self, number: Value) -> Value:
        """Stock computes the edges of float16 boxes in float16."""
        if self.dtype != "float16":
            return number
        return memory.decode(memory.encode(number, self.dtype), self.dtype, self.real)

    def check(self, *numbers: Value) -> None:
        near = [v.math("fabs", number) < _FARTHEST for number in numbers[:2]]
        self.faults = [~(near[0] & near[1] & (numbers[2] < math.inf))]

    def pixel(self, rounding: str, bin_: Value) -> Value:
        return v.math(rounding, self.edge(bin_.to(self.real))).to(F64)

    def tap(self, bin_: Value, length: Value, add: AddTap) -> None:
        edges = self.pixel("floor", bin_), self.pixel("ceil", bin_ + 1)
        first, end = (v.minimum(v.maximum(x, 0), length.to(F64)).to(I64) for x in edges)
        with counting(first, end) as pixel:
            add(pixel, v.constant(1, self.real) / (end - first).to(self.real))


class Rounded(Snapped):
    """ROIPooling's: scaled, and then rounded."""

    @staticmethod
    def skips(index: Value, in_range: Value) -> Value:
        return index.is_number() & ~in_range

    def measure(self, low: Value, high: Value, scale: Value, bins: Value) -> None:
        self.start, end = (v.math("round", self.stored(x * scale)).to(F64) for x in (low, high))
        pixels = self.stored(v.maximum(end - self.start + 1, 1).to(self.real))
        self.size = self.stored(pixels / bins)
        self.check(self.start, end, self.size)

    def edge(self, bin_: Value) -> Value:
        return self.stored(bin_ * self.size)

    def pixel(self, rounding: str, bin_: Value) -> Value:
        return super().pixel(rounding, bin_) + self.start


class Scaled(Snapped):
    """PSROIPooling's: rounded, and then scaled."""

    @staticmethod
    def skips(index: Value, in_range: Value) -> Value:
        return v.constant(0, v.I1)

    def measure(self, low: Value, high: Value, scale: Value, bins: Value) -> None:
        ends = v.math("round", low), self.stored(v.math("round", high) + 1)
        self.start, end = (self.stored(x * self.stored(scale)) for x in ends)
        self.size = self.stored(self.stored(v.maximum(end - self.start, 0.1)) / bins)
        self.check(self.start, end, self.size)

    def edge(self, bin_: Value) -> Value:
        return self.stored(self.stored(bin_ * self.size) + self.start)


class Sampled(Side):
    """ROIAlign's. Bilinear sampling is separable, so a bin's samples merge into taps per axis."""

    FAULTS = (
        "a coordinate or a size that is not finite",
        "a width or a height that is not positive, which aligned=True requires",
        f"a side that would take more than {MOST_SAMPLES} samples",
    )

    @staticmethod
    def skips(index: Value, in_range: Value) -> Value:
        return index <= -1

    def measure(self, low: Value, high: Value, scale: Value, bins: Value) -> None:
        aligned, ratio = self.args.aligned > 0, self.args.sample_ratio
        self.start, end = (x * scale - self.args.aligned.to(self.real) * 0.5 for x in (low, high))
        extent = end - self.start
        self.size = v.where(aligned, extent, v.maximum(extent, 1)) / bins
        self.samples = v.where(ratio > 0, ratio.to(self.real), v.math("ceil", self.size))
        finite = v.math("fabs", extent) < math.inf
        self.faults = [~finite, aligned & (extent <= 0), self.samples * bins > MOST_SAMPLES]

    def tap(self, bin_: Value, length: Value, add: AddTap) -> None:
        corner, last = self.start + bin_.to(self.real) * self.size, (length - 1).to(self.real)
        with counting(0, self.samples.to(I64)) as sample:
            point = corner + (sample.to(self.real) + 0.5) * self.size / self.samples
            with when((point >= -1) & (point <= length.to(self.real))):
                point = v.minimum(v.maximum(point, 0), last)
                low = v.minimum(point.to(I64), length - 1)  # `last` may have been rounded up
                fraction = point - low.to(self.real)
                add(low, (1 - fraction) / self.samples)
                with when((fraction > 0) & (low + 1 < length)):
                    add(low + 1, fraction / self.samples)


@dataclass(frozen=True)
class _KernelKey(Static):
    side: type[Side]
    dtype: str


def _write_table(side: Side, table: Value, bins: Value, length: Value, step: Operand) -> Span:
    """Returns the taps of all its bins."""
    end = Variable(bins + 1)
    last = Variable(v.constant(0, I64))

    def add(pixel: Value, weight: Value) -> None:
        def append() -> None:
            tap = Tap(memory.advanced(table, end.value))
            memory.store(tap.words, pixel * step)
            memory.store(tap.weight_address(side.real), weight)
            end.value, last.value = end.value + 2, pixel

        def merge() -> None:
            tap = Tap(memory.advanced(table, end.value - 2 * (last.value - pixel + 1)))
            memory.store(tap.weight_address(side.real), tap.weight(side.real) + weight)

        either(pixel > last.value, append, merge, likely=None)

    with counting(0, bins) as bin_:
        memory.store(memory.advanced(table, bin_), end.value)
        last.value = v.constant(-1, I64)
        side.tap(bin_, length, add)
    memory.store(memory.advanced(table, bins), end.value)
    return Span(Tap(memory.advanced(table, bins + 1)), (end.value - bins - 1) >> 1)


@staged
def _visit(key: _KernelKey, call: Value, box: Value) -> None:
    """Looks for one fault in the box, or writes its record and flags the pixels that it taps."""
    args, (rois, records, flags, *_) = unpack(_Arguments, call)
    real = memory.ELEMENTS[DTYPES[key.dtype].accumulator]
    numbers = (
        memory.load(memory.address(rois, memory.ELEMENTS[key.dtype], 5 * box, i)) for i in range(5)
    )
    index, x1, y1, x2, y2 = (memory.decode(number, key.dtype, real) for number in numbers)
    rows = key.side(key.dtype, args, [y1, y2], args.bin_rows)
    columns = key.side(key.dtype, args, [x1, x2], args.bin_columns)
    in_range = (index > -1) & (index.to(F64) < args.images.to(F64))
    skipped = key.side.skips(index, in_range)

    def look_for_fault() -> None:
        faults = [~in_range, *(a | b for a, b in zip(rows.faults, columns.faults, strict=True))]
        status = memory.address(call, I64, WORD["status"])
        for number, fault in enumerate(faults):
            with when((args.fault == number) & fault & ~skipped & (memory.load(status) == 0)):
                memory.store(status, box + 1)

    def write_record() -> None:
        record = memory.address(records, I64, box * args.record_words)
        memory.store(record, image := index.to(I64))
        tables = memory.advanced(record, 1), memory.advanced(record, args.columns_word)
        row_taps = _write_table(rows, tables[0], args.bin_rows, args.height, args.width)
        column_taps = _write_table(columns, tables[1], args.bin_columns, args.width, 1)
        with when(memory.given(flags) & (column_taps.size > 0)), row_taps.taps() as row:
            ends = column_taps.first, column_taps.tap(column_taps.size - 1)
            first, last = ((row.offset + column.offset) // RUN for column in ends)
            with counting(first, last + 1) as run:
                memory.store(
                    memory.advanced(flags, image * args.image_runs, run), v.constant(1, I8)
                )

    def write_no_taps() -> None:
        memory.clear(memory.address(records, I64, box * args.record_words), 8 * args.record_words)

    either(
        args.fault == _TABULATE,
        lambda: either(~skipped, write_record, write_no_taps),
        look_for_fault,
    )


def tabulate(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        args, _ = unpack(_Arguments, call)
        for box in range(task * args.task_boxes, min((task + 1) * args.task_boxes, args.boxes)):
            _visit(key, call, box)

    return kernel


class Records:
    """The launches take the boxes, the records, and optionally a cleared byte for each `RUN`."""

    def __init__(
        self, side: type[Side], params: RegionParams, data: Maps, boxes: int, dtype: DType
    ) -> None:
        self._key = _KernelKey(side, dtype.name)
        ratio, aligned = (getattr(params, name, 0) for name in ("sample_ratio", "aligned"))

        def table_words(bins: int, length: int) -> int:
            # Neighbouring bins share two pixels, and more where their positions are rounded.
            taps = 2 * ratio * bins if ratio > 0 else length + bins * (4 + (length >> 20))
            return bins + 1 + 2 * taps

        rows, columns = map(table_words, params.bins, data[2:])
        #: The length of a record, and where its columns' table starts.
        self.words = 1 + rows + columns, 1 + rows
        self.nbytes = 8 * boxes * self.words[0]
        lengths = data.batch, *data[2:], *params.bins, *self.words, ceil_div(data.pixels, RUN)
        scale = (float(np.float32(params.scale)),)
        self._args = _Arguments._make((boxes, boxes, *lengths, ratio, aligned, _TABULATE, scale))

    def checks(self) -> Iterator[Launch]:
        """One for each fault, so that each has its own message."""
        args, kernel = self._args, native(tabulate, self._key)
        faults = (f"a batch index that is not from 0 to {args.images - 1}", *self._key.side.FAULTS)
        for number, fault in enumerate(faults):
            launch = team.launch(kernel, 1, args.boxes / 100, args._replace(fault=number))
            yield launch._replace(failure=f"a box has {fault}; the status is its row, from 1")

    def launch(self) -> Launch:
        """It is safe only after the checks."""
        args = self._args
        microseconds = args.boxes * (args.bin_rows + args.bin_columns) / 30
        task_boxes = ceil_div(args.boxes, team.tasks_for(microseconds))
        tasks, kernel = ceil_div(args.boxes, task_boxes), native(tabulate, self._key)
        return team.launch(kernel, tasks, microseconds, args._replace(task_boxes=task_boxes))
