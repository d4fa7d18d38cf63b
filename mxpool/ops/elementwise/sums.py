"""Steps that sum or clear whole arrays."""

from __future__ import annotations

import math

from mxpool.core.dtypes import DType
from mxpool.core.routine import Array, Routine, Space, When
from mxpool.jit import vector as v
from mxpool.jit.sweep import Cell, Matrix
from mxpool.jit.vector import F32, Value


def _sum_rows(cell: Cell, x: Value, sums: Value) -> None:
    cell.add_to(sums, cell.load(x))


def _store_total(cell: Cell, summed: Value, total: Value) -> None:
    cell.store(total, cell.totals(summed, 1)[0])


def _accumulate(cell: Cell, term: Value, total: Value) -> None:
    cell.store(total, cell.load(total) + cell.load(term), subnormals=True)


def _clear(cell: Cell, array: Value) -> None:
    cell.store(array, v.constant(0, F32))


def flat(size: int, dtype: DType) -> Matrix:
    """Any matrix of `size` elements will do; short rows give the threads tasks to share."""
    width = math.gcd(size, 256) if size % 16 == 0 else size
    return Matrix(size // width, width, dtype)


def add_to_total(routine: Routine, output: Array, size: int, dtype: DType) -> None:
    """Honour ``grad_req='add'`` for an output that the steps so far overwrite."""
    with routine.only_if(When.ADDED, output):
        total = output._replace(space=Space.TOTAL)
        routine.run(flat(size, dtype).per_element(_accumulate), output, total)


def sum_rows(
    routine: Routine, matrix: Matrix, x: Array, total: Array, dtype: DType | None = None
) -> None:
    """`total` gets a row for each plane. `dtype` is its own, if not the matrix's."""
    sums = routine.allocate(matrix.sums_nbytes)
    routine.run(matrix.per_element(_sum_rows), x, sums)
    store_totals(routine, matrix, sums, total, dtype)


def store_totals(
    routine: Routine, matrix: Matrix, sums: Array, total: Array, dtype: DType | None = None
) -> None:
    routine.run(matrix.per_channel(_store_total, (), dtype), sums, total)


def clear(routine: Routine, output: Array, size: int, dtype: DType) -> None:
    routine.run(flat(size, dtype).per_element(_clear), output)
