"""The pass that makes each run of mxpool's nodes one node, if the graph is never differentiated."""

from __future__ import annotations

from collections.abc import Iterator

from mxpool.core.parameters import visible
from mxpool.ops.subgraph import body
from mxpool.ops.subgraph.operators import NAME

from .context import Context, Types
from .ir import Graph, Node, Ref


def partition(graph: Graph, context: Context) -> Graph:
    """With the same variables in the same order, in which MXNet's callers pass their arrays."""
    if not (context.forward_passes and context.may_fuse):
        return graph
    types = context.types(graph)
    runs = [run for run in _runs(graph, types) if len(run) > 1]
    result = _replaced(graph, runs, types) if runs else graph
    return result if result.variables == graph.variables else graph


def _outputs(node: Node) -> list[Ref]:
    operator = node.operator
    assert operator
    count = len(operator.signature(operator.params.parse(visible(node.attrs))).outputs)
    return [Ref(node, output) for output in range(count)]


def _runs(graph: Graph, types: Types) -> Iterator[list[Node]]:
    """Nodes that follow one another in the graph's order, but for those of stock's between them.

    Stock's nodes that read a run are *put off* until after it. So it ends before a node that needs
    one of those, and after one of those that reads anything else, or variables might move.
    """
    run: list[Node] = []
    waiting: set[Node] = set()  # the run, and what is put off
    for node in graph.nodes:
        sources = [ref.node for ref in node.inputs]
        if node.operator and all(types[ref].dtype for ref in (*node.inputs, *_outputs(node))):
            if any(each in waiting and not each.operator for each in sources):
                yield run
                run, waiting = [], set()
            run.append(node)
            waiting.add(node)
        elif not waiting.isdisjoint(sources):
            waiting.add(node)
            if node.operator or not waiting.issuperset(sources):
                yield run
                run, waiting = [], set()
    yield run


def _replaced(graph: Graph, runs: list[list[Node]], types: Types) -> Graph:
    run_of = {node: number for number, run in enumerate(runs) for node in run}
    needed = {ref[:2] for ref in graph.heads}
    for node in graph.nodes:
        needed |= {ref[:2] for ref in node.inputs if run_of.get(ref.node) != run_of.get(node)}
    order = {node: number for number, node in enumerate(graph.nodes)}
    fused: list[Node] = []
    results: dict[tuple[Node, int], Ref] = {}
    for number, run in enumerate(runs):
        read = {
            ref[:2]: ref for node in run for ref in node.inputs if run_of.get(ref.node) != number
        }
        inputs = sorted(read.values(), key=lambda ref: order[ref.node])
        written = [ref for node in run for ref in _outputs(node)]
        tensors = {ref[:2]: index for index, ref in enumerate((*inputs, *written))}
        outputs = [ref[:2] for ref in written if ref[:2] in needed]
        members = [
            body.Written(
                node.op, node.name, visible(node.attrs), [tensors[r[:2]] for r in node.inputs]
            )
            for node in run
        ]
        dtypes = [types[ref].dtype for ref in (*inputs, *written)]
        text = body.text_of(members, [tensors[each] for each in outputs], dtypes)
        fused.append(Node(NAME, run[-1].name, {"body": text}, inputs))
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
