"""The rewrite: each node in turn is handed to its rule."""

from __future__ import annotations

import json
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mxpool.core.layout import Layout, Shape

from ..errors import GraphError
from ..ir import Graph, Node, Ref
from . import axes as ax
from .axes import Order
from .builder import Builder, NodeVisit, Tensor
from .inputs import Evidence, image_layout, input_names
from .options import COMPUTES_IN, SIDES, Goal
from .outputs import named_as_before
from .table import rule_for


@dataclass
class Variables:
    """What is known of a graph's variables beyond what the graph says."""

    #: The names of the inputs. The other variables are parameters.
    inputs: Sequence[str] | None = None
    #: Of an input, only the rank is used.
    shapes: Mapping[str, Shape | None] = field(default_factory=dict)


class AxisFlow:
    """The axes of a graph's tensors, and the graph rebuilt with them in other orders."""

    def __init__(self, symbol: Any, variables: Variables, named: Sequence[str] = ()) -> None:
        self.graph = graph = Graph.of(symbol, merge_variables=True)
        self.outputs: list[str] = symbol.list_outputs()
        self.inputs = list(input_names(graph) if variables.inputs is None else variables.inputs)
        if variables.inputs is None:
            unlisted = (node.name for node in graph.variables if node.name not in self.inputs)
            self.inputs += [name for name in unlisted if name in named]
        #: Of each variable.
        self.axes = dict.fromkeys(self.inputs, "")
        for node in graph.variables:
            axes = ax.of_shape(variables.shapes.get(node.name) or node.integers("__shape__"))
            self.axes[node.name] = axes.upper() if node.name in self.inputs else axes
        self._find_images()

    def _find_images(self) -> None:
        readers = self.graph.readers()
        sought = [node for node in self.graph.variables if node.name in self.inputs]
        builder: Builder | None = None
        # Strong evidence first. A round's images make others known, for inputs that meet them.
        while sought:
            found = self._surest_images(sought, readers, builder)
            if builder and not found:
                break
            for node, layout in found.items():
                self.axes[node.name] = ax.of_layout(layout)
                sought.remove(node)
            if sought:
                builder = self.run(last=False, orders={})
        #: A block's inputs that are images or not, depending on a rank that is not known.
        self.ambiguous = [
            node.name
            for node in sought
            if re.fullmatch(r"data\d+", node.name)
            and not self.axes[node.name]
            and image_layout(node, 0, True, readers, builder)
        ]

    def _surest_images(
        self,
        sought: Sequence[Node],
        readers: Mapping[Node, list[tuple[Node, int]]],
        known: Builder | None,
    ) -> dict[Node, Layout]:
        def images(least: Evidence) -> dict[Node, Layout]:
            found = {}
            for node in sought:
                is_main = len(self.inputs) == 1 or node.name == "data"
                rank = len(self.axes[node.name])
                if layout := image_layout(node, rank, is_main, readers, known, least):
                    found[node] = layout
            return found

        if (found := images(Evidence.OTHER_IMAGE)) or not known:
            return found
        # Inputs that are summed may be normalized along different axes, so some must wait.
        found = images(Evidence.NORMALIZATION)
        return {node: layout for node, layout in found.items() if not layout.channels_last} or found

    def run(self, last: bool, orders: Mapping[str, Order]) -> Builder:
        """Rewrite every node, given the order in which some variables arrive."""
        builder, outputs = Builder(self.graph, last), Counter[Node]()
        for ref in self.graph.refs():
            outputs[ref.node] = max(outputs[ref.node], ref.output + 1)
        for node in self.graph.nodes:
            if node.is_variable:
                axes, order = self.axes[node.name], orders.get(node.name, ())
                variable = _declared_in_order(node, axes, order)
                builder.define(node, [Tensor(Ref(variable), node.name, axes, order)])
            else:
                builder.define(
                    node, rule_for(node).rewrite(NodeVisit(builder, node, outputs[node]))
                )
        return builder


def _declared_in_order(variable: Node, axes: str, order: Order) -> Node:
    """The variable, describing an array in this order."""
    if not order:
        return variable
    shape = variable.integers("__shape__")
    if shape and len(shape) != len(order):
        raise GraphError(f"{variable} has shape {shape}, but is used with {len(order)} axes")
    return variable.replace(
        (),
        __shape__=tuple(shape[axis] for axis in order) if shape else None,
        __layout__=ax.layout_of(ax.permuted(axes, order)),
    )


class Rewritten(NamedTuple):
    symbol: Any
    #: The transposes that turn the old graph's inputs and outputs into the new one's.
    input_orders: list[Order]
    output_orders: list[Order]


def rewrite(symbol: Any, goal: Goal, variables: Variables | None = None) -> Rewritten:
    named = list(goal.input_layout) if isinstance(goal.input_layout, Mapping) else []
    flow = AxisFlow(symbol, variables or Variables(), named)
    for name in flow.ambiguous:
        if not goal.decides(name):
            raise GraphError(
                f"input {name!r} is broadcast against an image, and may be one or not; give "
                "input_layout a choice for each input, such as 'NHWC' or 'unchanged'"
            )
    before = [flow.axes[name] for name in flow.inputs]
    _warn_if_no_image(goal, flow.inputs, before)
    orders = {}
    for name, arranged in zip(
        flow.inputs, goal.arrange("input_layout", flow.inputs, before), strict=True
    ):
        flow.axes[name], orders[name] = arranged
    builder = flow.run(goal.last, orders)

    tensors = [builder[head] for head in flow.graph.heads]
    wanted = goal.arrange("output_layout", flow.outputs, [tensor.axes for tensor in tensors])
    heads = []
    for name, tensor, (axes, order) in zip(flow.outputs, tensors, wanted, strict=True):
        layout = ax.layout_of(ax.permuted(axes, order))
        reason = f"output {name!r} is {layout or 'not an image, so it is returned as it was'}"
        heads.append(builder.stored(replace(tensor, axes=axes), order, reason))
    graph = named_as_before(heads, flow.outputs, builder)
    for node in graph.nodes:
        if node.op in ("Convolution", "Deconvolution") and not goal.last:
            node.attrs.pop(COMPUTES_IN, None)
        elif node.op in ("Convolution", "Deconvolution") and goal.dtype:
            node.attrs[COMPUTES_IN] = goal.dtype
    if not goal.last:
        for node in graph.nodes:
            if any(inner.fallback_layout for inner in node.nested()):
                bodies = (channels_first_inside(body.symbol()) for body in graph.bodies(node))
                node.subgraphs = [json.loads(body.tojson(remove_amp_cast=False)) for body in bodies]
    input_orders = [orders[name] for name in flow.inputs]
    return Rewritten(graph.symbol(like=symbol), input_orders, [order for _, order in wanted])


def channels_first_inside(symbol: Any) -> Any:
    """With the same inputs and outputs, and no channels-last layer."""
    return rewrite(symbol, Goal(False, "unchanged", "unchanged")).symbol


def _warn_if_no_image(goal: Goal, names: Sequence[str], axes: Sequence[str]) -> None:
    may_be = [name for name, each in zip(names, axes, strict=True) if len(each) in (0, 3, 4, 5)]
    by_default = isinstance(goal.input_layout, str) and SIDES.get(goal.input_layout) == goal.last
    if may_be and by_default and not any(map(ax.layout_of, axes)):
        warnings.warn(
            f"no layer takes {' or '.join(map(repr, may_be))} as an image, so the order of the "
            "input's axes is unchanged; set input_layout to a layout such as 'NHWC', or to "
            "'unchanged'",
            stacklevel=2,
        )
