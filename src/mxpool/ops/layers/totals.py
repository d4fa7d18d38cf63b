"""Steps that sum or clear whole arrays. Importing this module imports Numba."""

from __future__ import annotations

import math

from ..cpu import normalize
from ..cpu.sweep import Matrix
from ..dtypes import DType
from ..routine import Array, Routine, Space


def _flat(size: int, dtype: DType) -> Matrix:
    width = math.gcd(size, 256) if size % 16 == 0 else size
    return Matrix(size // width, width, dtype)


def add_to_total(routine: Routine, output: str, size: int, dtype: DType) -> None:
    """Honour ``grad_req='add'``."""
    total = routine[output]._replace(space=Space.TOTAL)
    with routine.only_for(total):
        routine.run(_flat(size, dtype).per_element(normalize.accumulate), routine[output], total)


def sum_rows(routine: Routine, matrix: Matrix, x: Array, total: Array) -> None:
    sums = routine.allocate(matrix.sums_nbytes)
    routine.run(matrix.per_element(normalize.sum_rows), x, sums)
    routine.run(matrix.per_channel(normalize.store_total), sums, total)


def clear(routine: Routine, output: str, size: int, dtype: DType) -> None:
    routine.run(_flat(size, dtype).per_element(normalize.clear), routine[output])
