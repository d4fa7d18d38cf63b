"""The operators on NumPy arrays, and pooling on CuPy's too, with the parameters of MXNet's."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import zip_longest
from typing import Any

from mxpool.core.dtypes import dtype_name
from mxpool.core.errors import OperatorError
from mxpool.core.layout import Shape
from mxpool.core.operator import Operator
from mxpool.core.parsing import memoized
from mxpool.core.routine import Pass
from mxpool.jit import threads

from .devices import device_of
from .pooling.operators import MaxUnpool, Pooling
from .regions.operators import PSROIPooling, ROIAlign, ROIPooling
from .resize.operators import BilinearResize2D, UpSampling
from .use import Use

#: A NumPy array or whatever converts to one, or a CuPy array. Results are of the same kind.
Array = Any
#: An output, and the function from its gradient to that of the input.
Vjp = tuple[Any, Callable[[Array], Any]]

_POOLING, _UNPOOLING, _RESIZE, _UPSAMPLING = (
    Pooling(),
    MaxUnpool(),
    BilinearResize2D(),
    UpSampling(),
)
_ROI_POOLING, _ROI_ALIGN, _PS_ROI_POOLING = ROIPooling(), ROIAlign(), PSROIPooling()


def pool(x: Array, **params: Any) -> Any:
    """Pool `x`. Returns the output, or ``(output, indices)`` with ``return_indices=True``."""
    return _Tape(_POOLING, params, x).forward(Pass.INFER)


def pool_vjp(x: Array, **params: Any) -> Vjp:
    """What `pool` returns, and the function from the output's gradient to the gradient of `x`."""
    return _Tape(_POOLING, params, x).vjp()


def pool_grad(x: Array, dy: Array, **params: Any) -> Array:
    """The gradient of `x`, given the gradient `dy` of ``pool(x, **params)``."""
    tape = _Tape(_POOLING, params, x)
    if tape.use.signature.saved:
        tape.forward(Pass.RECORD)
    return tape.backward(dy)


def max_unpool(x: Array, indices: Array, **params: Any) -> Array:
    """The inverse of ``pool(..., return_indices=True)``, with `mxpool.max_unpool`'s parameters."""
    return max_unpool_vjp(x, indices, **params)[0]


def max_unpool_vjp(x: Array, indices: Array, **params: Any) -> Vjp:
    """What `max_unpool` returns, and the function from its gradient to the gradient of `x`."""
    return _Tape(_UNPOOLING, params, x, indices).vjp()


def roi_pool(x: Array, rois: Array, **params: Any) -> Array:
    """``ROIPooling``. Each row of `rois` is a box: (batch index, x1, y1, x2, y2)."""
    return _Tape(_ROI_POOLING, params, x, rois).forward(Pass.INFER)


def roi_pool_vjp(x: Array, rois: Array, **params: Any) -> Vjp:
    """What `roi_pool` returns, and the function from its gradient to the gradient of `x`."""
    return _Tape(_ROI_POOLING, params, x, rois).vjp()


def roi_align(x: Array, rois: Array, **params: Any) -> Array:
    """``contrib.ROIAlign``."""
    return roi_align_vjp(x, rois, **params)[0]


def roi_align_vjp(x: Array, rois: Array, **params: Any) -> Vjp:
    """What `roi_align` returns, and the function from its gradient to the gradient of `x`."""
    return _Tape(_ROI_ALIGN, params, x, rois).vjp()


def ps_roi_pool(x: Array, rois: Array, **params: Any) -> Array:
    """``contrib.PSROIPooling``."""
    return ps_roi_pool_vjp(x, rois, **params)[0]


def ps_roi_pool_vjp(x: Array, rois: Array, **params: Any) -> Vjp:
    """What `ps_roi_pool` returns, and the function from its gradient to the gradient of `x`."""
    return _Tape(_PS_ROI_POOLING, params, x, rois).vjp()


def bilinear_resize(x: Array, *like: Array, **params: Any) -> Array:
    """``contrib.BilinearResize2D``. In mode like it takes a second array."""
    return bilinear_resize_vjp(x, *like, **params)[0]


def bilinear_resize_vjp(x: Array, *like: Array, **params: Any) -> Vjp:
    """What `bilinear_resize` returns, and the function from its gradient to the gradient of `x`."""
    return _Tape(_RESIZE, params, x, *like).vjp()


