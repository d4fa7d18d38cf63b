"""Gives a channels-last model stock's int8 convolutions, which are channels-first.

The graph is made channels-first inside, with its ends unchanged, wherever quantization first meets
it: in the partitioning for int8, or else in the quantization pass. Each public function wraps one
of stock's, as `mxpool/patches.py` lists. They are the private ones that `quantize_model` and its
siblings call, because a script has usually imported those by name before it imports mxpool.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import mxnet as mx

from mxpool.core.layout import Layout
from mxpool.ops.convolution.operators import Convolution

from . import int8_signs
from .ir import Graph, Node, Ref
from .layout.axes import moving_channels
from .layout.builder import AXES, is_inserted
from .layout.rewrite import channels_first_inside
from .layout.table import KEEPS_ORDER

Function = Callable[..., Any]

_BACKEND, _DEQUANTIZE = "MKLDNN_QUANTIZE", "_contrib_dequantize"

#: What the rewrite adds to the name of a layer whose output is the graph's, once transposed.
_INNER = re.compile(r"_inner_*$")
#: On a node that the user's graph lacks: the tensor there that has the same values.
_CALIBRATED_AS = "__calibrated_as__"
#: Before the name of a channels-last weight, for its transposed copy.
_TRANSPOSED = "channels_first_"


def _spatial_axes(node: Node) -> int:
    """Of a channels-last convolution, or else 0."""
    layout = node.fallback_layout
    return layout.rank if layout and node.op == Convolution.name else 0


def _channels_first(symbol: Any) -> Any:
    """The symbol itself, unless it has a channels-last convolution that could be int8."""
    graph = Graph.of(symbol)
    if max(map(_spatial_axes, graph.nodes)) < 2:
        return symbol

    def keeping_1d(node: Node, inputs: list[Ref]) -> Node | None:
        """Stock would make a 1-D convolution int8 too, and then refuse to run it."""
        is_1d = _spatial_axes(node) == 1
        return node.replace(inputs, None, **{KEEPS_ORDER: True}) if is_1d else None

    graph = Graph.of(channels_first_inside(graph.rebuilt(keeping_1d).symbol()))
    for node in graph.nodes:  # a layer is excluded and calibrated by its name, so it gets that back
        if is_inserted(node) and _INNER.sub("", (layer := node.inputs[0].node).name) == node.name:
            layer.name, node.name = node.name, f"{node.name}_transposed"
    return graph.symbol(like=symbol)


def partition(stock: Function) -> Function:
    def partition_for(self: Any, backend: str, *args: Any, **kwargs: Any) -> Any:
        if backend != _BACKEND:
            return stock(self, backend, *args, **kwargs)
        return int8_signs.mended(stock(_channels_first(self), backend, *args, **kwargs))

    return partition_for


def _with_transposed_weights(graph: Graph, parameters: Collection[str]) -> Graph:
    """A hand-written layer's weight is channels-last. Stock packs only a variable just once."""
    copies: dict[str, Ref] = {}

    def as_variable(node: Node, inputs: list[Ref]) -> list[Ref] | None:
        order = node.integers(AXES)
        if len(order) < 4 or order != moving_channels(Layout(len(order) - 2, True), last=False):
            return None
        if not (weight := inputs[0].node).is_variable or weight.name not in parameters:
            return None
        copy = weight.replace((), __shape__=None, __layout__=None)
        copy.name = _TRANSPOSED + weight.name
        return [copies.setdefault(copy.name, Ref(copy))]

    return graph.rebuilt(as_variable)


def _mark_new_nodes(graph: Graph, original: Graph) -> None:
    """Says what calibration, which runs the user's graph, has to measure for each."""
    names = {node.name for node in original.nodes}
    for node in graph.nodes:
        if node.name in names or node.is_variable:
            continue
        # A fused node gives what its last layer does, and a transpose has its source's range.
        source = graph.bodies(node)[0].heads[0] if node.subgraphs else node.inputs[0]
        (output,) = Graph([source], graph.attrs).symbol().list_outputs()
        node.attrs[_CALIBRATED_AS] = source.node.attrs.get(_CALIBRATED_AS, output)


def _measured_for(symbol: Any) -> dict[str, str]:
    """For each output of a marked node, by its name in float32: the tensor that is measured."""
    marked = (node for node in Graph.of(symbol).nodes if _CALIBRATED_AS in node.attrs)
    return {f"{n.name.removeprefix('quantized_')}_output": n.attrs[_CALIBRATED_AS] for n in marked}


def _prepared(symbol: Any, on_cpu: bool, options: dict[str, Any]) -> Any:
    """The graph for the quantization pass. Its `options` are updated to suit."""
    original, rewritten = Graph.of(symbol), _channels_first(symbol)
    if rewritten is symbol and not any(map(is_inserted, original.nodes)):
        return symbol
    excluded, operators, parameters = (
        options.get(name) or []
        for name in ("excluded_symbols", "excluded_operators", "offline_params")
    )
    if rewritten is not symbol and on_cpu:
        # Unfused, stock's int8 convolution takes no signed data. Fused, it is another operator.
        excluded = excluded + [node.name for node in original.nodes if node.op in operators]
        rewritten = rewritten.get_backend_symbol(_BACKEND)
    graph = _with_transposed_weights(Graph.of(rewritten), set(parameters))
    _mark_new_nodes(graph, original)
    options["excluded_symbols"] = excluded + [_INNER.sub("", name) for name in excluded]
    options["offline_params"] = parameters + [_TRANSPOSED + name for name in parameters]
    return graph.symbol(like=symbol)


def _dequantized_once(symbol: Any) -> Any:
    """Stock does it twice to an output that a float32 layer reads too, and then crashes."""

    def once(node: Node, inputs: list[Ref]) -> list[Ref] | None:
        return inputs[:1] if node.op == _DEQUANTIZE == inputs[0].node.op else None

    graph = Graph.of(symbol)
    return symbol if (mended := graph.rebuilt(once)) is graph else mended.symbol(like=symbol)


def quantize_symbol(stock: Function) -> Function:
    def quantize(sym: Any, ctx: Any, **options: Any) -> tuple[Any, list[str]]:
        prepared = _prepared(sym, ctx.device_type == "cpu", options)
        quantized, measured = stock(prepared, ctx, **options)
        sources = _measured_for(quantized)
        return _dequantized_once(quantized), [sources.get(name, name) for name in measured]

    return quantize


def calibrate(stock: Function) -> Function:
    def calibrated(qsym: Any, th_dict: Mapping[str, Any] | None) -> Any:
        if not th_dict or not (sources := _measured_for(qsym)):
            return stock(qsym, th_dict)
        own = {name: th_dict[measured] for name, measured in sources.items() if measured in th_dict}
        qsym = stock(qsym, {**th_dict, **own})
        # With its range known, a node that was fused here can take in the requantization after it.
        fused = any(
            node.subgraphs and _CALIBRATED_AS in node.attrs for node in Graph.of(qsym).nodes
        )
        return qsym.get_backend_symbol(_BACKEND) if fused else qsym

    return calibrated


def quantize_params(stock: Function) -> Function:
    def with_transposed(qsym: Any, params: Mapping[str, Any], th_dict: Any) -> Any:
        wanted = {name.removesuffix("_quantize") for name in qsym.list_arguments()}
        copies = {
            _TRANSPOSED + name: mx.nd.moveaxis(value, -1, 1)
            for name, value in params.items()
            if _TRANSPOSED + name in wanted
        }
        return stock(qsym, {**params, **copies}, th_dict)

    return with_transposed
