"""Whether saved parameters have the shapes that a graph needs.

A saved graph does not give its inputs' shapes, and MXNet's inference needs them. So this follows
the number of channels alone, from the layers that set it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mxpool.core import parsing
from mxpool.core.layout import Shape

from .errors import GraphError
from .ir import Graph, Node
from .layout.channel_rules import ConvolutionRule, Windowed, declared_layout
from .layout.rules import Elementwise
from .layout.table import rule_for


class _Channels(NamedTuple):
    """How many channels a tensor has, and where. A length or a rank of 0 is not known."""

    length: int = 0
    axis: int = 0
    rank: int = 0

    def along(self, axis: int) -> int:
        return self.length if axis in (self.axis, self.axis - self.rank) else 0


def _number(node: Node, name: str, default: int = 0) -> int:
    return node.get(name, parsing.integer, default)


def _channels(node: Node, inputs: list[_Channels]) -> _Channels:
    """Of the node's first output."""
    rule, data = rule_for(node), inputs[0] if inputs else _Channels()
    if isinstance(rule, Windowed) and (layout := declared_layout(node, data.rank)):
        length = _number(node, "num_filter") or data.along(layout.channel_axis)
        return _Channels(length, layout.channel_axis, layout.rank + 2)
    if node.op == "FullyConnected" and node.flag("flatten", True):
        return _Channels(_number(node, "num_hidden"), 1, 2)
    if node.op == "Concat" and all(each.along(_number(node, "dim", 1)) for each in inputs):
        return data._replace(length=sum(each.length for each in inputs))
    keeps = type(rule) is Elementwise or node.op in ("BatchNorm", "Dropout", "LeakyReLU")
    return data if keeps else _Channels()


def _needed(node: Node, data: _Channels, given: list[Shape | None]) -> Iterator[Shape]:
    """The shapes of the inputs after the data, with 0 for any length, given the parameters'."""
    rule = rule_for(node)
    if isinstance(rule, ConvolutionRule) and (layout := declared_layout(node)):
        outer, inner = filters, _ = _number(node, "num_filter"), data.along(layout.channel_axis)
        if rule.transposed:
            outer, inner = inner, outer
        inner, kernel = inner // max(_number(node, "num_group", 1), 1), node.integers("kernel")
        yield (
            (outer, *kernel, inner) if node.is_channels_last("weight") else (outer, inner, *kernel)
        )
        yield (filters,)
    elif node.op == "FullyConnected":
        yield (_number(node, "num_hidden"), data.length if data.rank == 2 else 0)
        yield (_number(node, "num_hidden"),)
    elif node.op == "Embedding":
        yield (_number(node, "input_dim"), _number(node, "output_dim"))
    elif node.op in ("BatchNorm", "InstanceNorm", "LayerNorm"):
        is_last = node.op == "LayerNorm" or node.is_channels_last()
        length = data.along(_number(node, "axis", -1 if is_last else 1))
        yield from [(length or next((shape[0] for shape in given if shape), 0),)] * len(given)
    elif node.op == "LeakyReLU" and given and len(given[0] or ()) == 1 and given[0] != (1,):
        yield (data.along(1),)


def _check(name: str, shape: Shape | None, needed: Shape, reader: str) -> None:
    if shape is None or not needed:
        return
    if len(shape) != len(needed) or any(0 < n != m for n, m in zip(needed, shape, strict=True)):
        lengths = ", ".join(str(n) if n > 0 else "any" for n in needed)
        raise GraphError(f"{name} has shape {shape}, but {reader} needs ({lengths})")


def check_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    """Raise GraphError for the first parameter that cannot fit, whatever the inputs' shapes."""
    known: dict[Node, _Channels] = {}
    for node in graph.nodes:
        inputs = [_Channels() if ref.output else known[ref.node] for ref in node.inputs]
        known[node] = _channels(node, inputs)
        if node.is_variable:
            _check(node.name, shapes.get(node.name), node.integers("__shape__"), "the graph")
        elif inputs:
            sources = [ref.node for ref in node.inputs[1:]]
            given = [shapes.get(each.name) if each.is_variable else None for each in sources]
            for source, shape, needed in zip(
                sources, given, _needed(node, inputs[0], given), strict=False
            ):
                _check(source.name, shape, needed, str(node))
