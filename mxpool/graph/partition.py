"""The pass that makes each run of mxpool's nodes one node, if the graph is never differentiated."""

from __future__ import annotations

import os
from collections.abc import Container, Iterator

from mxpool.core.errors import OperatorError
from mxpool.core.parameters import visible
from mxpool.ops.subgraph import body
from mxpool.ops.subgraph.operators import FusedSubgraph
from mxpool.ops.subgraph.views import VIEWS
from mxpool.ops.use import infer_dtypes

from .context import Context, Types
from .ir import Graph, Node, Ref


def partition(graph: Graph, context: Context) -> Graph:
    """With the same variables in the same order, in which MXNet's callers pass their arrays."""
    by_layer = os.environ.get("MXPOOL_FUSION") == "layers"  # so that the profiler lists each
    if by_layer or not (context.forward_passes and context.may_fuse):
        return graph
    types = context.types(graph)
    outputs = {node: found for node in graph.nodes if (found := _outputs(node, types))}
    runs = [run for run in _runs(graph, outputs) if len(run) > 1]
    result = _replaced(graph, runs, outputs, types) if runs else graph
    return result if result.keeps_order_of(graph) else graph


def _outputs(node: Node, types: Types) -> dict[Ref, str]:
    """Each with its dtype, if the node can be a member."""
    view = VIEWS.get(node.op) if node in types.anchored else None
    if not (operator := node.operator or view):
        return {}
    try:
        params = operator.params.parse(visible(node.attrs))
    except OperatorError:  # one of stock's that a view does not have
        return {}
    if view and not view.takes(params, types[node.inputs[0]].rank):
        return {}
    signature, given = operator.signature(params), [types[ref].dtype for ref in node.inputs]
    if not all(given):
        return {}
    dtypes = infer_dtypes(signature, dict(zip(signature.inputs, given, strict=True)))
    return {Ref(node, number): dtypes[name] for number, name in enumerate(signature.outputs)}


def _runs(graph: Graph, members: Container[Node]) -> Iterator[list[Node]]:
    """Nodes that follow one another in the graph's order, but for those of stock's between them.

    Stock's nodes that read a run are *put off* until after it. So it ends before a node that needs
    one of those, and after one of those that reads anything else, or variables might move. A view
    joins only the run that it reads.
    """
    run: list[Node] = []
    inside: set[Node] = set()
    put_off: set[Node] = set()
    for node in graph.nodes:
        sources = {ref.node for ref in node.inputs}
        joins = node in members and bool(node.operator or sources <= inside)
        reads = not (sources.isdisjoint(inside) and sources.isdisjoint(put_off))
        needs_put_off = not sources.isdisjoint(put_off)
        reads_more = reads and bool(sources - inside - put_off)
        if needs_put_off if joins else reads_more:
            yield run
            run, inside, put_off, reads = [], set(), set(), False
        if joins:
            run.append(node)
            inside.add(node)
        elif reads:
            put_off.add(node)
    yield run


def _replaced(
    graph: Graph, runs: list[list[Node]], made: dict[Node, dict[Ref, str]], types: Types
) -> Graph:
    run_of = {node: number for number, run in enumerate(runs) for node in run}
    needed = {ref[:2] for ref in graph.heads}
    for node in graph.nodes:
        needed |= {ref[:2] for ref in node.inputs if run_of.get(ref.node) != run_of.get(node)}
    order = {node: number for number, node in enumerate(graph.nodes)}
    first_readers = {ref.node: node for node in reversed(graph.nodes) for ref in node.inputs}
    readers = {
        k: order[node] for k, node in first_readers.items() if k.is_variable and node in made
    }
    fused: list[Node] = []
    results: dict[tuple[Node, int], Ref] = {}
    for number, run in enumerate(runs):
        read = {
            ref[:2]: ref for node in run for ref in node.inputs if run_of.get(ref.node) != number
        }
        # A variable that comes before this run but is first read after it keeps its place, unread.
        early = (
            Ref(each) for each, reader in readers.items() if order[each] < order[run[-1]] < reader
        )
        read |= {ref[:2]: ref for ref in early}
        inputs = sorted(read.values(), key=lambda ref: order[ref.node])
        written = {ref: dtype for node in run for ref, dtype in made[node].items()}
        tensors = {ref[:2]: index for index, ref in enumerate((*inputs, *written))}
        outputs = [ref[:2] for ref in written if ref[:2] in needed]
        members = [
            body.Written(
                node.op, node.name, visible(node.attrs), [tensors[r[:2]] for r in node.inputs]
            )
            for node in run
        ]
        dtypes = [types[ref].dtype for ref in inputs] + list(written.values())
        text = body.text_of(members, [tensors[each] for each in outputs], dtypes)
        fused.append(Node(FusedSubgraph.name, run[-1].name, {"body": text}, inputs))
        results |= {each: Ref(fused[-1], index) for index, each in enumerate(outputs)}
    # A node may read a run before its last member, so all are made first and then connected.
    copies = {
        node: node.replace(node.inputs)
        for node in graph.nodes
        if node.inputs and node not in run_of
    }

    def new(ref: Ref) -> Ref:
        return results.get(ref[:2]) or ref._replace(node=copies.get(ref.node, ref.node))

    for node in (*fused, *copies.values()):
        node.inputs = list(map(new, node.inputs))
    return Graph(map(new, graph.heads), graph.attrs)
