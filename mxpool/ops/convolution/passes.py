"""Gives each pass of a 1-D or 2-D convolution to the first method that takes it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TypeVar

from mxpool.core.dtypes import DType
from mxpool.core.layout import Shape
from mxpool.core.routine import NOTHING, Array, Routine

from .depthwise.method import Depthwise
from .direct import Direct, Forward
from .gemm.method import Gemm
from .layer import Layer, Method, Window
from .packing import Weights
from .params import ConvolutionParams
from .tail import Map, Tail
from .winograd.method import Winograd

_METHODS = (Winograd, Depthwise, Gemm)
Item = TypeVar("Item")


def _convolver(layer: Layer) -> Method | None:
    return next((method for kind in _METHODS if (method := kind(layer)).convolves()), None)


def _planar(items: Sequence[Item], filler: Item) -> tuple[Item, ...]:
    """Given one for each spatial axis."""
    return (*[filler] * (2 - len(items)), *items)


class Passes(Direct):
    def __init__(self, params: ConvolutionParams, data: Shape, dtype: DType) -> None:
        super().__init__(params, data, dtype)
        source, result = ((x[0], *_planar(x[1:-1], 1), x[-1]) for x in (data, self.result.shape))
        axes = map(Window, params.kernel, params.stride, params.dilate, self.padding)
        windows = _planar(list(axes), Window())
        weights = Weights.of(self.weight_dtype, *self.weight_axes, params.rank)
        self._layer = Layer(source, result, windows, params.transposed, dtype, weights)

    @cached_property
    def _method(self) -> Method | None:
        return _convolver(self._layer)

    @property
    def reads_slices(self) -> bool:
        return self._method is not None

    def forward(self, bias: DType | None, tail: Tail) -> Forward:
        if not (method := self._method):
            return super().forward(bias, tail)
        packing = method.packing
        run = partial(method.convolve, bias=bias, tail=tail)
        return Forward(packing.format, packing.nbytes, packing.pack, run)

    def data_gradient(self, routine: Routine, dy: Array, weight: Array, dx: Array) -> None:
        if not (method := _convolver(self._layer.reversed)):
            return super().data_gradient(routine, dy, weight, dx)
        packed = routine.allocate(method.packing.nbytes)
        method.packing.pack(routine, weight, NOTHING, packed)
        tail = Tail(Map(dx, self.dtype))
        method.convolve(routine, Map(dy, self.dtype), packed, NOTHING, bias=None, tail=tail)

    def weight_gradient(self, routine: Routine, dy: Array, x: Array, d_weight: Array) -> None:
        """A deconvolution's is that of the convolution from its dy to its x."""
        layer = self._layer.reversed if self.params.transposed else self._layer
        maps = (dy, x) if self.params.transposed else (x, dy)
        for kind in _METHODS:
            if (method := kind(layer)).correlates():
                return method.correlate(routine, *maps, d_weight)
        super().weight_gradient(routine, dy, x, d_weight)
