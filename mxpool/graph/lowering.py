"""Passes that put transposes around the nodes that a device cannot run as they are."""

from __future__ import annotations

from typing import Any

from mxpool.core.channels_last import ChannelsLastForm
from mxpool.core.errors import OperatorError
from mxpool.core.layout import Layout
from mxpool.core.parameters import visible

from .context import Context
from .ir import Graph, Node, Ref, apply
from .layout.axes import inverse, moving_channels
from .layout.channel_rules import BatchNormRule
from .layout.table import rule_for


def _moved(ref: Ref, name: str, rank: int, last: bool) -> Ref:
    return apply("transpose", name, ref, axes=moving_channels(Layout(rank, not last), last))


def _params(node: Node) -> Any:
    assert node.operator
    return node.operator.params.parse(visible(node.attrs))


def _in_layout(node: Node, inputs: list[Ref], layout: Layout) -> Node:
    """The node in stock's terms, in which `layout` is that of every input with spatial axes."""
    assert node.operator
    attributes, arranged = node.operator.fallback_layouts, list(inputs)
    for slot, name in enumerate(node.operator.signature(_params(node)).inputs):
        is_spatial = node.operator.layout_attribute(name)
        if is_spatial and node.is_channels_last(name) != layout.channels_last:
            moved = f"{node.name}_{name}_transposed"
            arranged[slot] = _moved(inputs[slot], moved, layout.rank, layout.channels_last)
    is_implied = isinstance(node.operator, ChannelsLastForm) and not layout.channels_last
    declared = {"layout": None if is_implied else layout}
    return node.replace(arranged, None, **dict.fromkeys(attributes.values()) | declared)


def _stock_gpu_takes(node: Node, dtype: str) -> bool:
    assert node.operator
    try:
        node.operator.check_stock_gpu(_params(node), dtype)
    except OperatorError:
        return False
    return True


def may_fall_back(graph: Graph) -> bool:
    return any(node.fallback_layout for node in graph.nodes)


def fall_back(graph: Graph, context: Context) -> Graph:
    """Hands stock the channels-last nodes that mxpool has no kernel for, on this device and dtype.

    A node stays channels-last if stock's GPU code takes it so. Otherwise it runs channels-first.
    """
    types = context.types(graph)

    def rebuild(node: Node, inputs: list[Ref]) -> Node | None:
        if not (layout := node.fallback_layout) or not node.operator:
            return None
        dtype = types[Ref(node)].dtype or "float32"
        if node.operator.has_kernels(dtype, context.on_gpu):
            return None
        if context.on_gpu and _stock_gpu_takes(last := _in_layout(node, inputs, layout), dtype):
            return last
        inner = _in_layout(node, inputs, Layout(layout.rank))
        inner.name += "_channels_first"
        return _moved(Ref(inner), node.name, layout.rank, last=True).node

    return graph.rebuilt(rebuild)


def _folded_axis(node: Node) -> int:
    """A BatchNorm's axis, if stock gives cuDNN all the axes before it as one batch axis, or 0."""
    rule = rule_for(node)
    if not isinstance(rule, BatchNormRule) or any(
        map(node.flag, ("use_global_stats", "cudnn_off"))
    ):
        return 0
    return axis if (axis := rule.channel_axis(node)) != 1 else 0


def folds_batch(graph: Graph) -> bool:
    return any(map(_folded_axis, graph.nodes))


def unfold_batch_norms(graph: Graph, context: Context) -> Graph:
    """Puts their channels second on a GPU: in inference cuDNN refuses a batch of over 65,535."""
    if not context.on_gpu:
        return graph
    types = context.types(graph)

    def rebuild(node: Node, inputs: list[Ref]) -> Node | list[Ref] | None:
        if not (axis := _folded_axis(node)):
            return None
        if not (rank := types[node.inputs[0]].rank):
            return node.replace(inputs, cudnn_off=True)
        if (axis := axis % rank) <= 1:
            return None
        order = (0, axis, *(other for other in range(1, rank) if other != axis))
        data = apply("transpose", f"{node.name}_data", inputs[0], axes=order)
        inner = node.replace([data, *inputs[1:]], axis=1)
        inner.name += "_channels_first"
        output = apply("transpose", node.name, Ref(inner), axes=inverse(order))
        return [output, Ref(inner, 1), Ref(inner, 2)]

    return graph.rebuilt(rebuild)
