"""Which convolutions Winograd's method takes, and how their work is cut up."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.layout import Shape, ceil_div
from mxpool.core.routine import NOTHING, Array, Routine
from mxpool.jit import team
from mxpool.jit.compiler import native
from mxpool.jit.isa import lanes, target
from mxpool.jit.threads import thread_count
from mxpool.jit.vector import round_up
from mxpool.ops.elementwise.activation import Activation
from mxpool.ops.elementwise.plans import ArrayType

from ..layer import Layer, Method
from ..packing import Packing
from ..params import is_winograd_window
from ..tail import Map, Tail
from . import direct_outputs, direct_taps, forward, products, weight_gradient
from .algebra import MATRICES, OUTPUTS, TAPS, block
from .tiles import CHUNK, SPACING, Arguments

#: The vector operations that transform one vector of a tile's data.
_DATA_COST = 300
#: The most tiles in a forward task, and the most channels or filters in a task of weights.
_TASK_TILES, _TASK_SIDE = 96, 128
#: These kernels are further from the peak than the direct ones, so they must save this much.
_MARGIN = 0.9


def _scratch(input_chunk: int, channels: int, sums: int, weights: int, words: int) -> Shape:
    """The `Arguments` from `input_chunk` to `thread_floats`, given the size of each area."""
    sizes = (
        ceil_div(channels, CHUNK) * input_chunk,
        sums,
        weights,
        round_up(2 * words, SPACING),
    )
    return input_chunk, *itertools.accumulate(sizes)


class TiledConvolution(NamedTuple):
    """A stride-1 3x3 convolution from data of one shape to that of another.

    With a `stride`, it is each of a deconvolution's phases.
    """

    source: Shape
    result: Shape
    dilation: int = 1
    stride: int = 1
    is_flipped: bool = False

    @property
    def grid(self) -> Shape:
        step = self.dilation
        return tuple(ceil_div(length, OUTPUTS * step) * step for length in self.result[1:3])

    @property
    def tiles(self) -> int:
        return self.result[0] * math.prod(self.grid)

    def operations(self, task_tiles: int) -> float:
        """Roughly, in vector operations."""
        channels, filters = self.source[-1], round_up(self.result[-1], block())
        tasks, rest = divmod(self.tiles, task_tiles)
        each = tasks * products.operations(task_tiles, self.stride)
        if rest:
            each += products.operations(rest, self.stride)
        data = _DATA_COST * self.tiles * (channels + filters * self.stride**2)
        return (each * channels * filters + data) / lanes()

    @property
    def has_whole_vectors(self) -> bool:
        return self.source[-1] % lanes() == self.result[-1] % lanes() == 0

    def pays(self) -> bool:
        if not (
            self.has_whole_vectors or (self.source[-1] % lanes() == 0 and target().has_free_masks)
        ):
            return False
        direct = math.prod(self.result) * self.source[-1] * (TAPS - 1 + self.stride) ** 2 / lanes()
        return self.operations(_TASK_TILES) < _MARGIN * direct

    def _cut(self, threads: int) -> tuple[int, int]:
        """The tiles and the filters of a task, for which a team is done soonest."""
        blocks, fewest = ceil_div(self.result[-1], block()), ceil_div(self.tiles, _TASK_TILES)
        choices = []
        for parts in range(fewest, fewest + threads):
            task_tiles = ceil_div(self.tiles, parts)
            for shares in range(1, min(blocks, threads) + 1):
                rounds = ceil_div(ceil_div(self.tiles, task_tiles) * shares, threads)
                filters = ceil_div(blocks, shares) * block()
                task = self._replace(result=(task_tiles, OUTPUTS, OUTPUTS, filters), dilation=1)
                choices.append((rounds * task.operations(task_tiles), task_tiles, filters))
        return min(choices)[1:]

    def convolve(
        self,
        routine: Routine,
        activation: Activation,
        pitches: Shape,
        *arrays: Array,
    ) -> None:
        """`arrays` are x, the packed weights, the bias, the residual and y.

        `pitches` are those of x, the residual and y.
        """
        tiles, filters = self._cut(thread_count())
        task, slots = (tiles, self.source[-1], filters), products.slots(tiles)
        areas = (
            slots * products.products().slot,
            products.weight_floats(),
            direct_outputs.worklist_words(tiles),
        )
        scratch = _scratch(slots * products.INPUTS.slot, self.source[-1], *areas)
        kernel = native(forward.convolver, products.KernelKey(self.stride))
        self._run(routine, kernel, task, scratch, arrays, pitches, activation)

    def correlate(self, routine: Routine, pitches: Shape, x: Array, dy: Array) -> tuple[Array, int]:
        """Gives packed copies whose sum is the weights' gradient, and their number."""
        channels, filters = (
            round_up(ceil_div(size, ceil_div(size, _TASK_SIDE)), block())
            for size in (self.source[-1], self.result[-1])
        )
        pairs = ceil_div(self.source[-1], channels) * ceil_div(self.result[-1], filters)
        wanted = thread_count() // math.gcd(pairs, thread_count())
        parts = min(wanted, ceil_div(self.tiles, weight_gradient.BATCH))
        tiles = ceil_div(self.tiles, parts)
        sums = ceil_div(channels, CHUNK) * filters // block() * MATRICES
        scratch = _scratch(
            *(MATRICES * weight_gradient.INPUTS.matrix, channels),
            filters // block() * MATRICES * weight_gradient.gradients().matrix,
            *(sums * direct_taps.sum_plane(), direct_taps.worklist_words(channels)),
        )
        copies, task = ceil_div(self.tiles, tiles), (tiles, channels, filters)
        packed = routine.allocate(
            4 * copies * TAPS**2 * self.source[-1] * round_up(self.result[-1], block())
        )
        kernel = native(weight_gradient.correlator, block())
        self._run(routine, kernel, task, scratch, (x, dy, packed), pitches)
        return packed, copies

    def _run(
        self,
        routine: Routine,
        kernel: int,
        task: Shape,
        scratch: Shape,
        arrays: tuple[Array, ...],
        pitches: Shape,
        activation: Activation = Activation(),  # noqa: B008
    ) -> None:
        """`task` is its tiles, channels and filters."""
        tasks = math.prod(map(ceil_div, (self.tiles, self.source[-1], self.result[-1]), task))
        pad = ((self.result[axis] - self.source[axis]) // 2 + self.dilation for axis in (1, 2))
        args = Arguments(
            *(self.tiles, *self.grid),
            *(*self.source[1:], *pad, *self.result[1:], self.dilation, *pitches),
            *(self.stride, -self.stride if self.is_flipped else 1, *task, *scratch),
        )._replace(reals=activation[:4])
        zeros = np.zeros(max(self.source[-1], self.result[-1]), np.float32)
        microseconds = self.operations(task[0]) / team.VECTOR_OPS_PER_US
        memory = routine.allocate(4 * args.thread_floats * thread_count())
        routine.run(team.launch(kernel, tasks, microseconds, args, zeros=zeros), memory, *arrays)


class Winograd(Method):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        weights = layer.weights
        stride, dilation = layer.windows[0].stride, layer.windows[0].dilation
        x = (*layer.source[:-1], weights.channels)
        y = (layer.result[0], *(length // stride for length in layer.result[1:3]), weights.filters)
        #: Of one group.
        self._tiled = TiledConvolution(x, y, dilation, stride, layer.transposed)

    @cached_property
    def packing(self) -> Packing:
        return Packing(self.layer.weights, panel_vectors=block() // lanes(), taps_last=True)

    def convolves(self) -> bool:
        layer, stride = self.layer, self._tiled.stride
        if not is_winograd_window(layer.windows, layer.transposed, layer.weights.groups):
            return False
        has_whole_phases = stride == 1 or layer.result[1:3] == tuple(
            stride * n for n in layer.source[1:3]
        )
        is_float = layer.dtype == layer.weights.dtype == DTYPES["float32"]
        return has_whole_phases and is_float and self._tiled.pays()

    def convolve(
        self, routine: Routine, x: Map, *arrays: Array, bias: DType | None, tail: Tail
    ) -> None:
        """A deconvolution is a convolution with its taps flipped."""
        layer, channels, filters = self.layer, self._tiled.source[-1], self._tiled.result[-1]
        steps = (4 * channels, self.packing.set_bytes, *[4 * filters] * 3)
        activation, sums = Activation.of(tail.activation), ArrayType(layer.result, layer.dtype)
        with tail.finished_apart(routine, sums, activates=True, slices=True) as y:
            pitches = (x.pitch or layer.source[-1], layer.result[-1], y.pitch or layer.result[-1])
            for group in range(layer.weights.groups):
                own = _of_group(group, (x.array, *arrays, tail.residual, y.array), steps)
                with routine.reusing_scratch():
                    self._tiled.convolve(routine, activation, pitches, *own)

    def correlates(self) -> bool:
        return self._tiled.has_whole_vectors and self.convolves()

    def correlate(self, routine: Routine, x: Array, dy: Array, d_weight: Array) -> None:
        layer, weights = self.layer, self.layer.weights
        packing = replace(self.packing, weights=weights._replace(groups=1))
        steps = [4 * floats for floats in (weights.channels, weights.filters, weights.group_step)]
        for group in range(weights.groups):
            *maps, result = _of_group(group, (x, dy, d_weight), steps)
            with routine.reusing_scratch():
                sums = self._tiled.correlate(
                    routine, (layer.source[-1], 0, layer.result[-1]), *maps
                )
                packing.unpack(routine, *sums, result)


def _of_group(group: int, arrays: Sequence[Array], steps: Sequence[int]) -> list[Array]:
    """`steps` are the bytes from one group's part of each to the next."""
    pairs = zip(arrays, steps, strict=True)
    return [each if each == NOTHING else each.plus(step * group) for each, step in pairs]
