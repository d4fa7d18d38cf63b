"""Arrays that do not match a graph's layouts: flat labels, and images in the other layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mxnet as mx

from mxpool.core.layout import LAYOUTS, Layout, Shape

from .context import Context
from .errors import REFUSALS, cause_of
from .ir import Graph, Node, Ref
from .layout.axes import moving_channels
from .layout.builder import is_inserted
from .layout.loss_rules import REGRESSIONS
from .layout.report import report
from .layout.rewrite import Variables


def _label_transposes(graph: Graph) -> list[Node]:
    labels = (node.inputs[1].node for node in graph.nodes if node.op in REGRESSIONS)
    return [node for node in labels if node.op == "transpose" and is_inserted(node)]


def transposes_labels(graph: Graph) -> bool:
    return bool(_label_transposes(graph))


def restore_flat_labels(graph: Graph, context: Context) -> Graph:
    """Removes the transpose of any regression's label that turns out not to be an image.

    The layout rewrite takes a label of unknown rank for an image, but a flat one is valid too.
    """

    def rank(ref: Ref) -> int:  # from its own sources, since inference fails at such a transpose
        return context.types(Graph([ref], graph.attrs))[ref].rank

    transposes = _label_transposes(graph)
    flat = {n for n in transposes if rank(n.inputs[0]) not in (0, len(n.integers("axes")))}
    return graph.rebuilt(lambda node, inputs: inputs if node in flat else None)


def _fits(graph: Graph, shapes: Mapping[str, Shape]) -> bool:
    context = Context(False, shapes, {})
    try:
        context.types(restore_flat_labels(graph, context))
    except REFUSALS:
        return False
    return True


def blame_layout(graph: Graph, shapes: Mapping[str, Shape], error: Any) -> None:
    """If the shapes would fit but for the layout of an image, raise an error that says so."""
    if _fits(graph, shapes):
        return
    try:
        layouts = report(graph.symbol(), Variables(shapes=shapes)).inputs
    except REFUSALS:
        return
    moved, faults = {}, {}
    for name, shape in shapes.items():
        layout = LAYOUTS.get(layouts.get(name) or "")
        if layout and len(shape) == layout.rank + 2:
            other = Layout(layout.rank, not layout.channels_last)
            order = moving_channels(other, layout.channels_last)
            moved[name] = tuple(shape[axis] for axis in order)
            faults[name] = (
                f"input {name!r} has shape {shape}, which fits as {other}, but the model takes it "
                f"as {layout}; transpose it by {order}"
            )
    for names in (*([name] for name in moved), list(moved)):
        if _fits(graph, {**shapes, **{name: moved[name] for name in names}}):
            causes = ". ".join(faults[name] for name in names)
            raise mx.MXNetError(f"{causes}. As it is: {cause_of(error)}") from None
