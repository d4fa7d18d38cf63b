"""Arrays that do not arrive as a graph's layouts say: flat labels, and images in another layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import mxnet as mx

from mxpool.core.layout import LAYOUTS, Layout, Shape

from .errors import REFUSALS, cause_of
from .inference import infer
from .ir import Graph, Node, Ref
from .layout.axes import moving_channels
from .layout.losses import REGRESSIONS
from .layout.report import report
from .layout.rewrite import Variables
from .layout.site import REASON


def with_flat_labels(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """Without the transpose of any regression's label that turns out not to be an image.

    The rewrite takes a label of unknown rank for an image. One of another rank is as it always was.
    """
    labels = (node.inputs[1].node for node in graph.nodes if node.op in REGRESSIONS)
    flat = {
        node
        for node in labels
        if REASON in node.attrs
        and _rank(node.inputs[0], graph, shapes) not in (0, len(node.integers("axes")))
    }

    def rebuild(node: Node, new: Callable[[Ref], Ref]) -> Node | list[Ref]:
        return [new(node.inputs[0])] if node in flat else node.but(map(new, node.inputs))

    return graph.rebuilt(rebuild) if flat else graph


def _rank(ref: Ref, graph: Graph, shapes: Mapping[str, Shape]) -> int:
    if ref.node.is_variable:
        return len(shapes.get(ref.node.name, ()))
    return infer(Graph([ref], graph.attrs), shapes, {})[ref.node].rank


def _fits(graph: Graph, shapes: Mapping[str, Shape]) -> bool:
    try:
        infer(with_flat_labels(graph, shapes), shapes, {})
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
