"""Which convolutions Winograd's method takes, and how their work is cut up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mxpool.backends.onednn import library as dnnl
from mxpool.backends.onednn.primitives import Handle, reorder, tensor
from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.layout import Shape, ceil_div
from mxpool.core.routine import NOTHING, Array, Routine
from mxpool.jit import team
from mxpool.jit.compiler import native
from mxpool.jit.isa import lanes, target
from mxpool.jit.sweep import Matrix
from mxpool.jit.threads import thread_count
from mxpool.jit.vector import round_up
from mxpool.ops.elementwise.activation import Activation
from mxpool.ops.elementwise.sums import sum_rows

from ..direct import Forward
from ..gemm.method import Gemm
from ..params import ConvolutionParams
from ..tail import Map, Tail
from . import direct_outputs, direct_taps, forward, weight_gradient
from .algebra import MATRICES, OUTPUTS, SIDE, TAPS, block, heights
from .tiles import CHUNK, SPACING, Arguments

#: The vector operations that transform one vector of weights, and one of a tile's data.
_WEIGHT_COST, _DATA_COST = 300, 400
#: The most tiles in a forward task, and the most channels or filters in a task of weights.
_TASK_TILES, _TASK_SIDE = 96, 128
#: These kernels are further from the peak than the direct ones, so they must save this much.
_MARGIN = 0.9


def _scratch(tiles: int, channels: int, filters: int, weight_floats: int, words: int) -> Shape:
    """The layout of a thread's memory: `Arguments` from `input_plane` to `thread_floats`."""
    input_plane, product_plane = (tiles * width + SPACING for width in (CHUNK, block()))
    products = ceil_div(channels, CHUNK) * MATRICES * input_plane
    weights = products + filters // block() * MATRICES * product_plane
    worklist = weights + weight_floats
    floats = worklist + round_up(2 * words, SPACING)
    return input_plane, product_plane, products, weights, worklist, floats


