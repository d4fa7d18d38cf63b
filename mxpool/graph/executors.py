"""What `runtime` does for Gluon, for `bind`, `simple_bind` and so Module."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import mxnet as mx

from mxpool.core.layout import Shape

from .arrivals import blame_layout
from .ir import Graph
from .runtime import described, is_channels_last, needs_fitting, specialise

#: The shapes and the dtypes of some variables.
Known = tuple[dict[str, Shape], dict[str, Any]]
Function = Callable[..., Any]


def _known_to_bind(symbol: Any, given: dict[str, Any]) -> Known:
    arrays = given["args"]
    if not isinstance(arrays, dict):
        arrays = dict(zip(symbol.list_arguments(), arrays, strict=False))
    return described({k: v for k, v in arrays.items() if isinstance(v, mx.nd.NDArray)})


def _known_to_simple_bind(symbol: Any, given: dict[str, Any]) -> Known:
    shapes = {k: v for k, v in given.get("kwargs", {}).items() if isinstance(v, tuple)}
    if given.get("type_dict") is not None:
        return shapes, given["type_dict"]
    attributes = symbol.attr_dict()
    untyped = (k for k in symbol.list_arguments() if "__dtype__" not in attributes.get(k, ()))
    return shapes, dict.fromkeys(untyped, "float32")


def _specialising(stock: Function, known: Callable[..., Known], fuse: bool = True) -> Function:
    def bind(self: Any, *args: Any, **kwargs: Any) -> Any:
        graph = Graph.of(self)
        if not needs_fitting(graph):
            return stock(self, *args, **kwargs)
        given = inspect.signature(stock).bind(self, *args, **kwargs).arguments
        groups = (given.get("group2ctx") or {}).values()
        on_gpu = any(getattr(ctx, "device_type", "") == "gpu" for ctx in (given["ctx"], *groups))
        shapes, dtypes = known(self, given)
        fitted = specialise(graph, on_gpu, shapes, dtypes, fuse=fuse and not groups)
        try:
            executor = stock(self if fitted is graph else fitted.symbol(like=self), *args, **kwargs)
        except RuntimeError as error:  # simple_bind's, and the base of MXNetError
            blame_layout(graph, shapes, error)
            raise
        executor._symbol = copy.deepcopy(self)
        return executor

    return bind


def bind(stock: Function) -> Function:
    return _specialising(stock, _known_to_bind)


def simple_bind(stock: Function) -> Function:
    return _specialising(stock, _known_to_simple_bind)


_bind_unfused = _specialising(mx.sym.Symbol.bind, _known_to_bind, fuse=False)


def set_monitor_callback(stock: Function) -> Function:
    """Quantization, for one, calibrates on what a monitor sees."""

    def unfusing(self: Any, *args: Any, **kwargs: Any) -> None:
        if is_channels_last(Graph.of(self._symbol)):
            pairs = zip(self._symbol.list_arguments(), self.grad_arrays or (), strict=False)
            gradients = {name: array for name, array in pairs if array is not None}
            arrays = self.arg_arrays, gradients or None, self._grad_req, self.aux_arrays
            plain = _bind_unfused(self._symbol, self._ctx, *arrays, self._group2ctx)
            self.handle, plain.handle = plain.handle, self.handle
            self.outputs, self._output_dict = plain.outputs, None
        stock(self, *args, **kwargs)

    return unfusing
