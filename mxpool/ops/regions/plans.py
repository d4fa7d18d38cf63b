"""The routines of region pooling."""

from __future__ import annotations

import math

from mxpool.core.dtypes import DType
from mxpool.core.errors import OperatorError
from mxpool.core.layout import ceil_div
from mxpool.core.operator import Shapes
from mxpool.core.parsing import INT_MAX
from mxpool.core.routine import NOTHING, Array, Pass, Routine
from mxpool.ops.elementwise.sums import clear
from mxpool.ops.resize.precision import FloatPlan

from . import bins, kernels
from .operators import AlignParams, PoolingParams, PositionSensitiveParams, RegionParams
from .packing import Packing

_SIDES: dict[type[RegionParams], type[bins.Side]] = {
    PoolingParams: bins.Rounded,
    AlignParams: bins.Sampled,
    PositionSensitiveParams: bins.Scaled,
}


class RegionPlan(FloatPlan):
    def __init__(self, params: RegionParams, shapes: Shapes, dtype: DType) -> None:
        super().__init__(shapes, dtype)
        self._params, self._is_max = params, isinstance(params, PoolingParams)
        self._data, self._output = data, output = [
            params.maps(shapes, n) for n in ("data", "output")
        ]
        if self._is_max and self.sizes["data"] > INT_MAX:
            raise OperatorError(f"data has shape {shapes['data']}, too large for int32 positions")
        last, groups = params.channels_last, params.groups
        self._packing = Packing(data, last, output.channels, math.prod(groups), self.real)
        self._records = bins.Records(_SIDES[type(params)], params, data, output.batch, dtype)
        words = self._records.words
        self._schedule = kernels.Schedule(output, last, groups, self._packing, words, self.real)

    def forward(self, routine: Routine) -> None:
        maps, packing = self.read(routine, "data", routine.pass_ is Pass.TANGENT), self._packing
        flags = NOTHING
        if packing.is_needed:
            flags = self._zeros(routine, ceil_div(packing.flags, self.real.itemsize))
        records = self._tabulate(routine, flags)
        if packing.is_needed:
            data, maps = maps, routine.allocate(packing.size * self.real.itemsize)
            routine.run(packing.launch(unpacks=False), data, maps, flags)
        run, positions = kernels.maximum if self._is_max else kernels.average, NOTHING
        if routine.pass_ is Pass.RECORD:
            run, positions = kernels.maximum_and_position, routine["maxidx"]
        with self.writing(routine, "output") as y:
            routine.run(self._schedule.forward(run), maps, records, y, positions)

    def backward(self, routine: Routine) -> None:
        with routine.only_for(routine["d_rois"]):
            clear(routine, routine["d_rois"], self.sizes["rois"], self.dtype)
        packing, images = self._packing, self._data.batch
        unpacks = packing.is_needed and not self._is_max
        with self.writing(routine, "data") as dx:
            dy = self.read(routine, "output", gradient=True)
            used = self._output.channels * math.prod(self._params.groups)
            if not unpacks or used < self._data.channels:
                clear(routine, dx, self.sizes["data"], self.real)
            total = self._zeros(routine, packing.size) if unpacks else dx
            run = kernels.maximum_gradient if self._is_max else kernels.average_gradient
            records = NOTHING if self._is_max else self._tabulate(routine, NOTHING)
            routine.run(self._schedule.backward(run, images), total, records, dy, routine["maxidx"])
            if unpacks:
                routine.run(packing.launch(unpacks=True), dx, total)

    def _tabulate(self, routine: Routine, flags: Array) -> Array:
        records = routine.allocate(self._records.nbytes)
        for launch in (*self._records.checks(), self._records.launch()):
            routine.run(launch, routine["rois"], records, flags)
        return records

    def _zeros(self, routine: Routine, size: int) -> Array:
        clear(routine, array := routine.allocate(size * self.real.itemsize), size, self.real)
        return array