class TiledConvolution(NamedTuple):
    """A stride-1 3x3 convolution from data of one shape to that of another."""

    source: Shape
    result: Shape
    dilation: int = 1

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
        products = MATRICES * round_up(self.tiles, heights()[1])
        weights = _WEIGHT_COST * ceil_div(self.tiles, task_tiles)
        data = _DATA_COST * self.tiles * (channels + filters)
        return ((products + weights) * channels * filters + data) / lanes()

    @property
    def has_whole_vectors(self) -> bool:
        return self.source[-1] % lanes() == self.result[-1] % lanes() == 0

    def pays(self) -> bool:
        if not (
            self.has_whole_vectors or (self.source[-1] % lanes() == 0 and target().has_free_masks)
        ):
            return False
        direct = math.prod(self.result) * self.source[-1] * TAPS**2 / lanes()
        return self.operations(_TASK_TILES) < _MARGIN * direct

    def _cut(self, threads: int) -> tuple[int, int]:
        """The tiles and the filters of a task, for which a team is done soonest."""
        blocks, fewest = ceil_div(self.result[-1], block()), ceil_div(self.tiles, _TASK_TILES)
        choices = []
        for parts in range(fewest, fewest + threads):
            task_tiles = round_up(ceil_div(self.tiles, parts), heights()[1])
            for shares in range(1, min(blocks, threads) + 1):
                rounds = ceil_div(ceil_div(self.tiles, task_tiles) * shares, threads)
                filters = ceil_div(blocks, shares) * block()
                task = TiledConvolution(self.source, (task_tiles, OUTPUTS, OUTPUTS, filters))
                choices.append((rounds * task.operations(task_tiles), task_tiles, filters))
        return min(choices)[1:]

    def convolve(
        self,
        routine: Routine,
        flipped: bool,
        activation: Activation,
        pitches: Shape,
        *arrays: Array,
    ) -> None:
        """`arrays` are x, the packed weights, the bias, the residual and y.

        `pitches` are those of x, the residual and y.
        """
        tiles, filters = self._cut(thread_count())
        task, weights = (tiles, self.source[-1], filters), SIDE * CHUNK * block()
        words = direct_outputs.worklist_words(tiles)
        scratch = _scratch(tiles, self.source[-1], block(), weights, words)
        kernel = native(forward.convolver, lanes(), block(), heights()[1])
        self._run(routine, kernel, task, scratch, arrays, pitches, flipped, activation)

    def correlate(self, routine: Routine, x: Array, dy: Array) -> Array:
        """Gives the weights' gradient, packed."""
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
            *(min(tiles, weight_gradient.BATCH), channels, filters),
            *(sums * direct_taps.sum_plane(), direct_taps.worklist_words(channels)),
        )
        copies = Matrix(ceil_div(self.tiles, tiles), self.packed_floats, DTYPES["float32"])
        packed, task = routine.allocate(copies.nbytes), (tiles, channels, filters)
        kernel = native(weight_gradient.correlator, block())
        self._run(routine, kernel, task, scratch, (x, dy, packed), (self.source[-1], 0, 0))
        if copies.rows > 1:
            sum_rows(routine, copies, packed, packed)
        return packed

    @property
    def packed_floats(self) -> int:
        return TAPS**2 * self.source[-1] * round_up(self.result[-1], block())

    def _run(
        self,
        routine: Routine,
        kernel: int,
        task: Shape,
        scratch: Shape,
        arrays: tuple[Array, ...],
        pitches: Shape,
        flipped: bool = False,
        activation: Activation = Activation(),  # noqa: B008
    ) -> None:
        """`task` is its tiles, channels and filters."""
        tasks = math.prod(map(ceil_div, (self.tiles, self.source[-1], self.result[-1]), task))
        pad = ((self.result[axis] - self.source[axis]) // 2 + self.dilation for axis in (1, 2))
        args = Arguments(
            *(self.tiles, *self.grid),
            *(*self.source[1:], *pad, *self.result[1:], self.dilation, *pitches),
            *(flipped, *task, *scratch),
        )._replace(reals=activation[:4])
        zeros = np.zeros(max(self.source[-1], self.result[-1]), np.float32)
        microseconds = self.operations(task[0]) / team.VECTOR_OPS_PER_US
        memory = routine.allocate(4 * args.thread_floats * thread_count())
        routine.run(team.launch(kernel, tasks, microseconds, args, zeros=zeros), memory, *arrays)


def takes(params: ConvolutionParams, data: Shape, dtype: DType) -> bool:
    return params.has_winograd_window and dtype.name == "float32"


class Winograd(Gemm):
    """For a convolution that `takes` accepts. A pass that would not gain is left to the others."""

    def __init__(self, params: ConvolutionParams, data: Shape, dtype: DType) -> None:
        super().__init__(params, data, dtype)
        x, y = ((*shape[:-1], shape[-1] // params.num_group) for shape in (data, self.result.shape))
        #: Of one group.
        self._to_output = TiledConvolution(x, y, params.dilate[0])
        self._to_data = TiledConvolution(y, x, params.dilate[0])
        self._pays = self._to_output.pays() and self.weight_dtype == dtype

    def _formats(self, back: bool) -> tuple[Handle, Handle]:
        """A group's weights as stored and as packed. Going back, channels and filters swap."""
        order = (2, 1, 3, 4) if back else (1, 2, 3, 4)
        dims, strides = (tuple(each[axis] for axis in order) for each in self.grouped_axes)
        blocked = dnnl.BLOCKED_FILTERS[block()]
        return tensor(dims, self.weight_dtype, strides), tensor(dims, self.dtype, blocked)

    def _pack(
        self, routine: Routine, back: bool, weight: Array, scales: Array, packed: Array
    ) -> None:
        tiled, (stored, blocked) = self._to_data if back else self._to_output, self._formats(back)
        steps = self.grouped_axes[1][0] * self.weight_dtype.itemsize, 4 * tiled.result[-1]
        for group in range(self.params.num_group):
            source, own_scales = _of_group(group, (weight, scales), steps)
            result = packed.plus(4 * tiled.packed_floats * group)
            reorder(routine, (stored, source), (blocked, result), own_scales, tiled.result[-1:])

    def _convolve(
        self, routine: Routine, back: bool, x: Map, packed: Array, bias: Array, tail: Tail
    ) -> None:
        """For a tail with no formula."""
        tiled, groups = self._to_data if back else self._to_output, self.params.num_group
        channels, filters = tiled.source[-1], tiled.result[-1]
        pitches = (x.pitch or channels * groups, filters * groups, tail.y.pitch or filters * groups)
        arrays = (x.array, packed, bias, tail.residual, tail.y.array)
        steps = [4 * floats for floats in (channels, tiled.packed_floats, *[filters] * 3)]
        activation = Activation.of(tail.activation)
        for group in range(groups):
            tiled.convolve(routine, back, activation, pitches, *_of_group(group, arrays, steps))

    def inference(self, bias: DType | None, tail: Tail) -> Forward:
        return self.forward(bias, tail) if self._pays else super().inference(bias, tail)

    def forward(self, bias: DType | None, tail: Tail) -> Forward:
        if not self._pays:
            return super().forward(bias, tail)

        def pack(routine: Routine, *arrays: Array) -> None:
            self._pack(routine, False, *arrays)

        def run(routine: Routine, x: Map, packed: Array, bias: Array) -> None:
            with tail.finished_apart(routine, self.result, activates=True, slices=True) as y:
                self._convolve(routine, False, x, packed, bias, tail._replace(y=y))

        nbytes = 4 * self._to_output.packed_floats * self.params.num_group
        return Forward("Winograd", nbytes, pack, run)

    def data_gradient(self, routine: Routine, dy: Array, weight: Array, dx: Array) -> None:
        if not self._to_data.pays():
            return super().data_gradient(routine, dy, weight, dx)
        packed = routine.allocate(4 * self._to_data.packed_floats * self.params.num_group)
        self._pack(routine, True, weight, NOTHING, packed)
        self._convolve(
            routine, True, Map(dy, self.dtype), packed, NOTHING, Tail(Map(dx, self.dtype))
        )

    def weight_gradient(self, routine: Routine, dy: Array, x: Array, d_weight: Array) -> None:
        plain = self.params.num_group == self._to_output.dilation == 1
        if not (plain and self._to_output.has_whole_vectors and self._pays):
            return super().weight_gradient(routine, dy, x, d_weight)
        stored, blocked = self._formats(back=False)
        packed = self._to_output.correlate(routine, x, dy)
        reorder(routine, (blocked, packed), (stored, d_weight))


def _of_group(group: int, arrays: Sequence[Array], steps: Sequence[int]) -> list[Array]:
    """`steps` are the bytes from one group's part of each to the next."""
    pairs = zip(arrays, steps, strict=True)
    return [each if each == NOTHING else each.plus(step * group) for each, step in pairs]
