"""Calls a fitted graph's first subgraph as an imperative operator, and not through a CachedOp.

A CachedOp handles each of its inputs many times in a call. For a small network's parameters that
takes a third as long as its layers do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import mxnet as mx

from mxpool.core import parsing
from mxpool.native import invoke
from mxpool.ops.subgraph.operators import FusedSubgraph

from .ir import Graph, Node, Ref

Flags = Sequence[tuple[str, Any]]
_handle = attrgetter("handle")


def compiled(
    graph: Graph, flags: Flags, stock: Callable[[Graph, Flags], Any], is_numpy: bool
) -> Callable[..., Any]:
    """A function of the variables' arrays, which has `stock` compile whatever else there is."""
    leading = (node for node in graph.nodes if node.op == FusedSubgraph.name)
    first = next((x for x in leading if all(ref.node.is_variable for ref in x.inputs)), None)
    if first is None:
        return stock(graph, flags)  # type: ignore[no-any-return]
    # The subgraph's outputs are numbered after the variables.
    numbers = {node: number for number, node in enumerate(graph.variables)}
    count = 1 + max(ref.output for ref in graph.refs() if ref.node is first)
    outputs = [Node("null", f"{first.name}_result{number}") for number in range(count)]
    read = [numbers[ref.node] for ref in first.inputs]
    call = invoke.caller(first.op, first.op, first.attrs)
    array = mx.np.ndarray if is_numpy else mx.nd.NDArray

    def subgraph(*args: Any) -> Any:
        return call(b"".join(map(_handle, map(args.__getitem__, read))), len(read), array)

    if graph.heads == [Ref(first, number) for number in range(count)]:
        return subgraph
    rest = graph.rebuilt(lambda node, _: list(map(Ref, outputs)) if node is first else None)
    given = len(numbers)
    numbers |= {node: given + number for number, node in enumerate(outputs)}
    order = [numbers[node] for node in rest.variables]
    finish = stock(rest, _renumbered(flags, order))

    def whole(*args: Any) -> Any:
        results = subgraph(*args)
        args += (results,) if count == 1 else tuple(results)
        return finish(*map(args.__getitem__, order))

    return whole


def _renumbered(flags: Flags, order: Sequence[int]) -> Flags:
    """For a graph whose inputs had these numbers. Those that were no parameters are its data."""
    given = dict(flags)
    if "data_indices" not in given:
        return flags
    parameters = set(parsing.integers(given.get("param_indices") or ()))
    given["data_indices"] = [n for n, old in enumerate(order) if old not in parameters]
    given["param_indices"] = [n for n, old in enumerate(order) if old in parameters]
    return list(given.items())
