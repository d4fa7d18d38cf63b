"""Which layers Winograd's method takes, and how their work is cut up."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from mxpool.backends.onednn import library as dnnl
from mxpool.backends.onednn.primitives import Handle, reorder, tensor
from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.layout import Shape, ceil_div
from mxpool.core.routine import NOTHING, Array, Routine
from mxpool.jit import team
from mxpool.jit.sweep import Matrix
from mxpool.jit.threads import thread_count, thread_number_address
from mxpool.ops.elementwise.activation import Activation
from mxpool.ops.elementwise.sums import sum_rows
from mxpool.ops.norm.params import EpilogueParams

from ..direct import Direct, Forward
from ..params import ConvolutionParams
from . import forward, taps, weight_gradient, windows
from .algebra import MATRICES, OUTPUTS, SIDE, TAPS, block, heights, lanes
from .tiles import CHUNK, SPACING, Job

#: The vector operations that transform one vector of weights, and one of a tile's data.
_WEIGHT_COST, _DATA_COST = 400, 400
#: The most tiles in a forward box, and the most channels or filters in a box of weights.
_BOX_TILES, _BOX_SIDE = 96, 128
#: These kernels are further from the peak than oneDNN's, so they must save this much to be chosen.
_MARGIN = 0.8


def _rounded(size: int, step: int) -> int:
    return ceil_div(size, step) * step


class _Scratch(NamedTuple):
    """A thread's memory, in floats, as the last fields of a Job have it."""

    input_plane: int
    product_plane: int
    products: int
    weights: int
    notes: int
    floats: int

    @classmethod
    def of(
        cls, tiles: int, channels: int, filters: int, weight_floats: int, words: int
    ) -> _Scratch:
        input_plane, product_plane = (tiles * width + SPACING for width in (CHUNK, block()))
        products = ceil_div(channels, CHUNK) * MATRICES * input_plane
        weights = products + filters // block() * MATRICES * product_plane
        notes = weights + weight_floats
        floats = notes + _rounded(2 * words, SPACING)
        return cls(input_plane, product_plane, products, weights, notes, floats)


