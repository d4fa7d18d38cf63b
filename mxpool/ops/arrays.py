"""Pooling on NumPy and CuPy arrays, with the parameters of MXNet's operator."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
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
from .use import Use

#: A NumPy array or whatever converts to one, or a CuPy array. Results are of the same kind.
Array = Any

_POOLING, _UNPOOLING = Pooling(), MaxUnpool()
_PARSERS = {each: memoized(each.params.parse) for each in (_POOLING, _UNPOOLING)}


def pool(x: Array, **params: Any) -> Any:
    """Pool `x`. Returns the output, or ``(output, indices)`` with ``return_indices=True``."""
    return _Tape(_POOLING, params, x).forward(Pass.INFER)


def pool_vjp(x: Array, **params: Any) -> tuple[Any, Callable[[Array], Array]]:
    """What `pool` returns, and the function from the output's gradient to the gradient of `x`."""
    tape = _Tape(_POOLING, params, x)
    return tape.forward(Pass.RECORD), tape.backward


def pool_grad(x: Array, dy: Array, **params: Any) -> Array:
    """The gradient of `x`, given the gradient `dy` of ``pool(x, **params)``."""
    tape = _Tape(_POOLING, params, x)
    if tape.use.signature.saved:
        tape.forward(Pass.RECORD)
    return tape.backward(dy)


def max_unpool(x: Array, indices: Array, **params: Any) -> Array:
    """The inverse of ``pool(..., return_indices=True)``, with `mxpool.max_unpool`'s parameters."""
    return max_unpool_vjp(x, indices, **params)[0]


def max_unpool_vjp(
    x: Array, indices: Array, **params: Any
) -> tuple[Array, Callable[[Array], Array]]:
    """What `max_unpool` returns, and the function from its gradient to the gradient of `x`."""
    tape = _Tape(_UNPOOLING, params, x, indices=indices)
    return tape.forward(Pass.RECORD), tape.backward


def explain(shape: Sequence[int], dtype: Any = "float32", **params: Any) -> str:
    """Which backend pools data of this shape and dtype on the CPU, and why."""
    return str(_POOLING.plan(_PARSERS[_POOLING](params), {"data": tuple(shape)}, dtype, None))


@lru_cache(maxsize=256)
def _use(
    operator: Operator[Any],
    params: Any,
    inputs: tuple[tuple[Shape, Any], ...],
    gpu: int | None,
    backend: str | None,
) -> Use:
    """`backend` only keeps apart the plans that were made under different settings."""
    shapes, dtypes = zip(*inputs, strict=True)
    names = list(map(dtype_name, dtypes))
    use = Use.of(operator, params, operator.signature(params), shapes, names, gpu)
    with threads.planning:
        _ = use.plan
    return use


class _Tape:
    """One call of an operator, and the arrays that its gradient reads."""

    def __init__(self, operator: Any, given: dict[str, Any], x: Array, **others: Array) -> None:
        self.device = device = device_of(x)
        self.arrays = {"data": device.dense(x)}
        for name, array in others.items():
            self.arrays[name] = device.take(name, array)
        inputs = tuple([(array.shape, array.dtype) for array in self.arrays.values()])
        backend = os.environ.get("MXPOOL_BACKEND")
        self.use = _use(operator, _PARSERS[operator](given), inputs, device.number, backend)

    def forward(self, wanted: Pass) -> Any:
        use, arrays, node = self.use, self.arrays, self.use.signature
        pass_, dtype = use.serving(wanted, True) or wanted, arrays["data"].dtype
        for name in node.outputs if pass_ is Pass.INFER else node.outputs + node.hidden:
            arrays[name] = self.device.empty(use.shapes[name], node.dtypes.get(name, dtype))
        self.device.run(use, pass_, arrays)
        return tuple(map(arrays.get, node.outputs)) if node.outputs[1:] else arrays["output"]

    def backward(self, dy: Array) -> Array:
        device, x, shape = self.device, self.arrays["data"], self.use.shapes["output"]
        if not self.use.plan.has_gradient:
            raise OperatorError(f"data has dtype {x.dtype}, but only floats have gradients")
        dy = device.take("dy", dy)
        if x.dtype.names and dy.dtype != x.dtype:  # NumPy would cast to the raw bits
            raise OperatorError(f"dy has dtype {dy.dtype}, but x has bfloat16")
        if dy.shape != shape:
            raise OperatorError(f"dy has shape {dy.shape}, but the output has {shape}")
        arrays = {name: self.arrays[name] for name in self.use.signature.saved}
        arrays["dy"] = dy if dy.dtype == x.dtype else device.dense(dy, x.dtype)
        arrays["d_data"] = device.empty(x.shape, x.dtype)
        device.run(self.use, Pass.BACKWARD, arrays)
        return arrays["d_data"]
