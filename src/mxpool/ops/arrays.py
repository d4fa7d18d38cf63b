"""Pooling on NumPy and CuPy arrays, with the parameters of MXNet's operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from .devices import Host, device_of
from .dtypes import DType, dtype_of
from .errors import PoolingError
from .launch import Launch
from .layout import Shape
from .params import Params
from .plan import Pass, Plan
from .spelling import memoized
from .unpool import UnpoolParams, UnpoolPlan

#: A NumPy array or whatever converts to one, or a CuPy array. Results are of the same kind.
Array = Any


def pool(x: Array, **params: Any) -> Any:
    """Pool `x`. Returns the output, or ``(output, indices)`` with ``return_indices=True``."""
    return _Pooling(x, params).forward(Pass.INFER)


def pool_vjp(x: Array, **params: Any) -> tuple[Any, Callable[[Array], Array]]:
    """What `pool` returns, and the function from the output's gradient to the gradient of `x`."""
    pooling = _Pooling(x, params)
    return pooling.forward(Pass.TRAIN), pooling.backward


def pool_grad(x: Array, dy: Array, **params: Any) -> Array:
    """The gradient of `x`, given the gradient `dy` of ``pool(x, **params)``."""
    pooling = _Pooling(x, params)
    if pooling.plan.params.argmax_dtype or pooling.plan.params.power:
        pooling.forward(Pass.TRAIN)
    return pooling.backward(dy)


def max_unpool(x: Array, indices: Array, **params: Any) -> Array:
    """The inverse of ``pool(..., return_indices=True)``, with `mxpool.max_unpool`'s parameters."""
    return max_unpool_vjp(x, indices, **params)[0]


def max_unpool_vjp(
    x: Array, indices: Array, **params: Any
) -> tuple[Array, Callable[[Array], Array]]:
    """What `max_unpool` returns, and the function from its gradient to the gradient of `x`."""
    device = device_of(x)
    x, indices = device.dense(x), device.take("indices", indices)
    shapes, dtypes = [x.shape, indices.shape], (dtype_of(x.dtype), str(indices.dtype))
    plan = UnpoolPlan.of(UnpoolParams.parse(params), shapes, *dtypes)

    def run(source: Array, shape: Shape, backward: bool) -> Array:
        result = device.empty(shape, x.dtype)
        if math.prod(shape):
            arrays = {"source": source, "result": result, "argmax": indices}
            device.run(_unpooling_launch, (plan, backward), arrays)
        return result

    def backward(dy: Array) -> Array:
        return run(_gradient(device, dy, x, plan.output_shape), x.shape, backward=True)

    return run(x, plan.output_shape, backward=False), backward


def explain(shape: Sequence[int], dtype: Any = "float32", **params: Any) -> str:
    """Which backend pools data of this shape and dtype on the CPU, and why."""
    from .backends import Choice

    return str(Choice(Plan(Params.parse(params), tuple(shape), dtype_of(dtype))))


@memoized
def _parse(**params: Any) -> Params:
    return Params.parse(params)


@lru_cache(maxsize=64)
def _plan(params: Params, shape: Shape, dtype: DType) -> Plan:
    return Plan(params, shape, dtype)


# The backends import Numba, which is slow, so not before they are needed.


def _pooling_launch(plan: Plan, pass_: Pass, gpu: int | None, aligned: bool) -> Launch:
    from . import backends

    if gpu is None:
        return backends.Choice(plan).launches(pass_, plan.layout.inner(plan.shape))[0]
    return backends.gpu_launch(plan, pass_, gpu, aligned)


def _unpooling_launch(plan: UnpoolPlan, backward: bool, gpu: int | None, _: bool) -> Launch:
    from . import backends

    return backends.unpooling_launch(plan, backward, gpu)


def _gradient(device: Host, dy: Array, x: Array, shape: Shape) -> Array:
    """`dy`, checked and with the dtype of `x`."""
    if dtype_of(x.dtype).is_integer:
        raise PoolingError(f"data has dtype {x.dtype}, but only floats have gradients")
    dy = device.take("dy", dy)
    if x.dtype.names and dy.dtype != x.dtype:  # NumPy would cast to the raw bits
        raise PoolingError(f"dy has dtype {dy.dtype}, but x has bfloat16")
    if dy.shape != shape:
        raise PoolingError(f"dy has shape {dy.shape}, but the output has {shape}")
    return dy if dy.dtype == x.dtype else device.dense(dy, x.dtype)


class _Pooling:
    def __init__(self, x: Array, params: dict[str, Any]) -> None:
        self.device = device_of(x)
        x = self.device.dense(x)
        self.saved = {"x": x}
        self.plan = _plan(_parse(params), x.shape, dtype_of(x.dtype))

    def forward(self, pass_: Pass) -> Any:
        params, shape, x = self.plan.params, self.plan.output_shape, self.saved["x"]
        y = self.saved["y"] = self.device.empty(shape, x.dtype)
        if params.argmax_dtype and (pass_ is Pass.TRAIN or params.return_indices):
            self.saved["argmax"] = self.device.empty(shape, params.argmax_dtype)
        self._run(pass_, x, y)
        return (y, self.saved["argmax"]) if params.return_indices else y

    def backward(self, dy: Array) -> Array:
        x = self.saved["x"]
        dy = _gradient(self.device, dy, x, self.plan.output_shape)
        dx = self.device.empty(x.shape, x.dtype)
        self._run(Pass.BACKWARD, dy, dx)
        return dx

    def _run(self, pass_: Pass, source: Array, result: Array) -> None:
        if not self.plan.is_empty:
            arrays = {**self.saved, "source": source, "result": result}
            self.device.run(_pooling_launch, (self.plan, pass_), arrays)
