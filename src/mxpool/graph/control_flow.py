"""Keeps planning off engine threads.

A graph that is hybridized with ``static_shape=True`` runs the bodies of `foreach`, `while_loop` and
`cond` on an engine thread, where pooling would need the GIL to plan, and a fork would deadlock.
Without that flag the bodies run on the caller's thread, and the memory is as static as before.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import mxnet as mx

from ..native.answers import OPERATORS


def _pools(graph: dict[str, Any]) -> bool:
    return any(node["op"] in OPERATORS for node in graph["nodes"]) or _pools_in_a_body(graph)


def _pools_in_a_body(graph: dict[str, Any]) -> bool:
    return any(_pools(body) for node in graph["nodes"] for body in node.get("subgraphs", ()))


def install() -> None:
    stock = mx.nd.CachedOp.__init__

    @functools.wraps(stock)
    def __init__(self: Any, sym: Any, flags: Any = ()) -> None:
        others = [(name, value) for name, value in flags if name != "static_shape"]
        unsafe = len(others) < len(flags) and _pools_in_a_body(json.loads(sym.tojson()))
        stock(self, sym, others if unsafe else flags)

    mx.nd.CachedOp.__init__ = __init__
