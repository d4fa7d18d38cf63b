"""A channels-last convolution or deconvolution, and its gradients, as oneDNN primitives.

Data is never reordered. Only weights are, into the format that each
primitive asks for.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from mxpool.backends.onednn import library as dnnl
from mxpool.backends.onednn.primitives import (
    Handle,
    Primitive,
    attributes,
    new_attributes,
    reorder,
    tensor,
)
from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.layout import Shape, strides_of
from mxpool.core.routine import NOTHING, Array, Routine
from mxpool.ops.elementwise.formula import Operand
from mxpool.ops.elementwise.plans import ArrayType, FormulaPlan

from .params import ConvolutionParams
from .tail import Map, Tail

_FLOAT32 = DTYPES["float32"]


def _widened(routine: Routine, array: Array, given: ArrayType) -> Array:
    wide = given._replace(dtype=_FLOAT32)
    FormulaPlan(Operand(0), [given], wide).run(
        routine, [array, copy := routine.allocate(wide.nbytes)]
    )
    return copy


def _channels_second(items: Shape) -> Shape:
    return (items[0], items[-1], *items[1:-1])


class Forward(NamedTuple):
    """A forward pass whose weights are packed beforehand."""

    #: Routines may share the packed weights of passes that have the same format.
    format: str
    nbytes: int
    #: Adds steps: (routine, weight, a scale per filter or NOTHING, packed).
    pack: Callable[[Routine, Array, Array, Array], None]
    #: Adds steps: (routine, x, packed, bias).
    run: Callable[[Routine, Map, Array, Array], None]


class Direct:
    def __init__(self, params: ConvolutionParams, data: Shape, dtype: DType) -> None:
        self.params, self.data, self.dtype = params, data, dtype
        self.weight_dtype = DTYPES[getattr(params, "weight_dtype", None) or dtype.name]
        self.result = ArrayType(params.output_shape(data), dtype)
        dims, _ = self.weight_axes = self._weight_axes(data, params.transposed)
        self._filters = dims[: -1 - params.rank]
        # oneDNN 3.2's 1x1 kernels copy a strided input to scratch memory. With less than a vector
        # of channels, the weights' gradient on AVX2 then comes out wrong, or hangs.
        copied = params.num_filter if params.transposed else data[-1]
        self._avoids_1x1 = (
            max(params.stride, default=1) > 1 and copied // params.num_group % 16 != 0
        )
        self.padding = pad = tuple(params.padding(*each) for each in enumerate(data[1:-1]))
        self._window = (params.stride, tuple(step - 1 for step in params.dilate), pad, pad)

    @property
    def reads_slices(self) -> bool:
        """Whether the x of a forward pass may have a pitch."""
        return False

    def _feature_map(self, shape: Shape) -> Handle:
        return tensor(_channels_second(shape), self.dtype, _channels_second(strides_of(shape)))

    @property
    def _x(self) -> Handle:
        return self._feature_map(self.data)

    @property
    def _y(self) -> Handle:
        return self._feature_map(self.result.shape)

    def _weight_axes(self, data: Shape, transposed: bool) -> tuple[Shape, Shape]:
        """Lengths and strides in oneDNN's order: groups if any, filters, channels, taps."""
        shape, groups = self.params.weight_shape(data), self.params.num_group
        axes = [shape, strides_of(shape)]
        if self.params.weight_order.channels_last:
            axes = list(map(_channels_second, axes))
        (outer, inner, *taps), (outer_step, inner_step, *tap_steps) = axes
        pairs = [(outer // groups, outer_step), (inner, inner_step)]
        if transposed:
            pairs.reverse()
        if groups > 1:
            pairs.insert(0, (groups, outer_step * (outer // groups)))
        dims, strides = zip(*pairs, *zip(taps, tap_steps, strict=True), strict=True)
        return dims, strides

    def _bias(self, dtype: DType | None) -> Handle | None:
        return tensor((self.params.num_filter,), dtype, (1,)) if dtype else None

    def _primitive(self, pass_: str, transposed: bool, *arguments: Any, mode: int = 0) -> Primitive:
        """`mode` is oneDNN's kind of propagation, which only the pass "forward" takes."""
        name, algorithm = "convolution", dnnl.CONVOLUTION_DIRECT
        if transposed:
            name, algorithm = "deconvolution", dnnl.DECONVOLUTION_DIRECT
        kind = (mode, algorithm) if mode else (algorithm,)
        primitive = Primitive(f"{name}_{pass_}", dnnl.engine(), *kind, *arguments)
        if self._avoids_1x1 and not transposed:
            primitive.avoid("jit_1x1")
        return primitive

    def _followed_by(self, tail: Tail) -> Handle:
        settings, post_ops = new_attributes(), Handle("post_ops", "post_ops_create")
        if tail.residual != NOTHING:
            post_ops.set("post_ops_append_binary", dnnl.BINARY_ADD, self._y)
        if (activation := tail.activation).act_type and not activation.keeps_nan:
            slope = activation.slope if activation.act_type == "leaky" else 0.0
            post_ops.set("post_ops_append_eltwise", dnnl.ELTWISE_RELU, slope, 0.0)
        settings.set("primitive_attr_set_post_ops", post_ops)
        return settings

    def forward(self, bias: DType | None, tail: Tail) -> Forward:
        """With a bias of this dtype."""
        dims, strides = self.weight_axes
        tensors = (self._x, tensor(dims, self.dtype), self._bias(bias), self._y)
        arguments = (*tensors, *self._window, self._followed_by(tail))
        mode = dnnl.FORWARD_INFERENCE
        primitive = self._primitive("forward", self.params.transposed, *arguments, mode=mode)

        def pack(routine: Routine, weight: Array, scales: Array, packed: Array) -> None:
            source = (tensor(dims, self.weight_dtype, strides), weight)
            result = (primitive.format(dnnl.ARG_WEIGHTS), packed)
            reorder(routine, source, result, scales, self._filters)

        def run(routine: Routine, x: Map, packed: Array, bias: Array) -> None:
            inputs = (dnnl.ARG_SRC, dnnl.ARG_WEIGHTS, dnnl.ARG_BIAS, dnnl.ARG_FIRST_POST_OP_SOURCE)
            activates = not tail.activation.keeps_nan
            with tail.finished_apart(routine, self.result, activates, slices=False) as y:
                arrays = (x.array, packed, bias, tail.residual, y.array)
                primitive.run_in(routine, dict(zip((*inputs, dnnl.ARG_DST), arrays, strict=True)))

        role = dnnl.ARG_WEIGHTS
        return Forward(primitive.format(role).name, primitive.nbytes(role), pack, run)

    def forward_once(
        self, routine: Routine, tail: Tail, x: Array, weight: Array, bias: Array
    ) -> None:
        """For training, which packs the weights every time."""
        forward = self.forward(None if self.params.no_bias else self.weight_dtype, tail)
        packed = routine.allocate(forward.nbytes)
        forward.pack(routine, weight, NOTHING, packed)
        forward.run(routine, Map(x, self.dtype), packed, bias)

    def _backward(self, name: str) -> tuple[Primitive, Handle]:
        """A primitive for a gradient, and the format of the weights as they are stored.

        A deconvolution uses the convolution that it transposes, with x and y swapped, because
        oneDNN's deconvolution gradients hide which kernel they run.
        """
        source, result = (self._y, self._x) if self.params.transposed else (self._x, self._y)
        dims, strides = self._weight_axes(self.data, transposed=False)
        weights = tensor(dims, self.dtype)
        forward, mode = (source, weights, None, result, *self._window), dnnl.FORWARD_TRAINING
        primitive = self._primitive("forward", False, *forward, attributes(), mode=mode)
        if name != "forward":
            summed = max(self.dtype, self.weight_dtype, key=lambda dtype: dtype.itemsize)
            # The data's gradient takes no bias.
            terms = {"backward_data": [weights]}.get(name, [tensor(dims, summed), None])
            arguments = (source, *terms, result, *self._window)
            primitive = self._primitive(name, False, *arguments, primitive, attributes())
        return primitive, tensor(dims, self.weight_dtype, strides)

    def data_gradient(self, routine: Routine, dy: Array, weight: Array, dx: Array) -> None:
        name, roles = "backward_data", (dnnl.ARG_DIFF_DST, dnnl.ARG_DIFF_SRC)
        if self.params.transposed:
            name, roles = "forward", (dnnl.ARG_SRC, dnnl.ARG_DST)
        primitive, stored = self._backward(name)
        packed = routine.allocate(primitive.nbytes(dnnl.ARG_WEIGHTS))
        reorder(routine, (stored, weight), (primitive.format(dnnl.ARG_WEIGHTS), packed))
        primitive.run_in(routine, {roles[0]: dy, dnnl.ARG_WEIGHTS: packed, roles[1]: dx})

    def weight_gradient(self, routine: Routine, dy: Array, x: Array, d_weight: Array) -> None:
        lengths = map(min, self.data[1:-1], self.result.shape[1:-1])
        is_short = any(map(operator.lt, lengths, self.params.spans))
        if self.dtype != _FLOAT32 and (is_short or self.params.rank == 3):
            # There oneDNN 3.2's bfloat16 kernels read scratch memory that they have not written.
            wide = Direct(self.params, self.data, _FLOAT32)
            wide.weight_dtype = self.weight_dtype
            dy, x = (
                _widened(routine, *each)
                for each in ((dy, self.result), (x, ArrayType(self.data, self.dtype)))
            )
            return wide.weight_gradient(routine, dy, x, d_weight)
        (primitive, stored), role = self._backward("backward_weights"), dnnl.ARG_DIFF_WEIGHTS
        source, result = (dy, x) if self.params.transposed else (x, dy)
        packed = routine.allocate(primitive.nbytes(role))
        primitive.run_in(routine, {dnnl.ARG_SRC: source, dnnl.ARG_DIFF_DST: result, role: packed})
        reorder(routine, (primitive.format(role), packed), (stored, d_weight))