class Tiling(NamedTuple):
    """A stride-1 3x3 convolution from data of one shape to that of another."""

    source: Shape
    result: Shape

    @property
    def grid(self) -> Shape:
        return tuple(ceil_div(length, OUTPUTS) for length in self.result[1:3])

    @property
    def tiles(self) -> int:
        return self.result[0] * math.prod(self.grid)

    def operations(self, box_tiles: int) -> float:
        """Roughly, in vector operations."""
        channels, filters = self.source[-1], _rounded(self.result[-1], block())
        products = MATRICES * _rounded(self.tiles, heights()[1])
        weights = _WEIGHT_COST * ceil_div(self.tiles, box_tiles)
        data = _DATA_COST * self.tiles * (channels + filters)
        return ((products + weights) * channels * filters + data) / lanes()

    def pays(self) -> bool:
        direct = math.prod(self.result) * self.source[-1] * TAPS**2 / lanes()
        return self.operations(_BOX_TILES) < _MARGIN * direct

    def _cut(self, threads: int) -> tuple[int, int]:
        """The tiles and the filters of a box, for which a team is done soonest."""
        blocks, fewest = ceil_div(self.result[-1], block()), ceil_div(self.tiles, _BOX_TILES)
        choices = []
        for parts in range(fewest, fewest + threads):
            box_tiles = _rounded(ceil_div(self.tiles, parts), heights()[1])
            for shares in range(1, min(blocks, threads) + 1):
                rounds = ceil_div(ceil_div(self.tiles, box_tiles) * shares, threads)
                filters = ceil_div(blocks, shares) * block()
                box = Tiling(self.source, (box_tiles, OUTPUTS, OUTPUTS, filters))
                choices.append((rounds * box.operations(box_tiles), box_tiles, filters))
        return min(choices)[1:]

    def convolve(
        self, routine: Routine, flipped: bool, activation: Activation, *arrays: Array
    ) -> None:
        """`arrays` are x, the packed weights, the bias, the residual and y."""
        tiles, filters = self._cut(thread_count())
        box, weights = (tiles, self.source[-1], filters), SIDE * CHUNK * block()
        scratch = _Scratch.of(tiles, self.source[-1], block(), weights, windows.note_words(tiles))
        self._run(routine, forward.compiled(), box, scratch, arrays, flipped, activation)

    def correlate(self, routine: Routine, x: Array, dy: Array) -> Array:
        """Gives the weights' gradient, packed."""
        channels, filters = (
            _rounded(ceil_div(size, ceil_div(size, _BOX_SIDE)), block())
            for size in (self.source[-1], self.result[-1])
        )
        pairs = ceil_div(self.source[-1], channels) * ceil_div(self.result[-1], filters)
        wanted = thread_count() // math.gcd(pairs, thread_count())
        parts = min(wanted, ceil_div(self.tiles, weight_gradient.BATCH))
        tiles = ceil_div(self.tiles, parts)
        sums = ceil_div(channels, CHUNK) * filters // block() * MATRICES
        scratch = _Scratch.of(
            *(min(tiles, weight_gradient.BATCH), channels, filters),
            *(sums * taps.sum_plane(), taps.note_words(channels)),
        )
        copies = Matrix(ceil_div(self.tiles, tiles), self.packed_floats, DTYPES["float32"])
        packed, box = routine.allocate(copies.nbytes), (tiles, channels, filters)
        self._run(routine, weight_gradient.compiled(), box, scratch, (x, dy, packed))
        if copies.rows > 1:
            sum_rows(routine, copies, packed, packed)
        return packed

    @property
    def packed_floats(self) -> int:
        return TAPS**2 * self.source[-1] * _rounded(self.result[-1], block())

    def _run(
        self,
        routine: Routine,
        kernel: int,
        box: Shape,
        scratch: _Scratch,
        arrays: tuple[Array, ...],
        flipped: bool = False,
        activation: Activation = Activation(),  # noqa: B008
    ) -> None:
        """`box` is its tiles, channels and filters."""
        boxes = math.prod(map(ceil_div, (self.tiles, self.source[-1], self.result[-1]), box))
        pad = ((self.result[axis] - self.source[axis] + TAPS - 1) // 2 for axis in (1, 2))
        job = Job(
            *(kernel, boxes, thread_number_address(), self.tiles, *self.grid),
            *(*self.source[1:], *pad, *self.result[1:], flipped, *box, *scratch),
        )
        zeros = bytes(4 * max(self.source[-1], self.result[-1]))
        words = struct.pack(f"{len(job)}q4d", *job, *activation[:4]) + zeros
        microseconds = self.operations(box[0]) / team.VECTOR_OPS_PER_US
        memory = routine.allocate(4 * scratch.floats * thread_count())
        routine.run(team.launch(words, boxes, microseconds), memory, *arrays)


def takes(params: ConvolutionParams, data: Shape, dtype: DType) -> bool:
    plain = params.stride == params.dilate == (1, 1) and params.num_group == 1
    whole_vectors = data[-1] % lanes() == params.num_filter % lanes() == 0
    square = params.kernel == (TAPS, TAPS) and not params.transposed
    return square and plain and whole_vectors and dtype.name == "float32"


class Winograd(Direct):
    """For a layer that `takes` accepts. A pass that would not gain stays oneDNN's."""

    def __init__(self, params: ConvolutionParams, data: Shape, dtype: DType) -> None:
        super().__init__(params, data, dtype)
        self._forward_tiling = Tiling(data, params.output_shape(data))
        self._backward_tiling = Tiling(*reversed(self._forward_tiling))

    def _formats(self, back: bool) -> tuple[Handle, Handle]:
        """The weights as stored and as packed. Going back, channels and filters change places."""
        order = (1, 0, 2, 3) if back else (0, 1, 2, 3)
        dims, strides = (tuple(each[axis] for axis in order) for each in self.weight_axes)
        blocked = dnnl.BLOCKED_FILTERS[block()]
        return tensor(dims, self.dtype, strides), tensor(dims, self.dtype, blocked)

    def forward(self, bias: DType | None, epilogue: EpilogueParams) -> Forward:
        tiling = self._forward_tiling
        if not tiling.pays():
            return super().forward(bias, epilogue)

        def pack(routine: Routine, weight: Array, scales: Array, packed: Array) -> None:
            stored, blocked = self._formats(back=False)
            reorder(routine, (stored, weight), (blocked, packed), scales, tiling.result[-1:])

        def run(routine: Routine, *arrays: Array) -> None:
            tiling.convolve(routine, False, Activation.of(epilogue), *arrays)

        return Forward("Winograd", 4 * tiling.packed_floats, pack, run, keeps_nan=True)

    def data_gradient(self, routine: Routine, dy: Array, weight: Array, dx: Array) -> None:
        tiling = self._backward_tiling
        if not tiling.pays():
            return super().data_gradient(routine, dy, weight, dx)
        stored, blocked = self._formats(back=True)
        packed = routine.allocate(4 * tiling.packed_floats)
        reorder(routine, (stored, weight), (blocked, packed))
        tiling.convolve(routine, True, Activation(), dy, packed, NOTHING, NOTHING, dx)

    def weight_gradient(self, routine: Routine, dy: Array, x: Array, d_weight: Array) -> None:
        if not self._forward_tiling.pays():
            return super().weight_gradient(routine, dy, x, d_weight)
        stored, blocked = self._formats(back=False)
        packed = self._forward_tiling.correlate(routine, x, dy)
        reorder(routine, (blocked, packed), (stored, d_weight))
