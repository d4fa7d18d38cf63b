"""Training a 1x1 convolution as three matrix products, which take the weights as they are stored.

    y = x @ weight.T + bias        dx = dy @ weight        d_weight = dy.T @ x

That pays where there are many weights for each position, since packing them for each pass and
unpacking their gradient then costs as much as the arithmetic does.
"""

from __future__ import annotations

import math
import operator

from mxpool.backends.onednn import library as dnnl
from mxpool.backends.onednn.primitives import Handle, Primitive, attributes, reorder, tensor
from mxpool.core.dtypes import DType
from mxpool.core.layout import Shape, strides_of
from mxpool.core.routine import NOTHING, Array, Routine

from .gemm.method import Gemm
from .params import ConvolutionParams
from .tail import Tail


def takes(params: ConvolutionParams, data: Shape, dtype: DType) -> bool:
    pointwise = max(params.kernel) == params.num_group == 1 and not any(params.pad)
    *positions, filters = params.output_shape(data)
    deep = math.prod(positions) <= 2 * max(data[-1], filters)
    # Unless the stride divides each axis, oneDNN thinks the strided view of x overlaps itself.
    even = not any(map(operator.mod, data[1:-1], params.stride))
    return pointwise and deep and even and not params.transposed and dtype.name == "float32"


class Pointwise(Gemm):
    """For a convolution that `takes` accepts."""

    def __init__(self, params: ConvolutionParams, data: Shape, dtype: DType) -> None:
        super().__init__(params, data, dtype)
        self._read = (*self.result.shape[:-1], data[-1])
        self._rows, self._channels = math.prod(self._read[:-1]), data[-1]

    def _matrix(self, rows: int, columns: int, transposed: bool = False) -> Handle:
        return tensor((rows, columns), self.dtype, (1, rows) if transposed else (columns, 1))

    def _multiply(self, routine: Routine, *terms: tuple[Handle | None, Array]) -> None:
        """The terms are left, right, bias and result."""
        layouts, arrays = zip(*terms, strict=True)
        roles = (dnnl.ARG_SRC, dnnl.ARG_WEIGHTS, dnnl.ARG_BIAS, dnnl.ARG_DST)
        primitive = Primitive("matmul", dnnl.engine(), *layouts, attributes())
        primitive.run_in(routine, dict(zip(roles, arrays, strict=True)))

    def _positions_read(self, routine: Routine, x: Array) -> tuple[Handle, Array]:
        """x as a matrix with a row per output position. With a stride, that is a copy."""
        if self._read != self.data:
            steps = zip((1, *self.params.stride, 1), strides_of(self.data), strict=True)
            sparse = tensor(self._read, self.dtype, tuple(map(math.prod, steps)))
            dense = tensor(self._read, self.dtype, strides_of(self._read))
            source, x = x, routine.allocate(self.dtype.itemsize * math.prod(self._read))
            reorder(routine, (sparse, source), (dense, x))
        return self._matrix(self._rows, self._channels), x

    def forward_once(
        self, routine: Routine, tail: Tail, x: Array, weight: Array, bias: Array
    ) -> None:
        if tail.activation.act_type or tail.residual != NOTHING:
            return super().forward_once(routine, tail, x, weight, bias)
        y, filters = tail.y.array, self.params.num_filter
        self._multiply(
            routine,
            self._positions_read(routine, x),
            (self._matrix(self._channels, filters, transposed=True), weight),
            (None if bias == NOTHING else self._matrix(1, filters), bias),
            (self._matrix(self._rows, filters), y),
        )

    def data_gradient(self, routine: Routine, dy: Array, weight: Array, dx: Array) -> None:
        if self._read != self.data:
            return super().data_gradient(routine, dy, weight, dx)
        self._multiply(
            routine,
            (self._matrix(self._rows, self.params.num_filter), dy),
            (self._matrix(self.params.num_filter, self._channels), weight),
            (None, NOTHING),
            (self._matrix(self._rows, self._channels), dx),
        )

    def weight_gradient(self, routine: Routine, dy: Array, x: Array, d_weight: Array) -> None:
        self._multiply(
            routine,
            (self._matrix(self.params.num_filter, self._rows, transposed=True), dy),
            self._positions_read(routine, x),
            (None, NOTHING),
            (self._matrix(self.params.num_filter, self._channels), d_weight),
        )
