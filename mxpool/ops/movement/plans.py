"""The routines of the operators that move elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from mxpool.core.layout import Shape
from mxpool.core.operator import Plan, Shapes
from mxpool.core.routine import Pass, Routine

from .remap import Remap
from .rows import copy_rows
from .transpose import transpose


class ConcatPlan(Plan):
    """Each input is some bytes of every row of the output."""

    def __init__(self, inputs: Shapes, itemsize: int) -> None:
        sizes = [shape[-1] * itemsize for shape in inputs.values()]
        parts = zip(inputs, sizes, itertools.accumulate(sizes, initial=0), strict=False)
        self._parts = [(name, size, start) for name, size, start in parts if size]
        self._rows, self._row_bytes = math.prod(next(iter(inputs.values()))[:-1]), sum(sizes)
        self._itemsize, self.sliceable = itemsize, ("output",)
        self.contained = {name: start // itemsize for name, _, start in self._parts}
        self.batched = list(inputs) if len(next(iter(inputs.values()))) > 1 else ()

    def forward(self, routine: Routine) -> None:
        pitch = routine.pitches.get("output", 0) * self._itemsize or self._row_bytes
        for name, size, start in self._parts:
            if name not in routine.in_place:
                launch = copy_rows(self._rows, size, size, pitch)
                routine.run(launch, routine[name], routine["output"].plus(start))

    def backward(self, routine: Routine) -> None:
        for name, size, start in self._parts:
            with routine.only_for(gradient := routine[f"d_{name}"]):
                launch = copy_rows(self._rows, size, self._row_bytes, size)
                routine.run(launch, routine["dy"].plus(start), gradient)


class TransposePlan(Plan):
    """Of the data seen in any `shape` of its size."""

    def __init__(self, shape: Shape, order: Sequence[int], itemsize: int) -> None:
        self._shape, self._order, self._itemsize = shape, order, itemsize
        self.batched = ("data",) * (order[0] == 0)

    def forward(self, routine: Routine) -> None:
        launch = transpose(self._shape, self._order, self._itemsize)
        source, target = ("d_data", "dy") if routine.pass_ is Pass.TANGENT else ("data", "output")
        routine.run(launch, routine[source], routine[target])

    def backward(self, routine: Routine) -> None:
        moved = [self._shape[axis] for axis in self._order]
        back = [self._order.index(axis) for axis in range(len(moved))]
        routine.run(transpose(moved, back, self._itemsize), routine["dy"], routine["d_data"])


class RemapPlan(Plan):
    def __init__(self, remap: Remap, data: str) -> None:
        self._remap, self._data, self.batched = remap, data, (data,)

    def forward(self, routine: Routine) -> None:
        routine.run(self._remap.forward(), routine[self._data], routine["output"])

    def backward(self, routine: Routine) -> None:
        routine.run(self._remap.backward(), routine["dy"], routine[f"d_{self._data}"])


class CutPlan(Plan):
    """Each output is some channels of the input. For a gradient, they must cover it."""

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

    def backward(self, routine: Routine) -> None:
        *positions, channels = self._data
        for gradient, part in zip(routine.inputs, self._parts.values(), strict=True):
            steps = (len(part), len(part), channels)
            launch = copy_rows(math.prod(positions), *(step * self._itemsize for step in steps))
            routine.run(
                launch, routine[gradient], routine["d_data"].plus(part.start * self._itemsize)
            )
