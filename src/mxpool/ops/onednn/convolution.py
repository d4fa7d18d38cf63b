"""A channels-last convolution or deconvolution, and its gradients, as oneDNN primitives.

Data is read and written where it lies. Only weights are reordered, into the format that each
primitive asks for.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from ..dtypes import DType
from ..layers.params import Convolution, Epilogue
from ..layout import Shape
from ..routine import NOTHING, Array, Routine
from . import library as dnnl
from .primitives import Handle, Primitive, attributes, reorder, tensor


def strides_of(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _channels_second(items: Shape) -> Shape:
    return (items[0], items[-1], *items[1:-1])


class Forward(NamedTuple):
    """A forward pass whose weights are packed beforehand."""

    #: Routines may share the packed weights of passes that have the same format.
    format: str
    nbytes: int
    #: Adds steps: (routine, weight, a scale per filter or NOTHING, packed).
    pack: Callable[[Routine, Array, Array, Array], None]
    #: Adds steps: (routine, x, packed, bias, residual, y).
    run: Callable[[Routine, Array, Array, Array, Array, Array], None]


class Direct:
    def __init__(self, params: Convolution, data: Shape, dtype: DType) -> None:
        self.params, self.dtype = params, dtype
        self._x, self._y = (
            tensor(_channels_second(shape), dtype, _channels_second(strides_of(shape)))
            for shape in (data, params.output_shape(data))
        )
        dims, strides = self.weight_axes = self._weight_axes(data)
        self._weight, self._any_weight = tensor(dims, dtype, strides), tensor(dims, dtype)
        self._filters = dims[: -1 - params.rank]
        padding = tuple(params.padding(axis, length) for axis, length in enumerate(data[1:-1]))
        self._window = (params.stride, tuple(step - 1 for step in params.dilate), padding, padding)

    def _weight_axes(self, data: Shape) -> tuple[Shape, Shape]:
        """Lengths and strides in oneDNN's order: groups if any, filters, channels, taps."""
        shape, groups = self.params.weight_shape(data), self.params.num_group
        axes = [shape, strides_of(shape)]
        if self.params.weight_order.channels_last:
            axes = list(map(_channels_second, axes))
        (outer, inner, *taps), (outer_step, inner_step, *tap_steps) = axes
        pairs = [(outer // groups, outer_step), (inner, inner_step)]
        if self.params.transposed:
            pairs.reverse()
        if groups > 1:
            pairs.insert(0, (groups, outer_step * (outer // groups)))
        dims, strides = zip(*pairs, *zip(taps, tap_steps, strict=True), strict=True)
        return dims, strides

    def _bias(self, dtype: DType | None) -> Handle | None:
        return tensor((self.params.num_filter,), dtype, (1,)) if dtype else None

    def _primitive(self, pass_: str, *arguments: Any, mode: tuple[int, ...] = ()) -> Primitive:
        name, algorithm = "convolution", dnnl.CONVOLUTION_DIRECT
        if self.params.transposed:
            name, algorithm = "deconvolution", dnnl.DECONVOLUTION_DIRECT
        return Primitive(f"{name}_{pass_}", dnnl.engine(), *mode, algorithm, *arguments)

    def _forward(self, mode: int, bias: DType | None, settings: Handle) -> Primitive:
        tensors = (self._x, self._any_weight, self._bias(bias), self._y)
        return self._primitive("forward", *tensors, *self._window, settings, mode=(mode,))

    def _followed_by(self, epilogue: Epilogue) -> Handle:
        settings, stages = attributes(), Handle("post_ops", "post_ops_create")
        if epilogue.add_residual:
            stages.set("post_ops_append_binary", dnnl.BINARY_ADD, self._y)
        if epilogue.act_type == "clip":
            stages.set("post_ops_append_eltwise", dnnl.ELTWISE_CLIP, epilogue.a_min, epilogue.a_max)
        elif epilogue.act_type:
            slope = epilogue.slope if epilogue.act_type == "leaky" else 0.0
            stages.set("post_ops_append_eltwise", dnnl.ELTWISE_RELU, slope, 0.0)
        settings.set("primitive_attr_set_post_ops", stages)
        return settings

    def forward(self, bias: DType | None, epilogue: Epilogue) -> Forward:
        """With a bias of this dtype, and then the epilogue's residual and activation."""
        primitive = self._forward(dnnl.FORWARD_INFERENCE, bias, self._followed_by(epilogue))

        def pack(routine: Routine, weight: Array, scales: Array, packed: Array) -> None:
            result = (primitive.tensor(dnnl.ARG_WEIGHTS), packed)
            reorder(routine, (self._weight, weight), result, scales, self._filters)

        def run(routine: Routine, *arrays: Array) -> None:
            inputs = (dnnl.ARG_SRC, dnnl.ARG_WEIGHTS, dnnl.ARG_BIAS, dnnl.ARG_FIRST_POST_OP_SOURCE)
            primitive.run_in(routine, dict(zip((*inputs, dnnl.ARG_DST), arrays, strict=True)))

        role = dnnl.ARG_WEIGHTS
        return Forward(primitive.format(role), primitive.nbytes(role), pack, run)

    def forward_once(self, routine: Routine, epilogue: Epilogue, *arrays: Array) -> None:
        """With weights that will have changed by the next pass: (x, weight, bias, residual, y)."""
        x, weight, *rest = arrays
        forward = self.forward(None if self.params.no_bias else self.dtype, epilogue)
        packed = routine.allocate(forward.nbytes)
        forward.pack(routine, weight, NOTHING, packed)
        forward.run(routine, x, packed, *rest)

    @cached_property
    def _hint(self) -> Primitive:
        return self._forward(dnnl.FORWARD_TRAINING, None, attributes())

    def _backward(self, name: str, *tensors: Handle | None) -> Primitive:
        return self._primitive(
            f"backward_{name}", *tensors, *self._window, self._hint, attributes()
        )

    def data_gradient(self, routine: Routine, dy: Array, weight: Array, dx: Array) -> None:
        primitive = self._backward("data", self._x, self._any_weight, self._y)
        packed = routine.allocate(primitive.nbytes(dnnl.ARG_WEIGHTS))
        reorder(routine, (self._weight, weight), (primitive.tensor(dnnl.ARG_WEIGHTS), packed))
        arrays = {dnnl.ARG_DIFF_DST: dy, dnnl.ARG_WEIGHTS: packed, dnnl.ARG_DIFF_SRC: dx}
        primitive.run_in(routine, arrays)

    def weight_gradient(self, routine: Routine, dy: Array, x: Array, d_weight: Array) -> None:
        primitive = self._backward("weights", self._x, self._any_weight, None, self._y)
        role = dnnl.ARG_DIFF_WEIGHTS
        packed = routine.allocate(primitive.nbytes(role))
        primitive.run_in(routine, {dnnl.ARG_SRC: x, dnnl.ARG_DIFF_DST: dy, role: packed})
        reorder(routine, (primitive.tensor(role), packed), (self._weight, d_weight))
