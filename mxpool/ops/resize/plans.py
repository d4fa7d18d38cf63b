"""The routines of a resize, and of a deconvolution of each channel."""

from __future__ import annotations

import numpy as np

from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.operator import Shapes
from mxpool.core.routine import Array, Pass, Routine
from mxpool.jit.isa import lanes
from mxpool.ops.movement.transpose import transpose
from mxpool.ops.pooling.windows import Sliding

from . import launches
from .feature_maps import MapParams, Maps
from .launches import Steps
from .precision import FloatPlan
from .taps import Builder, WeightedTaps, of_windows

#: The widest filter for which the data's gradient is quicker along rows than between transposes.
_FEW_TAPS = 5


def _steps(maps: Maps, inner: int) -> Steps:
    """Where `inner` channels lie side by side."""
    return Steps(maps.pixels * inner, maps.width * inner, inner)


class ResizePlan(FloatPlan):
    """Each input is resized into its channels of the output, or added to all of them."""

    def __init__(
        self,
        params: MapParams,
        shapes: Shapes,
        dtype: DType,
        names: tuple[str, ...],
        builder: Builder,
        summed: bool = False,
    ) -> None:
        super().__init__(shapes, dtype)
        self._last, self._builder, self._summed = params.channels_last, builder, summed
        self._inputs = {name: params.maps(shapes, name) for name in names}
        self._output, self.batched = params.maps(shapes, "output"), names
        self.sliceable = ("output", *names) if self._last and self.dtype == self.real else ()

    def forward(self, routine: Routine) -> None:
        tangent = routine.pass_ is Pass.TANGENT
        with self.writing(routine, "output") as y:
            for name in self._inputs:
                self._resize(routine, name, self.read(routine, name, tangent), y)

    def backward(self, routine: Routine) -> None:
        dy = self.read(routine, "output", gradient=True)
        for name in self._inputs:
            with self.writing(routine, name) as dx:
                self._resize(routine, name, dx, dy)

    def _resize(self, routine: Routine, name: str, x: Array, y: Array) -> None:
        """From `x` to `y`, or backward from `y` to `x`."""
        maps, output, itemsize = self._inputs[name], self._output, self.real.itemsize
        before = [*self._inputs.values()][: [*self._inputs].index(name)]
        channel = 0 if self._summed else sum(each.channels for each in before)
        rows, columns = map(self._builder, maps[2:], output[2:])
        if self._last:
            samples, shape = 1, (maps.batch, maps.channels)
            x_steps = _steps(maps, routine.pitches.get(name, maps.channels))
            y_steps = _steps(output, routine.pitches.get("output", output.channels))
        else:  # a plane is an image of one channel; those of a concatenation are evenly spaced
            samples = 1 if maps.channels == output.channels else maps.batch  # in each sample
            shape = (maps.batch * maps.channels // samples, 1)
            x_steps, y_steps = _steps(maps, 1), _steps(output, 1)
        if backward := routine.pass_.is_backward:
            taps = rows.transposed(), columns.transposed()
            launch = launches.launch(self.real, *shape, taps, (y_steps, x_steps))
        else:
            add = self._summed and bool(before)
            launch = launches.launch(self.real, *shape, (rows, columns), (x_steps, y_steps), add)
        y = y.plus(channel * (1 if self._last else output.pixels) * itemsize)
        for sample in range(samples):
            pair = [
                array.plus(sample * each.channels * each.pixels * itemsize)
                for array, each in ((x, maps), (y, output))
            ]
            routine.run(launch, *pair[:: -1 if backward else 1])


class DeconvolutionPlan(FloatPlan):
    """Each tap joins a pixel of x, one of y and one of the filter. The products of two of them are
    summed into the third.

    With narrow filters, channels-first data is taken as it lies. Otherwise all three arrays are
    made channels-last.
    """

    def __init__(self, params: MapParams, shapes: Shapes, dtype: DType, scale: int) -> None:
        super().__init__(shapes, dtype)
        self._maps = {name: params.maps(shapes, name) for name in ("data", "output")}
        channels, _, side, _ = shapes["weight"]
        self._maps["weight"] = Maps(1, channels, side, side)
        self._first = ["weight"] if params.channels_last else list(self._maps)
        self._window = Sliding(side, scale, scale // 2, scale // 2)

    def forward(self, routine: Routine) -> None:
        self._contract(routine, "output", "data", "weight")

    def backward(self, routine: Routine) -> None:
        self._contract(routine, "data", "output", "weight")
        self._contract(routine, "weight", "output", "data")

    def _contract(self, routine: Routine, result: str, source: str, factor: str) -> None:
        vector = lanes(self.real.itemsize)
        widest = {"output": vector, "data": min(vector, _FEW_TAPS), "weight": 0}[result]
        by_planes = "data" in self._first and self._window.kernel <= widest
        batch, channels, *_ = self._maps[result]
        steps = {k: _steps(maps, 1 if by_planes else channels) for k, maps in self._maps.items()}
        rows, columns = (
            self._taps(axis, result, source, factor, steps[factor][1 + axis]) for axis in (0, 1)
        )
        shape = (batch * channels, 1) if by_planes else (batch, channels)
        filters = (channels, self._window.kernel) if by_planes else None
        pair = steps[source], steps[result]
        launch = launches.launch(self.real, *shape, (rows, columns), pair, filters=filters)
        moved = [] if by_planes or channels == 1 else self._first
        with self.writing(routine, result) as array:
            arrays = {name: self.read(routine, name, name == "output") for name in (source, factor)}
            for name in arrays.keys() & moved:
                first, arrays[name] = arrays[name], self.temporary(routine, name)
                routine.run(self._transpose(name, to_last=True), first, arrays[name])
            total = self.temporary(routine, result) if result in moved else array
            routine.run(launch, arrays[source], total, arrays[factor])
            if result in moved:
                routine.run(self._transpose(result, to_last=False), total, array)

    def _taps(self, axis: int, result: str, source: str, factor: str, step: int) -> WeightedTaps:
        """`step` is between the factor's positions."""
        lengths = {name: maps[2 + axis] for name, maps in self._maps.items()}
        windows = of_windows(self._window, lengths["output"])
        at = {"data": windows.target, "output": windows.source, "weight": windows.weight}
        if result == "weight" and axis == 0:  # the sum is over the rows of every image
            images = np.arange(self._maps["data"].batch)
            at = {k: np.add.outer(images * lengths[k] * (k != result), at[k]).ravel() for k in at}
        return WeightedTaps(
            at[result], at[source], at[factor] * step, lengths[result], lengths[source]
        )

    def _transpose(self, name: str, to_last: bool) -> Launch:
        maps = self._maps[name]
        matrix = (maps.channels, maps.pixels) if to_last else (maps.pixels, maps.channels)
        return transpose((maps.batch, *matrix), (0, 2, 1), self.real.itemsize)
