"""The steps of an update: a sweep over each weight."""

from __future__ import annotations

import math
from functools import lru_cache

from mxpool.core.dtypes import DTYPES
from mxpool.core.launch import Launch
from mxpool.core.operator import Plan, Shapes
from mxpool.core.routine import Routine
from mxpool.jit.sweep import Matrix
from mxpool.ops.elementwise import sums

from . import kernels
from .params import Settings, UpdateParams

_FLOAT = DTYPES["float32"]
#: A weight is cut into rows of this many elements, which threads can share, and one shorter row.
_ROW = 256


@lru_cache(maxsize=1024)  # a model that skips layers at random plans for ever new sets of weights
def _launch(rule: str, rows: int, length: int) -> Launch:
    return Matrix(rows, length, _FLOAT).per_element(getattr(kernels, rule))


class UpdatePlan(Plan):
    has_gradient = False

    def __init__(self, params: UpdateParams, shapes: Shapes) -> None:
        self.params, self.shapes = params, shapes

    def forward(self, routine: Routine) -> None:
        for index, names in enumerate(self.params.arrays):
            settings = routine["settings"].plus(index * len(Settings._fields) * _FLOAT.itemsize)
            whole, left = divmod(math.prod(self.shapes[names[0]]), _ROW)
            for start, rows, length in (0, whole, _ROW), (whole * _ROW, 1, left):
                if rows and length:
                    arrays = (routine[name].plus(start * _FLOAT.itemsize) for name in names)
                    routine.run(_launch(self.params.rule, rows, length), settings, *arrays)
        sums.clear(routine, routine["output"], 1, _FLOAT)
