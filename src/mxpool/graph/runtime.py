"""Fits a channels-last graph to its device and dtypes, just before MXNet compiles it.

A graph that is saved or handed to the user has stock's operators only, so it is the same for any
device. What runs is made from it here, with the same variables and outputs, and is never saved.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import mxnet as mx

from ..ops import spelling
from ..ops.layout import Shape
from . import control_flow, fusion, lowering
from .inference import infer
from .ir import Graph, Node, Ref
from .layout.layers import channels_last_convolution
from .layout.site import REASON


def is_channels_last(graph: Graph) -> bool:
    return any(channels_last_convolution(node) or REASON in node.attrs for node in graph.nodes)


def specialise(
    graph: Graph,
    on_gpu: bool,
    shapes: Mapping[str, Shape],
    dtypes: Mapping[str, Any],
    fuse: bool = True,
) -> Graph:
    try:
        facts = infer(graph, shapes, dtypes)
    except mx.MXNetError:
        return graph  # so that the error, when it runs, names the user's own nodes

    def lower(node: Node, new: Callable[[Ref], Ref]) -> Node:
        inputs, layout = list(map(new, node.inputs)), channels_last_convolution(node)
        if layout and on_gpu:
            return lowering.for_cudnn(node, inputs, layout)
        if layout and facts[node].dtype not in ("", *fusion.DTYPES):
            return lowering.channels_first(node, inputs, layout)
        return node.but(inputs)

    lowered = graph.rebuilt(lower)
    if on_gpu:
        return lowered
    if len(lowered.nodes) > len(graph.nodes):
        facts, graph = infer(lowered, shapes, dtypes), lowered
    return fusion.fuse(graph, facts) if fuse and os.environ.get("MXPOOL_FUSION") != "0" else graph


def described(arrays: Mapping[str, Any]) -> tuple[dict[str, Shape], dict[str, Any]]:
    return {k: v.shape for k, v in arrays.items()}, {k: v.dtype for k, v in arrays.items()}


_StockCachedOp = mx.nd.CachedOp


class CachedOp(_StockCachedOp):  # type: ignore[misc, valid-type]
    """Stock's, but that it compiles a channels-last graph for each kind of input that it meets."""

    def __init__(self, sym: Any, flags: Any = ()) -> None:
        self.handle = mx.base.CachedOpHandle()  # stock's __del__ needs one, whatever happens
        graph = Graph.of(sym)
        self._flags = control_flow.safe_flags(graph, flags)
        super().__init__(sym, self._flags)
        self._graph = graph if is_channels_last(graph) else None
        self._names = [node.name for node in graph.variables]
        data = dict(self._flags).get("data_indices")
        self._data = spelling.integers(data) if data else range(len(self._names))
        self._hook: tuple[Any, bool] | None = None
        self._variants: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._graph is None or len(args) != len(self._names):
            return super().__call__(*args, **kwargs)
        on_gpu = args[0].context.device_type == "gpu"
        fuse = self._hook is None  # a hook is promised every layer's output
        kind = (on_gpu, fuse, *((args[n].dtype, args[n].ndim) for n in self._data))
        if kind not in self._variants:
            arrays = dict(zip(self._names, args, strict=True))
            symbol = specialise(self._graph, on_gpu, *described(arrays), fuse).symbol()
            variant = _StockCachedOp(symbol, self._flags)
            variant.is_np_sym = self.is_np_sym
        else:
            variant = self._variants[kind]
        if self._hook:
            variant._register_op_hook(*self._hook)
        outputs = variant(*args, **kwargs)
        self._variants[kind] = variant  # not before it has run: bad shapes leave it unspecialised
        return outputs

    def _register_op_hook(self, callback: Any, monitor_all: bool = False) -> None:
        super()._register_op_hook(callback, monitor_all)
        self._hook = (callback, monitor_all) if callback else None


def install() -> None:
    mx.nd.CachedOp = CachedOp
