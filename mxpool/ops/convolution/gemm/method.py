"""Which convolutions run as an implicit matrix product, and the kernel's arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from mxpool.backends.onednn import library as dnnl
from mxpool.backends.onednn.primitives import reorder, tensor
from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.layout import Shape, ceil_div, strides_of
from mxpool.core.routine import Array, Routine
from mxpool.jit import team
from mxpool.jit.compiler import native
from mxpool.jit.isa import lanes, target
from mxpool.ops.elementwise import formula as f
from mxpool.ops.elementwise.kernels import without_numbers

from .. import depthwise
from ..direct import Direct, Forward
from ..params import ConvolutionParams
from ..tail import Map, Tail
from . import kernel, tasks, zones
from .arguments import WIDTH, Arguments, FilterBlock, KernelKey, Zone

_FLOAT32 = DTYPES["float32"]
#: A wide window has many small zones, which would leave most of each register block empty.
_MOST_ZONES = 100


@lru_cache(maxsize=1024)
def _blocks(groups: int, filters: int, source_step: int, panel: int, by_lane: bool) -> np.ndarray:
    """Each group's filters, in blocks that are as wide and as even as they can be."""
    vectors, found = ceil_div(filters, lanes()), []
    count = ceil_div(vectors, WIDTH)
    for group, number in itertools.product(range(groups), range(count)):
        first, end = (each * vectors // count for each in (number, number + 1))
        low, high = first * lanes(), min(end * lanes(), filters)
        source = (low if by_lane else group) * source_step
        found.append(
            FilterBlock(
                group * filters + low, high - low, source, (group * vectors + first) * panel
            )
        )
    return np.array(found, np.int64)


@dataclass(frozen=True)
class Product:
    """A convolution, or with `transposed` a deconvolution, between two 4-D shapes."""

    source: Shape
    result: Shape
    #: For each spatial axis: its taps, stride, dilation and pad.
    windows: tuple[Shape, ...]
    transposed: bool
    groups: int
    dtype: DType

    @cached_property
    def axes(self) -> list[zones.AxisZones]:
        triples = zip(self.source[1:-1], self.result[1:-1], self.windows, strict=True)
        return [zones.axis(m, n, *window, self.transposed) for m, n, window in triples]

    @cached_property
    def lane_group(self) -> int:
        """The channels of a group if several fill a vector, and otherwise 0."""
        size = self.source[-1] // self.groups
        fills = self.source[-1] == self.result[-1] and size < lanes() and lanes() % size == 0
        return size * (self.groups > 1 and fills and (size == 1 or not self.transposed))

    @property
    def has_pairs(self) -> bool:
        return self.dtype.name == "bfloat16" and not self.lane_group

    def is_possible(self) -> bool:
        even = self.source[-1] // self.groups % 2 == 0
        few = math.prod(len(axis.stretches) for axis in self.axes) <= _MOST_ZONES
        return few and (not self.has_pairs or (even and target().has_bfloat16))

    @cached_property
    def terms(self) -> int:
        """Of one tap."""
        return self.source[-1] // self.groups // (1 + self.has_pairs)

    @cached_property
    def tap_bytes(self) -> int:
        """Of a panel."""
        return self.terms * target().vector_bytes

    @cached_property
    def panel(self) -> int:
        """In bytes."""
        return self.windows[0][0] * self.windows[1][0] * self.tap_bytes

    @cached_property
    def blocks(self) -> np.ndarray:
        groups, itemsize = 1 if self.lane_group else self.groups, self.dtype.itemsize
        step = itemsize if self.lane_group else itemsize * self.source[-1] // groups
        return _blocks(groups, self.result[-1] // groups, step, self.panel, bool(self.lane_group))

    @property
    def packed_bytes(self) -> int:
        last = FilterBlock(*self.blocks[-1].tolist())
        return int(last.weights + ceil_div(last.filters, lanes()) * self.panel)

    def pack(
        self, routine: Routine, axes: tuple[Shape, Shape], dtype: DType, *arrays: Array
    ) -> None:
        """`axes` are the lengths and strides of the weight's groups, filters, channels and taps.

        `arrays` are the weight, a scale for each filter or NOTHING, and the result.
        """
        (dims, strides), (weight, scales, packed) = axes, arrays
        if self.lane_group:  # as one group, whose filters each have the channels of their own
            filter_step = strides[1] if dims[1] > 1 else strides[0]
            dims = (1, dims[0] * dims[1], *dims[2:])
            strides = (math.prod(dims), filter_step, *strides[2:])
        blocked = tensor(dims, _FLOAT32, dnnl.GROUPED_PANELS[lanes()])
        if self.has_pairs:
            blocked = tensor(dims, self.dtype, dnnl.GROUPED_PANELS_OF_PAIRS)
        reorder(
            routine, (tensor(dims, dtype, strides), weight), (blocked, packed), scales, dims[:2]
        )

    def _zones(self, pitch: int) -> list[Zone]:
        """`pitch` is the source's, in bytes."""
        (rows, columns), found = self.axes, []
        adjacent = not self.lane_group and columns.tap_step == 1
        adjacent &= columns.dilation * pitch == 4 * self.terms
        for down, across in itertools.product(rows.stretches, columns.stretches):
            zone = Zone(
                *(down.outputs, across.outputs),
                (down.source * self.source[2] + across.source) * pitch,
                down.output * self.result[2] + across.output,
                (down.tap * self.windows[1][0] + across.tap) * self.tap_bytes,
                down.taps,
                *((1, across.taps * self.terms) if adjacent else (across.taps, self.terms)),
            )
            found.append(zone)
        return found

    def _steps(self, pitch: int) -> list[int]:
        """The `Arguments` from `source_image` to `panel`."""
        (rows, columns), line = self.axes, self.source[2] * pitch
        return [
            *(self.source[1] * line, rows.source_step * line, columns.source_step * pitch),
            *(math.prod(self.result[1:3]), rows.output_step * self.result[2], columns.output_step),
            *(rows.dilation * line, columns.dilation * pitch),
            rows.tap_step * self.windows[1][0] * self.tap_bytes,
            columns.tap_step * self.tap_bytes,
            self.panel,
        ]

    def run(self, routine: Routine, bias: DType | None, tail: Tail, x: Map, *arrays: Array) -> None:
        """`arrays` are the packed weights and the bias."""
        tail = tail.as_formula(self.dtype)
        maps, pitch = (tail.y, *tail.operands), (x.pitch or self.source[-1]) * self.dtype.itemsize
        traffic = (math.prod(self.source) + math.prod(self.result)) * self.dtype.itemsize
        cut = tasks.cut(self.axes, self.result, len(self.blocks), self.packed_bytes, traffic)
        args = Arguments(
            *((1, len(cut.runs)) if cut.by_filter else (cut.shares, 1)),
            *(len(cut.runs), cut.shares, len(self.blocks), *self._steps(pitch)),
            *[*(each.pitch or self.result[-1] for each in maps), 0, 0, 0][:4],
        )._replace(reals=f.numbers(tail.formula))
        tables = {
            "runs": cut.runs,
            "zones": np.array(self._zones(pitch)),
            "blocks": self.blocks,
        }
        count = len(cut.runs) * cut.shares
        launch = team.launch(self._kernel(bias, tail), count, cut.microseconds, args, **tables)
        routine.run(launch, x.array, *arrays, *(each.array for each in maps))

    def _kernel(self, bias: DType | None, tail: Tail) -> int:
        filters = self.result[-1] // (1 if self.lane_group else self.groups)
        key = KernelKey(
            *(self.dtype, bias or _FLOAT32, self.lane_group, filters <= lanes()),
            target().has_free_masks or filters % lanes() > 0,
            without_numbers(tail.formula),
            tuple(each.dtype for each in (tail.y, *tail.operands)),
            tuple(each.per_filter for each in tail.operands),
        )
        return native(kernel.multiplier, key)


def _planar(items: Sequence[int], filler: int, at: int) -> Shape:
    """Those of a 1-D convolution, with an axis of height added."""
    return (*items[:at], filler, *items[at:])


class Gemm(Direct):
    """For inference, and a depthwise layer's weight gradient. In the rest oneDNN is as quick."""

    def __init__(self, params: ConvolutionParams, data: Shape, dtype: DType) -> None:
        super().__init__(params, data, dtype)
        result, (dims, strides) = self.result.shape, self.weight_axes
        windows = tuple(zip(params.kernel, params.stride, params.dilate, self.padding, strict=True))
        if params.num_group == 1:
            dims, strides = (1, *dims), (math.prod(dims), *strides)
        if params.rank == 1:
            data, result = _planar(data, 1, 1), _planar(result, 1, 1)
            windows = ((1, 1, 1, 0), *windows)
            dims, strides = _planar(dims, 1, 3), _planar(strides, math.prod(dims), 3)
        self.grouped_axes = dims, strides
        self._product = Product(data, result, windows, params.transposed, params.num_group, dtype)
        self.reads_slices = self._product.is_possible()

    def inference(self, bias: DType | None, tail: Tail) -> Forward:
        product = self._product
        if not product.is_possible():
            return super().inference(bias, tail)

        def pack(routine: Routine, *arrays: Array) -> None:
            product.pack(routine, self.grouped_axes, self.weight_dtype, *arrays)

        def run(routine: Routine, x: Map, *arrays: Array) -> None:
            product.run(routine, bias, tail, x, *arrays)

        name = f"panels {product.lane_group} {product.has_pairs}"
        return Forward(name, product.packed_bytes, pack, run)

    def weight_gradient(self, routine: Routine, dy: Array, x: Array, d_weight: Array) -> None:
        product = self._product
        if product.lane_group != 1:
            return super().weight_gradient(routine, dy, x, d_weight)
        step = -1 if product.transposed else 1  # a deconvolution reads dy as a convolution reads x
        shapes = (product.source, product.result)[::step]
        sums = depthwise.weight_gradient(
            routine, shapes, product.windows, self.dtype, *(x, dy)[::step]
        )
        (channels, _, _, *taps), (channel_step, _, _, *tap_steps) = self.grouped_axes
        dims = (*taps, channels)
        stored = tensor(dims, self.weight_dtype, (*tap_steps, channel_step))
        reorder(routine, (tensor(dims, _FLOAT32, strides_of(dims)), sums), (stored, d_weight))
