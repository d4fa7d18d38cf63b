"""Kernels over channels-last data, seen as a matrix with a row per position::

    for each few rows of the task, for each vector of channels, for each row:
        formula(cell, *arrays)

Such a kernel is written as its formula for one `Cell`. The sweep around it owns the loops, the last
partial vector and the threads. Tasks depend only on the shape, so sums come out the same at any
thread count.

A `Matrix` may be a stack of planes, each with sums of its own. An array that is broadcast, or is
some channels of a wider one, is `Strided`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from mxpool.core.dtypes import DType
from mxpool.core.launch import ARRAYS, Launch
from mxpool.core.layout import ceil_div

from . import memory, team
from . import vector as v
from .arguments import table_of, unpack
from .compiler import native
from .control import Variable, counting, either, when
from .isa import lanes
from .staging import Static, staged
from .team import Kernel
from .vector import F32, F64, I8, I64, Operand, Value

#: The sums that a task may keep for each channel.
_SUMS = 2
#: Bytes by which loads are prefetched. The processor's own prefetcher stops at the end of a page.
_AHEAD = 4096
#: The fewest and the most rows whose sums are kept in registers.
_SUMMED_ROWS = 4, 16
#: Enough rows that a task's sums are small beside its data.
_LEAST_TASK_ROWS = 16
#: One thread adds up the tasks' sums, so a plane has no more tasks unless they exceed these bytes.
_MOST_TASKS, _MOST_TASK_BYTES = 32, 1 << 20
#: The most constants that a launch may be given.
NUMBERS = 12


class _Arguments(NamedTuple):
    rows: Any
    channels: Any
    task_rows: Any
    block_rows: Any
    ahead: Any  # in bytes
    # For each plane: this sweep's tasks, and those of the sweep whose sums it reads.
    plane_tasks: Any
    summed_tasks: Any
    strides: Any = 0  # a table with a column per array: its pitch, and then the start of each plane
    reals: Any = (0.0,) * NUMBERS


class _Frame(NamedTuple):
    args: _Arguments
    arrays: tuple[Value, ...]
    task: Value
    plane: Value
    pitches: tuple[Value, ...]
    starts: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Cell:
    """One vector of channels in one row. Its values have the accumulator's type."""

    dtype: DType
    frame: _Frame
    row: Value
    column: Value
    #: The channels that are left, where they are fewer than a vector.
    count: Value | None
    #: From it to the cell that as many turns would have reached in the order of memory.
    skew: Operand
    #: Two sums of each type over a block of rows, and those that a formula has added to.
    partial: dict[tuple[int, ir.Type], Variable]
    used: set[tuple[int, ir.Type]]

    def numbers(self, count: int, element: ir.Type = F32) -> list[Value]:
        """The constants that the launch was given."""
        return [each.to(element) for each in self.frame.args.reals[:count]]

    def load(self, array: Value, dtype: DType | None = None) -> Value:
        """`dtype` is the array's, if it is not the matrix's."""
        dtype = dtype or self.dtype
        place = self._in_array(array, dtype, self.column)
        memory.prefetch(
            memory.address(memory.advanced(place, self.skew), I8, self.frame.args.ahead)
        )
        return _decoded(memory.load_lanes(place, lanes(), self.count), dtype)

    def load_one(self, array: Value, dtype: DType) -> Value:
        """In every lane, from an array that has one value for each row."""
        return _decoded(memory.load(self._in_array(array, dtype, 0)).splat(lanes()), dtype)

    def store(
        self, array: Value, value: Value, dtype: DType | None = None, subnormals: bool = False
    ) -> None:
        dtype = dtype or self.dtype
        self._store(self._in_array(array, dtype, self.column), value, dtype.name, subnormals)

    def get(self, table: Value, row: Operand = 0) -> Value:
        """From a float32 table with a column per channel."""
        return memory.load_lanes(self._in_table(table, row), lanes(), self.count)

    def put(self, table: Value, value: Value, row: Operand = 0) -> None:
        self._store(self._in_table(table, row), value, "float32")

    def add_across(self, array: Value, term: Value) -> None:
        """Sums the term over the row's channels, into a float32 array with a value for each row."""
        if self.count is not None:
            term = v.where(memory.first_lanes(self.count, lanes()), term, 0.0)
        while (half := term.lanes // 2) > 0:
            term = term.shuffle(range(half)) + term.shuffle(range(half, 2 * half))
        place = memory.address(array, F32, self.frame.plane * self.frame.args.rows + self.row)
        memory.store(
            place, either(self.column > 0, lambda: term + memory.load(place), lambda: term)
        )

    def add_to(self, sums: Value, *terms: Value) -> None:
        """Add each term to one of the task's float64 sums, after a few rows in its own type."""
        for index, term in enumerate(terms):
            self.partial[index, term.element].value += term
            self.used.add((index, term.element))

    def totals(self, sums: Value, count: int = _SUMS) -> list[Value]:
        """The sums of an earlier sweep, over all its tasks in this plane."""
        totals = [Variable(v.constant(0, F64, lanes())) for _ in range(count)]
        tasks = self.frame.args.summed_tasks
        with counting(self.frame.plane * tasks, (self.frame.plane + 1) * tasks) as task:
            for index, total in enumerate(totals):
                place = _sum_at(self.frame, sums, task, index, self.column)
                total.value += memory.load(place, lanes())
        return [total.value for total in totals]

    def _in_array(self, array: Value, dtype: DType, column: Operand) -> Value:
        frame = self.frame
        number = next(n for n, each in enumerate(frame.arrays) if each is array)
        row = frame.starts[number] + frame.pitches[number] * self.row
        return memory.address(array, memory.ELEMENTS[dtype.name], row, column)

    def _in_table(self, table: Value, row: Operand) -> Value:
        return memory.address(table, F32, self.frame.args.channels * row, self.column)

    def _store(self, place: Value, value: Value, dtype: str, subnormals: bool = False) -> None:
        exact = subnormals or value.element != F32
        memory.store_lanes(place, memory.encode(value.splat(lanes()), dtype, exact), self.count)


def _decoded(stored: Value, dtype: DType) -> Value:
    return memory.decode(stored, dtype.name, memory.ELEMENTS[dtype.accumulator])


def _sum_at(frame: _Frame, sums: Value, task: Value, index: int, column: Operand) -> Value:
    """`sums` has the shape (task, sum, channel), with the channels padded to whole vectors."""
    padded = v.round_up(frame.args.channels, lanes())
    return memory.address(sums, F64, (task * _SUMS + index) * padded, column)


#: Takes a Cell and then the step's arrays. One that is named `sums` comes last, and starts at 0. It
#: is a function, or a frozen dataclass that can be called and lists those names as `arrays`.
Formula = Callable[..., None]


@dataclass(frozen=True)
class _KernelKey(Static):
    formula: Formula
    dtype: DType

    def __repr__(self) -> str:
        name = getattr(self.formula, "__name__", self.formula)
        return f"{self.formula.__module__}.{name} in {self.dtype.name}"

    @property
    def arrays(self) -> tuple[str, ...]:
        if not (code := getattr(self.formula, "__code__", None)):
            return tuple(self.formula.arrays)  # type: ignore[attr-defined]
        return tuple(code.co_varnames[1 : code.co_argcount])

    @property
    def sums(self) -> bool:
        return self.arrays[-1] == "sums"


@staged
def _open(key: _KernelKey, call: Value, task: Value) -> _Frame:
    (args, arrays), count = unpack(_Arguments, call), len(key.arrays)
    plane, strides = task // args.plane_tasks, table_of(call, args.strides)
    pitches, starts = (
        tuple(memory.word(line, number) for number in range(count))
        for line in (strides, memory.address(strides, I64, (plane + 1) * ARRAYS))
    )
    frame = _Frame(args, arrays[:count], task, plane, pitches, starts)
    if key.sums:
        start, end = (_sum_at(frame, frame.arrays[-1], each, 0, 0) for each in (task, task + 1))
        memory.clear(start, end.cast("ptrtoint", I64) - start.cast("ptrtoint", I64))
    return frame


@staged
def _sweep_rows(key: _KernelKey, frame: _Frame, first: Value, end: Value) -> None:
    def column_of(column: Value, count: Value | None) -> None:
        kinds = itertools.product(range(_SUMS), (F32, F64))
        partial = {kind: Variable(v.constant(0, kind[1], lanes())) for kind in kinds}
        used: set[tuple[int, ir.Type]] = set()
        with counting(first, end, unroll=False) if key.sums else nullcontext(first) as row:
            skew = column * (end - first - 1) + (row - first) * (lanes() - frame.args.channels)
            key.formula(
                Cell(key.dtype, frame, row, column, count, skew if key.sums else 0, partial, used),
                *frame.arrays,
            )
        for kind in (each for each in partial if each in used):
            place = _sum_at(frame, frame.arrays[-1], frame.task, kind[0], column)
            memory.store(place, memory.load(place, lanes()) + partial[kind].value.to(F64))

    left = frame.args.channels % lanes()
    with counting(0, whole := frame.args.channels - left, lanes(), unroll=False) as column:
        column_of(column, None)
    with when(left > 0):
        column_of(whole, left)


def sweep(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        frame = _open(key, call, task)
        args = frame.args
        first = (task - frame.plane * args.plane_tasks) * args.task_rows
        end = min(first + args.task_rows, args.rows)
        while first < end:
            _sweep_rows(key, frame, first, min(first + args.block_rows, end))
            first += args.block_rows

    return kernel


class Strided(NamedTuple):
    """Where the rows of one of a step's arrays lie, in elements."""

    pitch: int  # from one row to the next
    starts: Any = 0  # of each plane


class Matrix(NamedTuple):
    rows: int
    channels: int
    dtype: DType
    planes: int = 1

    @property
    def nbytes(self) -> int:
        return self.planes * self.rows * self.channels * self.dtype.itemsize

    @property
    def task_rows(self) -> int:
        """The tasks number a power of two, which a team shares evenly."""
        nbytes = self.nbytes // self.planes
        most = min(self.rows // _LEAST_TASK_ROWS, max(_MOST_TASKS, nbytes // _MOST_TASK_BYTES))
        tasks = max(min(2 * nbytes // team.TASK_BYTES, most), 1)
        return max(ceil_div(self.rows, 1 << tasks.bit_length() - 1), 1)

    @property
    def plane_tasks(self) -> int:
        return ceil_div(self.rows, self.task_rows)

    @property
    def sum_nbytes(self) -> int:
        """From a task's first sums to its second."""
        return v.round_up(self.channels, lanes()) * 8

    @property
    def sums_nbytes(self) -> int:
        return self.planes * self.plane_tasks * _SUMS * self.sum_nbytes

    def per_element(
        self,
        formula: Formula,
        numbers: Sequence[float] = (),
        strides: Sequence[Strided | None] = (),
    ) -> Launch:
        """`strides` are those of the first arrays. The others have the matrix's shape."""
        microseconds = 2 * self.nbytes / team.BYTES_PER_US
        return self._launch(
            _KernelKey(formula, self.dtype), self.rows, numbers, strides, microseconds
        )

    def per_channel(
        self, formula: Formula, numbers: Sequence[float] = (), dtype: DType | None = None
    ) -> Launch:
        """A formula for one row of each plane, which may read the totals of this matrix's sums.

        `dtype` is that of its arrays, if not the matrix's.
        """
        return self._launch(_KernelKey(formula, dtype or self.dtype), 1, numbers, (), 0)

    def _launch(
        self,
        key: _KernelKey,
        rows: int,
        numbers: Sequence[float],
        strides: Sequence[Strided | None],
        microseconds: float,
    ) -> Launch:
        table = np.zeros((1 + self.planes, ARRAYS), np.int64)
        table[0] = self.channels
        if self.planes > 1:
            table[1:] = np.arange(self.planes)[:, None] * (rows * self.channels)
        for number, given in enumerate(strides):
            if given:
                table[0, number], table[1:, number] = given
        kernel, tasks = native(sweep, key), ceil_div(rows, self.task_rows)
        (fewest, most), row_bytes = _SUMMED_ROWS, self.channels * self.dtype.itemsize
        block = min(max(_AHEAD // row_bytes, fewest), most) if key.sums else 1
        ahead = max(_AHEAD, block * row_bytes * key.sums)
        args = _Arguments(
            rows, self.channels, self.task_rows, block, ahead, tasks, self.plane_tasks, 0, numbers
        )
        return team.launch(kernel, self.planes * tasks, microseconds, args, strides=table)
