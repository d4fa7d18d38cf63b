"""Keeps planning off engine threads.

A graph that is hybridized with ``static_shape=True`` runs the bodies of `foreach`, `while_loop` and
`cond` on an engine thread, where mxpool's operators would need the GIL to plan, and a fork would
deadlock. Without that flag the bodies run on the caller's thread, and the memory is as static as
before.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mxpool.ops.registry import operator_for

from .ir import Graph


def _plans(body: dict[str, Any]) -> bool:
    return any(
        operator_for(node["op"], node.get("attrs", {}))
        or any(map(_plans, node.get("subgraphs", ())))
        for node in body["nodes"]
    )


def safe_flags(graph: Graph, flags: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A CachedOp's flags, less ``static_shape`` if a body has an operator of mxpool's."""
    unsafe = any(_plans(body) for node in graph.nodes for body in node.subgraphs)
    return [(name, value) for name, value in flags if not (unsafe and name == "static_shape")]
