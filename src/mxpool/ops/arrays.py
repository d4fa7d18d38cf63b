"""Pooling on NumPy arrays, with the parameters of MXNet's operator."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import threads
from .dtypes import DType, dtype_of
from .errors import PoolingError
from .launch import Call, Launch
from .layout import Shape
from .params import Params
from .plan import Pass, Plan
from .spelling import memoized


def pool(x: ArrayLike, **params: Any) -> Any:
    """Pool `x`. Returns the output, or ``(output, indices)`` with ``return_indices=True``."""
    return _Pooling(x, params).forward(Pass.INFER)


def pool_vjp(x: ArrayLike, **params: Any) -> tuple[Any, Callable[[ArrayLike], np.ndarray]]:
    """What `pool` returns, and the function from the output's gradient to the gradient of `x`."""
    pooling = _Pooling(x, params)
    return pooling.forward(Pass.TRAIN), pooling.backward


def pool_grad(x: ArrayLike, dy: ArrayLike, **params: Any) -> np.ndarray:
    """The gradient of `x`, given the gradient `dy` of ``pool(x, **params)``."""
    pooling = _Pooling(x, params)
    if pooling.plan.params.argmax_dtype or pooling.plan.params.power:
        pooling.forward(Pass.TRAIN)
    return pooling.backward(dy)


def explain(shape: Sequence[int], dtype: Any = "float32", **params: Any) -> str:
    """Which backend pools data of this shape and dtype on the CPU, and why."""
    from .backends import Choice

    return str(Choice(Plan(Params.parse(params), tuple(shape), dtype_of(dtype))))


def _dense(array: ArrayLike, dtype: np.dtype | None = None) -> np.ndarray:
    array = np.asarray(array, dtype, order="C")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


@memoized
def _parse(**params: Any) -> Params:
    return Params.parse(params)


@lru_cache(maxsize=64)
def _plan(params: Params, shape: Shape, dtype: DType) -> Plan:
    return Plan(params, shape, dtype)


@lru_cache(maxsize=64)
def _launch(plan: Plan, pass_: Pass, _backend: str | None) -> Launch:
    from .backends import Choice

    return Choice(plan).launches(pass_, plan.layout.inner(plan.shape))[0]


class _Pooling:
    def __init__(self, x: ArrayLike, params: dict[str, Any]) -> None:
        self.saved = {"x": _dense(x)}
        x = self.saved["x"]
        self.plan = _plan(_parse(params), x.shape, dtype_of(x.dtype))

    def forward(self, pass_: Pass) -> Any:
        params, shape, x = self.plan.params, self.plan.output_shape, self.saved["x"]
        y = self.saved["y"] = np.empty(shape, x.dtype)
        if params.argmax_dtype and (pass_ is Pass.TRAIN or params.return_indices):
            self.saved["argmax"] = np.empty(shape, params.argmax_dtype)
        self._run(pass_, x, y)
        return (y, self.saved["argmax"]) if params.return_indices else y

    def backward(self, dy: ArrayLike) -> np.ndarray:
        self.plan.check_differentiable()
        x = self.saved["x"]
        if x.dtype.names and np.asarray(dy).dtype != x.dtype:  # NumPy would cast to the raw bits
            raise PoolingError(f"dy has dtype {np.asarray(dy).dtype}, but x has bfloat16")
        dy = _dense(dy, x.dtype)
        if dy.shape != self.plan.output_shape:
            raise PoolingError(
                f"dy has shape {dy.shape}, but the output has {self.plan.output_shape}"
            )
        dx = np.empty_like(x)
        self._run(Pass.BACKWARD, dy, dx)
        return dx

    def _run(self, pass_: Pass, source: np.ndarray, result: np.ndarray) -> None:
        if not self.plan.is_empty:
            arrays = {**self.saved, "source": source, "result": result}
            call = Call(**{name: array.ctypes.data for name, array in arrays.items()})
            threads.run(_launch(self.plan, pass_, os.environ.get("MXPOOL_BACKEND")), call)
