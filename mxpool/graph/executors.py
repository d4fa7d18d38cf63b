"""Runs the passes for `bind` and `simple_bind`, and so for Module.

Each public function wraps one of stock's methods. `mxpool/patches.py` says which, and why.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import mxnet as mx

from .context import Context
from .ir import Graph
from .mismatches import blame_layout
from .pipeline import fit, needs_fitting

Function = Callable[..., Any]


def _bind_context(symbol: Any, given: dict[str, Any], on_gpu: bool, fuse: bool) -> Context:
    arrays = given["args"]
    if not isinstance(arrays, dict):
        arrays = dict(zip(symbol.list_arguments(), arrays, strict=False))
    arrays = {k: v for k, v in arrays.items() if isinstance(v, mx.nd.NDArray)}
    return Context.of_arrays(on_gpu, arrays, fuse)


def _simple_bind_context(symbol: Any, given: dict[str, Any], on_gpu: bool, fuse: bool) -> Context:
    shapes = {k: v for k, v in given.get("kwargs", {}).items() if isinstance(v, tuple)}
    if (dtypes := given.get("type_dict")) is None:
        attributes = symbol.attr_dict()
        untyped = (k for k in symbol.list_arguments() if "__dtype__" not in attributes.get(k, ()))
        dtypes = dict.fromkeys(untyped, "float32")
    return Context(on_gpu, shapes, dtypes, fuse)


def _fitting(stock: Function, context_of: Callable[..., Context], fuse: bool = True) -> Function:
    def bind(self: Any, *args: Any, **kwargs: Any) -> Any:
        graph = Graph.of(self)
        if not needs_fitting(graph):
            return stock(self, *args, **kwargs)
        given = inspect.signature(stock).bind(self, *args, **kwargs).arguments
        groups = (given.get("group2ctx") or {}).values()
        on_gpu = any(getattr(ctx, "device_type", "") == "gpu" for ctx in (given["ctx"], *groups))
        context = context_of(self, given, on_gpu, fuse and not groups)
        fitted = fit(graph, context)
        try:
            executor = stock(self if fitted is graph else fitted.symbol(like=self), *args, **kwargs)
        except RuntimeError as error:  # simple_bind's, and the base of MXNetError
            blame_layout(graph, context.shapes, error)
            raise
        executor._symbol = copy.deepcopy(self)
        executor._fused = context.fuse and fitted is not graph
        executor._sized = bool(context.sized_variables())
        return executor

    return bind


def bind(stock: Function) -> Function:
    return _fitting(stock, _bind_context)


def simple_bind(stock: Function) -> Function:
    return _fitting(stock, _simple_bind_context)


_bind_unfused = _fitting(mx.sym.Symbol.bind, _bind_context, fuse=False)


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
            self._fused = self._sized = False
        stock(self, *args, **kwargs)

    return unfusing


def reshape(stock: Function) -> Function:
    def refitting(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "_sized", False):
            resized = stock(_bound_again(self, _bind_unfused), *args, **kwargs)
            return _bound_again(resized, mx.sym.Symbol.bind)
        resized = stock(self, *args, **kwargs)
        resized._fused = getattr(self, "_fused", False)
        return resized

    return refitting
