"""The routines of a concatenation and of a transpose."""

from __future__ import annotations

import itertools
import math

from mxpool.core.layout import Shape
from mxpool.core.operator import Plan, Shapes
from mxpool.core.routine import Pass, Routine

from .kernels import copy_rows, transpose


class ConcatPlan(Plan):
    """Each input is some bytes of every row of the output."""

    def __init__(self, inputs: Shapes, itemsize: int) -> None:
        sizes = [shape[-1] * itemsize for shape in inputs.values()]
        parts = zip(inputs, sizes, itertools.accumulate(sizes, initial=0), strict=False)
        self._parts = [(name, size, start) for name, size, start in parts if size]
        self._rows, self._row_bytes = math.prod(next(iter(inputs.values()))[:-1]), sum(sizes)

    def forward(self, routine: Routine) -> None:
        for name, size, start in self._parts:
            launch = copy_rows(self._rows, size, size, self._row_bytes)
            routine.run(launch, routine[name], routine["output"].plus(start))

    def backward(self, routine: Routine) -> None:
        for name, size, start in self._parts:
            with routine.only_for(gradient := routine[f"d_{name}"]):
                launch = copy_rows(self._rows, size, self._row_bytes, size)
                routine.run(launch, routine["dy"].plus(start), gradient)


class TransposePlan(Plan):
    """Each sample is a matrix, whose rows are the axes from 1 up to `cut`."""

    def __init__(self, shape: Shape, cut: int, itemsize: int) -> None:
        self._batch, self._itemsize = shape[0], itemsize
        self._rows, self._columns = math.prod(shape[1:cut]), math.prod(shape[cut:])

    def forward(self, routine: Routine) -> None:
        launch = transpose(self._batch, self._rows, self._columns, self._itemsize)
        source, target = ("d_data", "dy") if routine.pass_ is Pass.TANGENT else ("data", "output")
        routine.run(launch, routine[source], routine[target])

    def backward(self, routine: Routine) -> None:
        launch = transpose(self._batch, self._columns, self._rows, self._itemsize)
        routine.run(launch, routine["dy"], routine["d_data"])
