"""The routines of `views.py`, which copy only what could not be left in place."""

from __future__ import annotations

from mxpool.core.dtypes import DTYPES
from mxpool.core.operator import Plan
from mxpool.core.routine import Routine
from mxpool.ops.elementwise.sums import flat
from mxpool.ops.movement.rows import copy_rows


class ReshapePlan(Plan):
    has_gradient = False
    views = {"output": None}

    def __init__(self, nbytes: int, keeps_samples: bool) -> None:
        self._nbytes, self.batched = nbytes, ("data",) * keeps_samples

    def forward(self, routine: Routine) -> None:
        if "output" not in routine.in_place:
            rows, size, _, _ = flat(self._nbytes, DTYPES["uint8"])
            launch = copy_rows(rows, size, size, size)
            routine.run(launch, routine["data"], routine["output"])
