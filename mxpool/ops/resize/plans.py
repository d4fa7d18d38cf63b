"""The routines of a resize, and of a deconvolution of each channel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mxpool.core.dtypes import DType
from mxpool.core.operator import Shapes
from mxpool.core.routine import Array, Pass, Routine
from mxpool.ops.movement.transpose import transpose
from mxpool.ops.pooling.windows import Sliding

from . import kernels
from .feature_maps import MapParams, Maps
from .kernels import Steps
from .precision import FloatPlan
from .taps import Builder, WeightedTaps, of_windows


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
            x_steps, y_steps = _steps(maps, maps.channels), _steps(output, output.channels)
        else:  # a plane is an image of one channel; those of a concatenation are evenly spaced
            samples = 1 if maps.channels == output.channels else maps.batch  # in each sample
            shape = (maps.batch * maps.channels // samples, 1)
            x_steps, y_steps = _steps(maps, 1), _steps(output, 1)
        if backward := routine.pass_.is_backward:
            taps = rows.transposed(), columns.transposed()
            launch = kernels.launch(self.real, *shape, taps, (y_steps, x_steps))
        else:
            add = self._summed and bool(before)
            launch = kernels.launch(self.real, *shape, (rows, columns), (x_steps, y_steps), add)
        y = y.plus(channel * (1 if self._last else output.pixels) * itemsize)
        for sample in range(samples):
            pair = [
                array.plus(sample * each.channels * each.pixels * itemsize)
                for array, each in ((x, maps), (y, output))
            ]
            routine.run(launch, *pair[:: -1 if backward else 1])


class DeconvolutionPlan(FloatPlan):
    """Each tap joins a pixel of x, one of y and one of the filter. A pass sums the products of two
    of them into the third. It runs channels-last, and transposes the arrays that are not."""

    def __init__(self, params: MapParams, shapes: Shapes, dtype: DType, scale: int) -> None:
        super().__init__(shapes, dtype)
        self._maps = {name: params.maps(shapes, name) for name in ("data", "output")}
        channels, _, side, _ = shapes["weight"]
        self._maps["weight"] = Maps(1, channels, side, side)
        self._transposed = ["weight"] if params.channels_last else list(self._maps)
        self._window = Sliding(side, scale, scale // 2, scale // 2)

    def forward(self, routine: Routine) -> None:
        self._contract(routine, "output", {n: self._read(routine, n) for n in ("data", "weight")})

    def backward(self, routine: Routine) -> None:
        dy = self._read(routine, "output", gradient=True)
        for name, other in (("data", "weight"), ("weight", "data")):
            with routine.only_for(routine[f"d_{name}"]):
                self._contract(routine, name, {"output": dy, other: self._read(routine, other)})

    def _contract(self, routine: Routine, result: str, operands: dict[str, Array]) -> None:
        batch, channels, *size = self._maps["output"]
        steps = {name: _steps(maps, channels) for name, maps in self._maps.items()}
        source, factor = operands
        taps = []
        for axis, length in enumerate(size):
            windows = of_windows(self._window, length)
            at = {"data": windows.target, "output": windows.source, "weight": windows.weight}
            if result == "weight" and axis == 0:  # the sum is over the rows of every image
                heights = {"data": windows.targets, "output": length, "weight": 0}
                at = {k: np.add.outer(np.arange(batch) * heights[k], at[k]).ravel() for k in at}
            offsets = at[factor] * steps[factor][1 + axis]
            lengths = (self._maps[name][2 + axis] for name in (result, source))
            taps.append(WeightedTaps(at[result], at[source], offsets, *lengths))
        shape = self._maps[result][:2]
        launch = kernels.launch(
            self.real, *shape, (taps[0], taps[1]), (steps[source], steps[result])
        )
        with self._writing(routine, result) as array:
            routine.run(launch, operands[source], array, operands[factor])

    def _read(self, routine: Routine, name: str, gradient: bool = False) -> Array:
        array, maps = self.read(routine, name, gradient), self._maps[name]
        if name not in self._transposed or maps.channels == 1:
            return array
        launch = transpose((maps.batch, maps.channels, maps.pixels), (0, 2, 1), self.real.itemsize)
        routine.run(launch, array, last := self.temporary(routine, name))
        return last

    @contextmanager
    def _writing(self, routine: Routine, name: str) -> Iterator[Array]:
        with self.writing(routine, name) as array:
            if name not in self._transposed or (maps := self._maps[name]).channels == 1:
                yield array
                return
            yield (last := self.temporary(routine, name))
            launch = transpose(
                (maps.batch, maps.pixels, maps.channels), (0, 2, 1), self.real.itemsize
            )
            routine.run(launch, last, array)
