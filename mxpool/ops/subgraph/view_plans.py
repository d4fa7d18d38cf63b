"""The routines of `views.py`, which copy only what could not be left in place."""

from __future__ import annotations

import math
from collections.abc import Mapping

from mxpool.core.dtypes import DTYPES
from mxpool.core.layout import Shape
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


class CutPlan(Plan):
    has_gradient = False
    batched = ("data",)

    def __init__(self, data: Shape, parts: Mapping[str, range], itemsize: int) -> None:
        self._data, self._parts, self._itemsize = data, parts, itemsize
        self.sliceable = self.views = {name: part.start for name, part in parts.items()}

    def forward(self, routine: Routine) -> None:
        *positions, channels = self._data
        for name in (name for name in self._parts if name not in routine.in_place):
            part = self._parts[name]
            steps = (len(part), channels, routine.pitches.get(name, len(part)))
            launch = copy_rows(math.prod(positions), *(step * self._itemsize for step in steps))
            routine.run(launch, routine["data"].plus(part.start * self._itemsize), routine[name])
