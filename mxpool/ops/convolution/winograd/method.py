"""Which convolutions Winograd's method takes, and how their work is cut up."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mxpool.backends.onednn import library as dnnl
from mxpool.backends.onednn.primitives import Handle, reorder, tensor
from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.layout import Shape, ceil_div
from mxpool.core.routine import NOTHING, Array, Routine
from mxpool.jit import team
from mxpool.jit.compiler import native
from mxpool.jit.isa import lanes
from mxpool.jit.sweep import Matrix
from mxpool.jit.threads import thread_count, thread_number_address
from mxpool.jit.vector import round_up
from mxpool.ops.elementwise.activation import Activation
from mxpool.ops.elementwise.sums import sum_rows
from mxpool.ops.norm.params import EpilogueParams

from ..direct import Direct, Forward
from ..params import ConvolutionParams
from . import direct_outputs, direct_taps, forward, weight_gradient
from .algebra import MATRICES, OUTPUTS, SIDE, TAPS, block, heights
from .tiles import CHUNK, SPACING, Arguments

#: The vector operations that transform one vector of weights, and one of a tile's data.
_WEIGHT_COST, _DATA_COST = 400, 400
#: The most tiles in a forward task, and the most channels or filters in a task of weights.
_TASK_TILES, _TASK_SIDE = 96, 128
#: These kernels are further from the peak than oneDNN's, so they must save this much to be chosen.
_MARGIN = 0.8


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

    @property
    def grid(self) -> Shape:
        return tuple(ceil_div(length, OUTPUTS) for length in self.result[1:3])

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

    def pays(self) -> bool:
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
        self, routine: Routine, flipped: bool, activation: Activation, *arrays: Array
    ) -> None:
        """`arrays` are x, the packed weights, the bias, the residual and y."""
        tiles, filters = self._cut(thread_count())
        task, weights = (tiles, self.source[-1], filters), SIDE * CHUNK * block()
        words = direct_outputs.worklist_words(tiles)
        scratch = _scratch(tiles, self.source[-1], block(), weights, words)
        kernel = native(forward.convolver, lanes(), block(), heights()[1])
        self._run(routine, kernel, task, scratch, arrays, flipped, activation)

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
        self._run(
            routine, native(weight_gradient.correlator, block()), task, scratch, (x, dy, packed)
        )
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
        flipped: bool = False,
        activation: Activation = Activation(),  # noqa: B008
    ) -> None:
        """`task` is its tiles, channels and filters."""
        tasks = math.prod(map(ceil_div, (self.tiles, self.source[-1], self.result[-1]), task))
        pad = ((self.result[axis] - self.source[axis] + TAPS - 1) // 2 for axis in (1, 2))
        args = Arguments(
            *(thread_number_address(), self.tiles, *self.grid),
            *(*self.source[1:], *pad, *self.result[1:], flipped, *task, *scratch),
        )._replace(reals=activation[:4])
        zeros = np.zeros(max(self.source[-1], self.result[-1]), np.float32)
        microseconds = self.operations(task[0]) / team.VECTOR_OPS_PER_US
        memory = routine.allocate(4 * args.thread_floats * thread_count())
        routine.run(team.launch(kernel, tasks, microseconds, args, zeros=zeros), memory, *arrays)


def takes(params: ConvolutionParams, data: Shape, dtype: DType) -> bool:
    plain = params.stride == params.dilate == (1, 1) and params.num_group == 1
    whole_vectors = data[-1] % lanes() == params.num_filter % lanes() == 0
    square = params.kernel == (TAPS, TAPS) and not params.transposed
    return square and plain and whole_vectors and dtype.name == "float32"


class Winograd(Direct):
    """For a convolution that `takes` accepts. A pass that would not gain stays oneDNN's."""

    def __init__(self, params: ConvolutionParams, data: Shape, dtype: DType) -> None:
        super().__init__(params, data, dtype)
        self._to_output = TiledConvolution(data, params.output_shape(data))
        self._to_data = TiledConvolution(*reversed(self._to_output))

    def _formats(self, back: bool) -> tuple[Handle, Handle]:
        """The weights as stored and as packed. Going back, channels and filters change places."""
        order = (1, 0, 2, 3) if back else (0, 1, 2, 3)
        dims, strides = (tuple(each[axis] for axis in order) for each in self.weight_axes)
        blocked = dnnl.BLOCKED_FILTERS[block()]
        return tensor(dims, self.dtype, strides), tensor(dims, self.dtype, blocked)

    def forward(self, bias: DType | None, epilogue: EpilogueParams) -> Forward:
        tiled = self._to_output
        if not tiled.pays():
            return super().forward(bias, epilogue)

        def pack(routine: Routine, weight: Array, scales: Array, packed: Array) -> None:
            stored, blocked = self._formats(back=False)
            reorder(routine, (stored, weight), (blocked, packed), scales, tiled.result[-1:])

        def run(routine: Routine, *arrays: Array) -> None:
            tiled.convolve(routine, False, Activation.of(epilogue), *arrays)

        return Forward("Winograd", 4 * tiled.packed_floats, pack, run, keeps_nan=True)

    def data_gradient(self, routine: Routine, dy: Array, weight: Array, dx: Array) -> None:
        tiled = self._to_data
        if not tiled.pays():
            return super().data_gradient(routine, dy, weight, dx)
        stored, blocked = self._formats(back=True)
        packed = routine.allocate(4 * tiled.packed_floats)
        reorder(routine, (stored, weight), (blocked, packed))
        tiled.convolve(routine, True, Activation(), dy, packed, NOTHING, NOTHING, dx)

    def weight_gradient(self, routine: Routine, dy: Array, x: Array, d_weight: Array) -> None:
        if not self._to_output.pays():
            return super().weight_gradient(routine, dy, x, d_weight)
        stored, blocked = self._formats(back=False)
        packed = self._to_output.correlate(routine, x, dy)
        reorder(routine, (blocked, packed), (stored, d_weight))
