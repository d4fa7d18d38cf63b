"""Steps on a whole output, whatever its shape. Importing this module imports Numba."""

from __future__ import annotations

import math

from ..cpu import normalize
from ..cpu.sweep import Matrix
from ..dtypes import DType
from ..routine import Routine, Space


def _flat(size: int, dtype: DType) -> Matrix:
    width = math.gcd(size, 256) if size % 16 == 0 else size
    return Matrix(size // width, width, dtype)


def add_to_total(routine: Routine, output: str, size: int, dtype: DType) -> None:
    """Honour ``grad_req='add'``."""
    total = routine[output]._replace(space=Space.TOTAL)
    with routine.only_for(total):
        routine.run(_flat(size, dtype).per_element(normalize.accumulate), routine[output], total)


def clear(routine: Routine, output: str, size: int, dtype: DType) -> None:
    routine.run(_flat(size, dtype).per_element(normalize.clear), routine[output])
