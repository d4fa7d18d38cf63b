"""Fits a channels-last graph to its device and dtypes, just before MXNet compiles it.

A graph that is saved or handed to the user has stock's operators only, so it is the same for any
device. What runs is made from it here, with the same variables and outputs, and is never saved.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import mxnet as mx

from mxpool.core import parsing
from mxpool.core.layout import Shape

from . import arrivals, control_flow, fusion, lowering
from .inference import infer
from .ir import Graph, Node, Ref
from .layout.layers import channels_last_convolution
from .layout.site import REASON


def is_channels_last(graph: Graph) -> bool:
    return any(channels_last_convolution(node) or REASON in node.attrs for node in graph.nodes)


def needs_fitting(graph: Graph) -> bool:
    """On some device."""
    return is_channels_last(graph) or any(map(lowering.folds_batch_for_cudnn, graph.nodes))


def specialise(
    graph: Graph,
    on_gpu: bool,
    shapes: Mapping[str, Shape],
    dtypes: Mapping[str, Any],
    fuse: bool = True,
) -> Graph:
    if not (on_gpu or is_channels_last(graph)):
        return graph
    try:
        graph = arrivals.with_flat_labels(graph, shapes)
        facts = infer(graph, shapes, dtypes)
    except mx.MXNetError:
        return graph  # so that the error, when it runs, names the user's own nodes

    def lower(node: Node, new: Callable[[Ref], Ref]) -> Node | list[Ref]:
        inputs, layout = list(map(new, node.inputs)), channels_last_convolution(node)
        if layout and on_gpu:
            return lowering.for_cudnn(node, inputs, layout, facts[node].dtype)
        if on_gpu and lowering.folds_batch_for_cudnn(node):
            return lowering.batch_norm_for_cudnn(node, inputs, facts[node].rank)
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
        self._graph = graph if needs_fitting(graph) else None
        self._names = [node.name for node in graph.variables]
        data = dict(self._flags).get("data_indices")
        self._data = parsing.integers(data) if data else range(len(self._names))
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
        try:
            outputs = variant(*args, **kwargs)
        except mx.MXNetError as error:
            shapes, _ = described(dict(zip(self._names, args, strict=True)))
            arrivals.blame_layout(self._graph, shapes, error)
            raise
        self._variants[kind] = variant  # not before it has run: bad shapes leave it unspecialised
        return outputs

    def _register_op_hook(self, callback: Any, monitor_all: bool = False) -> None:
        super()._register_op_hook(callback, monitor_all)
        self._hook = (callback, monitor_all) if callback else None
