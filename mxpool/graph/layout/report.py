"""The layouts at a graph's ends, and the transposes inside it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ir import Node
from . import axes as ax
from .builder import REASON, Builder
from .channel_rules import declared_layout
from .rewrite import AxisFlow, Variables
from .shape_rules import TRANSPOSES
from .table import LAYERS, rule_for


class Transposition(NamedTuple):
    name: str
    #: The node whose output is transposed.
    source: str
    #: The operators that read the result. There is none if it is only an output of the graph.
    readers: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class LayoutReport:
    """A layout is None for a tensor that is not known to be an image."""

    inputs: dict[str, str | None]
    outputs: dict[str, str | None]
    #: Of each convolution and pooling, also in the bodies of loops and of fused operators.
    layers: dict[str, str | None]
    #: Those that move data, other than a parameter's.
    transposes: list[Transposition]

    def __str__(self) -> str:
        lines = [
            f"{kind} {name}: {layout or 'not an image'}"
            for kind, layouts in (("input", self.inputs), ("output", self.outputs))
            for name, layout in layouts.items()
        ]
        last = sum((layout or "").endswith("C") for layout in self.layers.values())
        lines.append(f"channels-last convolutions and poolings: {last} of {len(self.layers)}")
        lines.append(f"transposes: {len(self.transposes)}")
        lines += [f"  after {each.source}: {each.reason}" for each in self.transposes]
        return "\n".join(lines)


def _moves_data(transpose: Node, tensors: Builder) -> bool:
    axes = tensors[transpose.inputs[0]].axes
    order = rule_for(transpose).reorders(transpose, len(axes))
    return not (axes and order and ax.keeps_memory(axes, order))


def report(symbol: Any, variables: Variables | None = None) -> LayoutReport:
    flow = AxisFlow(symbol, variables or Variables())
    graph, tensors = flow.graph, flow.run(last=False, orders={})
    readers = graph.readers()

    def named(layout: object) -> str | None:
        return str(layout) if layout else None

    layers: dict[str, str | None] = {}
    transposes = []
    varying = graph.downstream(node for node in graph.variables if node.name in flow.inputs)
    for node in graph.nodes:
        for layer in (each for each in (node, *node.nested()) if LAYERS.fullmatch(each.op)):
            name, rank = layer.name, len(tensors[node.inputs[0]].axes) if layer is node else 0
            while name in layers:  # MXNet does not make names unique
                name += "_"
            layers[name] = named(declared_layout(layer, rank))
        if node in varying and node.op in TRANSPOSES and _moves_data(node, tensors):
            ops = tuple(reader.op for reader, _ in readers[node])
            reason = node.attrs.get(REASON, "the model itself transposes it")
            transposes.append(Transposition(node.name, node.inputs[0].node.name, ops, reason))
    outputs = zip(flow.outputs, graph.heads, strict=True)
    return LayoutReport(
        {name: named(ax.layout_of(flow.axes[name])) for name in flow.inputs},
        {name: named(ax.layout_of(tensors[head].axes)) for name, head in outputs},
        layers,
        transposes,
    )