def upsample(*arrays: Array, **params: Any) -> Array:
    """``UpSampling``, of feature maps, or for bilinear of the data and the weight."""
    return upsample_vjp(*arrays, **params)[0]


def upsample_vjp(*arrays: Array, **params: Any) -> Vjp:
    """What `upsample` returns, and the function from its gradient to a tuple with each array's."""
    tape = _Tape(_UPSAMPLING, {"num_args": len(arrays), **params}, *arrays)
    return tape.forward(Pass.RECORD), tape.gradients


def explain(shape: Sequence[int], dtype: Any = "float32", **params: Any) -> str:
    """Which backend pools data of this shape and dtype on the CPU, and why."""
    return str(_POOLING.plan(_parser(_POOLING)(params), {"data": tuple(shape)}, dtype, None))


@cache
def _parser(operator: Operator[Any]) -> Callable[[Mapping[str, Any]], Any]:
    return memoized(operator.params.parse)


@lru_cache(maxsize=256)
def _use(
    operator: Operator[Any],
    params: Any,
    inputs: tuple[tuple[Shape, Any], ...],
    gpu: int | None,
    backend: str | None,
) -> Use:
    """`backend` only keeps apart the plans that were made under different settings."""
    signature = operator.signature(params)
    if len(inputs) != len(signature.inputs):
        raise OperatorError(f"it takes {', '.join(signature.inputs)}, but got {len(inputs)} arrays")
    if gpu is not None and not operator.has_cuda_kernels:
        raise OperatorError(f"{operator.name} takes NumPy's arrays, and has no kernels for CuPy's")
    shapes, dtypes = zip(*inputs, strict=True)
    names = list(map(dtype_name, dtypes))
    use = Use.of(operator, params, signature, shapes, names, gpu)
    with threads.planning:
        _ = use.plan
    return use


class _Tape:
    """One call of an operator, and the arrays that its gradient reads."""

    def __init__(self, operator: Any, given: dict[str, Any], x: Array, *others: Array) -> None:
        self.device = device = device_of(x)
        arrays = [x := device.dense(x)]
        for name, array in zip_longest([*operator.inputs][1 : 1 + len(others)], others):
            # Boxes are often lists or float64. In 16 bits they would move, so the caller decides.
            dtype = x.dtype if name == "rois" and x.dtype.itemsize > 2 else None
            arrays.append(device.take(name or "another array", array, dtype))
        inputs = tuple([(array.shape, array.dtype) for array in arrays])
        backend = os.environ.get("MXPOOL_BACKEND")
        self.use = _use(operator, _parser(operator)(given), inputs, device.number, backend)
        self.arrays, self._dtype = (
            dict(zip(self.use.signature.inputs, arrays, strict=True)),
            x.dtype,
        )

    def forward(self, wanted: Pass) -> Any:
        use, arrays, node = self.use, self.arrays, self.use.signature
        pass_ = use.serving(wanted, True) or wanted
        for name in node.outputs if pass_ is Pass.INFER else node.outputs + node.hidden:
            arrays[name] = self.device.empty(use.shapes[name], node.dtypes.get(name, self._dtype))
        self.device.run(use, pass_, arrays)
        return tuple(map(arrays.get, node.outputs)) if node.outputs[1:] else arrays["output"]

    def vjp(self) -> Vjp:
        return self.forward(Pass.RECORD), self.backward

    def backward(self, dy: Array) -> Array:
        return self.gradients(dy)[0]

    def gradients(self, dy: Array) -> tuple[Array, ...]:
        device, dtype, node = self.device, self._dtype, self.use.signature
        if not self.use.plan.has_gradient:
            raise OperatorError(f"data has dtype {dtype}, but only floats have gradients")
        dy = device.take("dy", dy)
        if dtype.names and dy.dtype != dtype:  # NumPy would cast to the raw bits
            raise OperatorError(f"dy has dtype {dy.dtype}, but x has bfloat16")
        if dy.shape != (shape := self.use.shapes["output"]):
            raise OperatorError(f"dy has shape {dy.shape}, but the output has {shape}")
        arrays = {name: self.arrays[name] for name in node.saved}
        arrays["dy"] = dy if dy.dtype == dtype else device.dense(dy, dtype)
        inputs = {f"d_{name}": self.arrays[name] for name in node.differentiable(node.inputs)}
        results = {name: device.empty(x.shape, x.dtype) for name, x in inputs.items()}
        device.run(self.use, Pass.BACKWARD, arrays | results)
        return tuple(results.values())
