"""Kernels over channels-last data, seen as a matrix with a row per position::

    for each row of the task, for each vector of channels:  formula(cell, *arrays)

Such a kernel is written as its formula for one `Cell`. The sweep around it owns the loops, the last
partial vector and the threads. Tasks depend only on the shape, so sums come out the same at any
thread count.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div

from . import memory, team
from . import vector as v
from .arguments import unpack
from .compiler import native
from .control import Variable, counting, when
from .isa import lanes
from .staging import Static, staged
from .team import Kernel
from .vector import F32, F64, I8, I64, Operand, Value

#: The sums that a task may keep for each channel.
_SUMS = 2
#: Bytes by which loads are prefetched. The processor's own prefetcher stops at the end of a page.
_AHEAD = 4096
#: Enough rows that a task's sums are small beside its data.
_LEAST_TASK_ROWS = 32


class _Arguments(NamedTuple):
    rows: Any
    channels: Any
    task_rows: Any
    summed_tasks: Any  # of the sweep whose sums this one reads
    reals: Any = (0.0,) * 6


class _Frame(NamedTuple):
    args: _Arguments
    arrays: tuple[Value, ...]
    task: Value


@dataclass(frozen=True, eq=False)
class Cell:
    """One vector of channels in one row. Its values have the accumulator's type."""

    dtype: DType
    frame: _Frame
    row: Value
    column: Value
    #: The channels that are left, where they are fewer than a vector.
    count: Value | None

    def numbers(self, count: int, element: ir.Type = F32) -> list[Value]:
        """The constants that the launch was given."""
        return [each.to(element) for each in self.frame.args.reals[:count]]

    def load(self, array: Value) -> Value:
        name, number = self.dtype.name, memory.ELEMENTS[self.dtype.accumulator]
        memory.prefetch(memory.address(self._at(array, self.row, name), I8, _AHEAD))
        return memory.decode(self._load(array, self.row, name), name, number)

    def store(self, array: Value, value: Value) -> None:
        self._store(array, self.row, value, self.dtype.name)

    def get(self, table: Value, row: Operand = 0) -> Value:
        """From a float32 table with a column per channel."""
        return self._load(table, row, "float32")

    def put(self, table: Value, value: Value, row: Operand = 0) -> None:
        self._store(table, row, value, "float32")

    def add_to(self, sums: Value, *terms: Value) -> None:
        """Add each term to one of the task's float64 sums."""
        for index, term in enumerate(terms):
            place = _sum_at(self.frame, sums, self.frame.task, index, self.column)
            memory.store(place, memory.load(place, lanes()) + term.to(F64))

    def totals(self, sums: Value) -> list[Value]:
        """The sums of an earlier sweep, over all its tasks."""
        totals = [Variable(v.constant(0, F64, lanes())) for _ in range(_SUMS)]
        with counting(0, self.frame.args.summed_tasks) as task:
            for index, total in enumerate(totals):
                place = _sum_at(self.frame, sums, task, index, self.column)
                total.value += memory.load(place, lanes())
        return [total.value for total in totals]

    def _at(self, array: Value, row: Operand, dtype: str) -> Value:
        offset = self.frame.args.channels * row
        return memory.address(array, memory.ELEMENTS[dtype], offset, self.column)

    def _load(self, array: Value, row: Operand, dtype: str) -> Value:
        place = self._at(array, row, dtype)
        if self.count is None:
            return memory.load(place, lanes())
        return memory.load_lanes(place, lanes(), self.count)

    def _store(self, array: Value, row: Operand, value: Value, dtype: str) -> None:
        place, stored = self._at(array, row, dtype), memory.encode(value.splat(lanes()), dtype)
        if self.count is None:
            memory.store(place, stored)
        else:
            memory.store_lanes(place, stored, self.count)


def _sum_at(frame: _Frame, sums: Value, task: Value, index: int, column: Operand) -> Value:
    """`sums` has the shape (task, sum, channel), with the channels padded to whole vectors."""
    padded = v.round_up(frame.args.channels, lanes())
    return memory.address(sums, F64, (task * _SUMS + index) * padded, column)


#: Takes a Cell and then the step's arrays. One that is named `sums` comes last, and starts at 0.
Formula = Callable[..., None]


@dataclass(frozen=True)
class _KernelKey(Static):
    formula: Formula
    dtype: DType

    def __repr__(self) -> str:
        return f"{self.formula.__module__}.{self.formula.__name__} in {self.dtype.name}"

    @property
    def arrays(self) -> tuple[str, ...]:
        code = self.formula.__code__
        return code.co_varnames[1 : code.co_argcount]


@staged
def _open(key: _KernelKey, call: Value, task: Value) -> _Frame:
    args, arrays = unpack(_Arguments, call)
    frame = _Frame(args, arrays[: len(key.arrays)], task)
    if key.arrays[-1] == "sums":
        start, end = (_sum_at(frame, frame.arrays[-1], each, 0, 0) for each in (task, task + 1))
        memory.clear(start, end.cast("ptrtoint", I64) - start.cast("ptrtoint", I64))
    return frame


@staged
def _sweep_row(key: _KernelKey, frame: _Frame, row: Value) -> None:
    channels = frame.args.channels
    with counting(0, channels // lanes()) as vector:
        column = vector * lanes()
        key.formula(Cell(key.dtype, frame, row, column, None), *frame.arrays)
    left = channels % lanes()
    with when(left > 0):
        key.formula(Cell(key.dtype, frame, row, channels - left, left), *frame.arrays)


def sweep(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        frame = _open(key, call, task)
        first = task * frame.args.task_rows
        for row in range(first, min(first + frame.args.task_rows, frame.args.rows)):
            _sweep_row(key, frame, row)

    return kernel


class Matrix(NamedTuple):
    rows: int
    channels: int
    dtype: DType

    @property
    def nbytes(self) -> int:
        return self.rows * self.channels * self.dtype.itemsize

    @property
    def task_rows(self) -> int:
        fitting = team.TASK_BYTES // (self.channels * self.dtype.itemsize)
        return max(fitting, _LEAST_TASK_ROWS)

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows, self.task_rows)

    @property
    def sums_nbytes(self) -> int:
        return self.tasks * _SUMS * v.round_up(self.channels, lanes()) * 8

    def per_element(self, formula: Formula, numbers: Sequence[float] = ()) -> Launch:
        microseconds = 2 * self.nbytes / team.BYTES_PER_US
        return self._launch(formula, self.rows, numbers, microseconds)

    def per_channel(self, formula: Formula, numbers: Sequence[float] = ()) -> Launch:
        """A formula for tables alone, which may read the totals of this matrix's sums."""
        return self._launch(formula, 1, numbers, 0)

    def _launch(
        self, formula: Formula, rows: int, numbers: Sequence[float], microseconds: float
    ) -> Launch:
        kernel = native(sweep, _KernelKey(formula, self.dtype))
        args = _Arguments(rows, self.channels, self.task_rows, self.tasks, numbers)
        return team.launch(kernel, ceil_div(rows, self.task_rows), microseconds, args)
