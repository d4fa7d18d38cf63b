"""The routines of region pooling."""

from __future__ import annotations

import math

from mxpool.core.dtypes import DType
from mxpool.core.errors import OperatorError
from mxpool.core.layout import ceil_div
from mxpool.core.operator import Shapes
from mxpool.core.parsing import INT_MAX
from mxpool.core.routine import NOTHING, Array, Pass, Routine
from mxpool.jit import team
from mxpool.jit.isa import lanes
from mxpool.jit.vector import round_up
from mxpool.ops.elementwise.sums import clear
from mxpool.ops.resize.precision import FloatPlan

from . import bins, kernels
from .operators import AlignParams, PoolingParams, PositionSensitiveParams, RegionParams
from .packing import SLAB, Packing
from .tasks import Part, Schedule

_SIDES: dict[type[RegionParams], type[bins.Side]] = {
    PoolingParams: bins.Rounded,
    AlignParams: bins.Sampled,
    PositionSensitiveParams: bins.Scaled,
}


class RegionPlan(FloatPlan):
    def __init__(self, params: RegionParams, shapes: Shapes, dtype: DType) -> None:
        super().__init__(shapes, dtype)
        data, output = params.maps(shapes, "data"), params.maps(shapes, "output")
        if data.pixels > INT_MAX:
            raise OperatorError(f"data has shape {shapes['data']}, with over {INT_MAX} pixels")
        self._data, self._channels, self._groups = data, output.channels, math.prod(params.groups)
        self._last, self._is_max = params.channels_last, isinstance(params, PoolingParams)
        self._planar = not self._last and output.channels > 1
        self._by_group = self._groups > 1
        self._by_rows = self._by_group and self._planar
        #: Whether the data has each output pixel's channels side by side.
        self._is_packed = output.channels == 1 or (self._last and self._groups == 1)
        self._records = bins.Records(_SIDES[type(params)], params, data, output.batch, dtype)
        words = self._records.words
        self._schedule = Schedule(data.batch, output, self._planar, params.groups, words, self.real)

    def forward(self, routine: Routine) -> None:
        formula = kernels.average_along_rows if self._by_rows else kernels.average
        if self._is_max:
            formula = kernels.maximum_and_pixel if routine.pass_ is Pass.RECORD else kernels.maximum
        maps = self.read(routine, "data", routine.pass_ is Pass.TANGENT)
        if self._is_packed or self._by_rows:
            view, records = self._packing(self._channels).plain, self._tabulate(routine)
        else:
            packing = self._packing(SLAB)
            flags = self._zeros(routine, ceil_div(packing.flags, self.real.itemsize))
            view, records = packing.packed, self._tabulate(routine, flags)
            data, maps = maps, routine.allocate(packing.size * self.real.itemsize)
            routine.run(packing.launch(unpacks=False), data, maps, flags)
        launch = self._schedule.launch(formula, Part.GROUP if self._by_group else Part.BOXES, view)
        with self.writing(routine, "output") as y:
            winners = routine["maxidx"] if routine.pass_ is Pass.RECORD else NOTHING
            routine.run(launch, maps, records, y, winners)

    def backward(self, routine: Routine) -> None:
        """Threads that added to neighbouring channels of the same pixels would take cache lines
        from each other, so slabs of channels-last data are packed too."""
        with routine.only_for(routine["d_rois"]):
            clear(routine, routine["d_rois"], self.sizes["rois"], self.dtype)
        formula = kernels.average_gradient_along_rows if self._by_rows else kernels.average_gradient
        formula = kernels.maximum_gradient if self._is_max else formula
        slabs = 1 if self._by_group else ceil_div(team.CORES, self._data.batch)
        width = min(round_up(ceil_div(self._channels, slabs), lanes()), SLAB)
        packing = self._packing(width)
        in_planes = self._by_rows or (self._planar and self._is_max)
        in_place = in_planes or (self._is_packed and width >= self._channels)
        view = packing.plain if in_place else packing.packed
        launch = self._schedule.launch(formula, Part.GROUP if self._by_group else Part.IMAGE, view)
        with self.writing(routine, "data") as dx:
            if in_place or self._channels * self._groups < self._data.channels:
                clear(routine, dx, self.sizes["data"], self.real)
            total = dx if in_place else self._zeros(routine, packing.size)
            dy = self.read(routine, "output", gradient=True)
            routine.run(launch, total, self._tabulate(routine), dy, routine["maxidx"])
            if not in_place:
                routine.run(packing.launch(unpacks=True), dx, total)

    def _packing(self, width: int) -> Packing:
        return Packing(self._data, self._last, self._channels, self._groups, width, self.real)

    def _tabulate(self, routine: Routine, flags: Array = NOTHING) -> Array:
        records = routine.allocate(self._records.nbytes)
        for launch in (*self._records.checks(), self._records.launch()):
            routine.run(launch, routine["rois"], records, flags)
        return records

    def _zeros(self, routine: Routine, size: int) -> Array:
        clear(routine, array := routine.allocate(size * self.real.itemsize), size, self.real)
        return array
