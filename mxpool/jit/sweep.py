"""Kernels over channels-last data, seen as a matrix with a row per position.

Such a kernel is written as its formula for one `Cell`, a vector of channels in one row. The
sweep around it owns the loops, the ragged edges and the threads. Boxes depend only on the shape, so
sums come out the same at any thread count.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from mxpool.core.dtypes import DType
from mxpool.core.launch import WORD, Launch
from mxpool.core.layout import ceil_div

from . import memory, team
from . import vector as v
from .compiler import native
from .isa import target
from .memory import word
from .staging import Static, staged
from .team import Kernel
from .vector import F32, F64, I8, I64, Operand, Value

_NUMBERS = 6
_SUMS = 2
#: Bytes by which loads are prefetched. The processor's own prefetcher stops at the end of a page.
_AHEAD = 4096
#: Enough rows that a box's sums are small beside its data.
_LEAST_BOX_ROWS = 32


def _lanes() -> int:
    return target().vector_bytes // 4


class _Job(NamedTuple):
    kernel: Any
    boxes: Any
    rows: Any
    channels: Any
    box_rows: Any
    summed_boxes: Any  # of the sweep whose sums this one reads


class _Frame(NamedTuple):
    job: _Job
    numbers: tuple[Value, ...]
    arrays: tuple[Value, ...]
    box: Value


@dataclass(frozen=True, eq=False)
class Cell:
    """Values are vectors of the accumulator type."""

    dtype: DType
    frame: _Frame
    row: Value
    column: Value
    #: The channels that are left, where they are fewer than a vector.
    count: Value | None

    def numbers(self, count: int, element: ir.Type = F32) -> list[Value]:
        """The constants that the launch was given."""
        return [each.to(element) for each in self.frame.numbers[:count]]

    def load(self, array: Value) -> Value:
        name, number = self.dtype.name, memory.ELEMENTS[self.dtype.accumulator]
        memory.prefetch(memory.address(self._at(array, self.row, name), I8, _AHEAD))
        return memory.decode(self._load(array, self.row, name), name, number)

    def store(self, array: Value, value: Value) -> None:
        self._store(array, self.row, value, self.dtype.name)

    def get(self, table: Value, row: int = 0) -> Value:
        """From a float32 table with a column per channel."""
        return self._load(table, row, "float32")

    def put(self, table: Value, value: Value, row: int = 0) -> None:
        self._store(table, row, value, "float32")

    def add_to(self, sums: Value, *terms: Value) -> None:
        """Add each term to one of the box's float64 sums."""
        for index, term in enumerate(terms):
            place = _sum_at(self.frame, sums, self.frame.box, index, self.column)
            memory.store(place, memory.load(place, _lanes()) + term.to(F64))

    def totals(self, sums: Value) -> list[Value]:
        """The sums of an earlier sweep, over all its boxes."""
        zero = v.constant(0, F64, _lanes()).only
        totals = [Value(cgutils.alloca_once_value(v.builder(), zero)) for _ in range(_SUMS)]
        with cgutils.for_range(v.builder(), self.frame.job.summed_boxes.only) as loop:
            for index, total in enumerate(totals):
                place = _sum_at(self.frame, sums, Value(loop.index), index, self.column)
                updated = memory.load(total) + memory.load(place, _lanes())
                v.builder().store(updated.only, total.only)
        return list(map(memory.load, totals))

    def _at(self, array: Value, row: Operand, dtype: str) -> Value:
        offset = self.frame.job.channels * row
        return memory.address(array, memory.ELEMENTS[dtype], offset, self.column)

    def _load(self, array: Value, row: Operand, dtype: str) -> Value:
        place = self._at(array, row, dtype)
        if self.count is None:
            return memory.load(place, _lanes())
        return memory.load_lanes(place, _lanes(), self.count)

    def _store(self, array: Value, row: Operand, value: Value, dtype: str) -> None:
        place, stored = self._at(array, row, dtype), memory.encode(value.splat(_lanes()), dtype)
        if self.count is None:
            memory.store(place, stored)
        else:
            memory.store_lanes(place, stored, self.count)


def given(array: Value) -> Value:
    """Whether an optional array is there."""
    return array.cast("ptrtoint", I64) > 0


