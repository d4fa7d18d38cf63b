"""Keeps a rewritten graph's outputs apart, and under their old names.

Transposes cancel, so an output may have become another output, an input, or one of several that a
node gives. An executor takes only one head gradient for an array that is listed twice.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import Graph, Node, Ref, copied
from .builder import Builder

#: An output's name is its node's, and then this, unless the node has several.
_SUFFIX = "_output"


def named_as_before(heads: Sequence[Ref], names: Sequence[str], builder: Builder) -> Graph:
    """The graph that ends in `heads`, which stand for the old graph's outputs with these names."""
    old = builder.old
    current = Graph(heads, old.attrs).symbol().list_outputs()
    # A node that still gives an output under its old name must keep its own.
    kept = {head.node for head, now, name in zip(heads, current, names, strict=True) if now == name}
    renamed: dict[Node, str] = {}
    distinct: dict[tuple[Node, int], Ref] = {}
    for head, was, now, name in zip(heads, old.heads, current, names, strict=True):
        node, wanted = head.node, was.node.name
        renames = now != name and name == wanted + _SUFFIX
        can_rename = now == node.name + _SUFFIX and node not in kept and node not in renamed
        if (node, head.output) in distinct or (renames and not can_rename):
            head = copied(builder.fresh_name(f"{wanted}_copy"), head)
            renames = name == wanted + _SUFFIX
        if renames:
            renamed[head.node] = wanted
        distinct[head.node, head.output] = head
    graph, taken = Graph(distinct.values(), old.attrs), set(renamed.values())
    givers = {head.node for head in graph.heads}
    for node in graph.nodes:
        if node in renamed:
            node.name = renamed[node]
        elif node.name in taken and not node.is_variable and node not in givers:
            node.name = builder.fresh_name(f"{node.name}_inner")
    return graph
