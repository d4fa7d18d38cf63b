"""Runs the passes for `bind` and `simple_bind`, and so for Module, and mends their executors.

Each public function wraps one of stock's methods. `mxpool/patches.py` says which, and why.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import mxnet as mx

from mxpool.core.routine import Pass

from . import acceleration
from .context import Context
from .ir import Graph
from .mismatches import blame_layout
from .pipeline import fit, needs_fitting

Function = Callable[..., Any]


def _bind_context(symbol: Any, given: dict[str, Any], on_gpu: bool) -> Context:
    arrays = given["args"]
    if not isinstance(arrays, dict):
        arrays = dict(zip(symbol.list_arguments(), arrays, strict=False))
    return Context.of_arrays(on_gpu, {k: v for k, v in arrays.items() if hasattr(v, "shape")})


def _simple_bind_context(symbol: Any, given: dict[str, Any], on_gpu: bool) -> Context:
    shapes = {k: v for k, v in given["kwargs"].items() if isinstance(v, tuple)}
    if (dtypes := given["type_dict"]) is None:
        attributes = symbol.attr_dict()
        untyped = (k for k in symbol.list_arguments() if "__dtype__" not in attributes.get(k, ()))
        dtypes = dict.fromkeys(untyped, "float32")
    return Context(on_gpu, shapes, dtypes)


def _has_gradients(given: dict[str, Any]) -> bool:
    requests = given["grad_req"]
    requests = requests.values() if isinstance(requests, dict) else requests
    wanted = requests != "null" if isinstance(requests, str) else set(requests or ()) - {"null"}
    return bool(wanted) and given.get("args_grad", ()) is not None


def _fitting(
    stock: Function,
    context_of: Callable[..., Context],
    fuse: bool = True,
    may_accelerate: bool = True,
) -> Function:
    def fitted_bind(graph: Graph, call: inspect.BoundArguments, accelerate: bool) -> Any:
        given, (symbol, *args) = call.arguments, call.args
        groups = (given["group2ctx"] or {}).values()
        on_gpu = any(getattr(ctx, "device_type", "") == "gpu" for ctx in (given["ctx"], *groups))
        context = context_of(symbol, given, on_gpu)
        context.fuse, context.accelerate = fuse and not groups, accelerate
        context.forward_passes = () if _has_gradients(given) else (Pass.INFER, Pass.TRAIN)
        context.dtype = acceleration.dtype
        fitted = fit(graph, context)

        def bound() -> Any:
            executor = stock(
                symbol if fitted is graph else fitted.symbol(symbol), *args, **call.kwargs
            )
            executor._symbol = copy.deepcopy(symbol)
            executor._fused = context.fuse and fitted is not graph
            executor._sized = bool(context.sized_variables())
            executor._accelerated = context.accelerated
            return executor

        if context.accelerated:
            return acceleration.or_as_on_stock(
                graph, bound, lambda: fitted_bind(graph, call, False)
            )
        try:
            return bound()
        except RuntimeError as error:  # simple_bind's, and the base of MXNetError
            if needs_fitting(graph):
                blame_layout(graph, context.shapes, error)
            raise

    def bind(self: Any, *args: Any, **kwargs: Any) -> Any:
        graph = Graph.of(self)
        accelerate = may_accelerate and acceleration.may_accelerate(graph)
        if not (accelerate or needs_fitting(graph)):
            return stock(self, *args, **kwargs)
        call = inspect.signature(stock).bind(self, *args, **kwargs)
        call.apply_defaults()
        return fitted_bind(graph, call, accelerate)

    return bind


def bind(stock: Function) -> Function:
    return _fitting(stock, _bind_context)


def simple_bind(stock: Function) -> Function:
    return _fitting(stock, _simple_bind_context)


_bind_unfused = _fitting(mx.sym.Symbol.bind, _bind_context, fuse=False)
_bind_unaccelerated = _fitting(mx.sym.Symbol.bind, _bind_context, may_accelerate=False)


def _bound_again(executor: Any, bind: Function) -> Any:
    """Another executor of the user's graph, on the same arrays."""
    pairs = zip(executor._symbol.list_arguments(), executor.grad_arrays or (), strict=False)
    gradients = {name: array for name, array in pairs if array is not None}
    arrays = executor.arg_arrays, gradients or None, executor._grad_req, executor.aux_arrays
    return bind(executor._symbol, executor._ctx, *arrays, executor._group2ctx)


def set_monitor_callback(stock: Function) -> Function:
    def unfusing(self: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(self, "_fused", False):
            plain = _bound_again(self, _bind_unfused)
            self.handle, plain.handle = plain.handle, self.handle
            self.outputs, self._output_dict = plain.outputs, None
            self._fused = self._sized = self._accelerated = False
        stock(self, *args, **kwargs)

    return unfusing


def reshape(stock: Function) -> Function:
    def refitting(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "_sized", False):
            resized = stock(_bound_again(self, _bind_unfused), *args, **kwargs)
            return _bound_again(resized, mx.sym.Symbol.bind)
        resized = stock(self, *args, **kwargs)
        resized._fused = getattr(self, "_fused", False)
        resized._accelerated = getattr(self, "_accelerated", False)
        return resized

    return refitting


def get_optimized_symbol(stock: Function) -> Function:
    def as_on_stock(self: Any) -> Any:
        hidden = getattr(self, "_accelerated", False)
        return stock(_bound_again(self, _bind_unaccelerated) if hidden else self)

    return as_on_stock


def get_params(stock: Function) -> Function:
    def after_backward(self: Any, *args: Any, **kwargs: Any) -> None:
        for gradient in (each for executor in self.execs for each in executor.grad_arrays or ()):
            if gradient is not None:
                gradient.wait_to_read()
        stock(self, *args, **kwargs)

    return after_backward