def _sum_at(frame: _Frame, sums: Value, box: Value, index: int, column: Operand) -> Value:
    padded = (frame.job.channels + (_lanes() - 1)) & -_lanes()
    return memory.address(sums, F64, (box * _SUMS + index) * padded, column)


#: Takes a Cell and then the step's arrays. One that is named `sums` comes last, and starts at 0.
Formula = Callable[..., None]


@dataclass(frozen=True)
class _Recipe(Static):
    formula: Formula
    dtype: DType

    def __repr__(self) -> str:
        return f"{self.formula.__module__}.{self.formula.__name__} in {self.dtype.name}"

    @property
    def arrays(self) -> tuple[str, ...]:
        code = self.formula.__code__
        return code.co_varnames[1 : code.co_argcount]


@staged
def _open(recipe: _Recipe, call: Value, box: Value) -> _Frame:
    words, sizes = word(call, WORD["arguments"], I8.as_pointer()), len(_Job._fields)
    frame = _Frame(
        _Job(*(word(words, index) for index in range(sizes))),
        tuple(word(words, sizes + index, F64) for index in range(_NUMBERS)),
        tuple(word(call, WORD["arrays"] + i, I8.as_pointer()) for i in range(len(recipe.arrays))),
        box,
    )
    if recipe.arrays[-1] == "sums":
        start, end = (_sum_at(frame, frame.arrays[-1], each, 0, 0) for each in (box, box + 1))
        size = end.cast("ptrtoint", I64) - start.cast("ptrtoint", I64)
        cgutils.memset(v.builder(), memory.address(start, I8).only, size.only, 0)
    return frame


@staged
def _along(recipe: _Recipe, frame: _Frame, row: Value) -> None:
    channels = frame.job.channels
    with cgutils.for_range(v.builder(), (channels // _lanes()).only) as loop:
        column = Value(loop.index) * _lanes()
        recipe.formula(Cell(recipe.dtype, frame, row, column, None), *frame.arrays)
    left = channels % _lanes()
    with v.builder().if_then((left > 0).only):
        recipe.formula(Cell(recipe.dtype, frame, row, channels - left, left), *frame.arrays)


def sweep(recipe: _Recipe) -> Kernel:
    def kernel(call: Any, box: int) -> None:
        frame = _open(recipe, call, box)
        first = box * frame.job.box_rows
        for row in range(first, min(first + frame.job.box_rows, frame.job.rows)):
            _along(recipe, frame, row)

    return kernel


@cache
def _compiled(recipe: _Recipe) -> int:
    return native(sweep(recipe), recipe)


class Matrix(NamedTuple):
    rows: int
    channels: int
    dtype: DType

    @property
    def nbytes(self) -> int:
        return self.rows * self.channels * self.dtype.itemsize

    @property
    def box_rows(self) -> int:
        fitting = team.BOX_BYTES // (self.channels * self.dtype.itemsize)
        return max(fitting, _LEAST_BOX_ROWS)

    @property
    def boxes(self) -> int:
        return ceil_div(self.rows, self.box_rows)

    @property
    def sums_nbytes(self) -> int:
        return self.boxes * _SUMS * ceil_div(self.channels, _lanes()) * _lanes() * 8

    def per_element(self, formula: Formula, numbers: Sequence[float] = ()) -> Launch:
        job = self._job(formula, self.boxes, self.rows, numbers)
        return team.launch(job, self.boxes, 2 * self.nbytes / team.BYTES_PER_US)

    def per_channel(self, formula: Formula, numbers: Sequence[float] = ()) -> Launch:
        """A formula for tables alone, which may read the totals of this matrix's sums."""
        return team.launch(self._job(formula, 1, 1, numbers), 1, 0)

    def _job(self, formula: Formula, boxes: int, rows: int, numbers: Sequence[float]) -> bytes:
        kernel = _compiled(_Recipe(formula, self.dtype))
        job = _Job(kernel, boxes, rows, self.channels, self.box_rows, self.boxes)
        padded = [*numbers, *[0.0] * (_NUMBERS - len(numbers))]
        return struct.pack(f"{len(job)}q{_NUMBERS}d", *job, *padded)
