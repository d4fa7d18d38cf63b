"""The pass that replaces chains of a channels-last graph's nodes by the CPU's fused operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from mxpool.core.parameters import visible
from mxpool.ops.elementwise import formula as f
from mxpool.ops.elementwise.operators import FusedElementwise
from mxpool.ops.registry import OPERATORS

from . import patterns, precision
from .context import Context
from .formulas import fuse_formulas
from .ir import Graph, Node, Ref
from .layout.builder import is_inserted
from .patterns import Candidate, Pattern


def may_fuse(graph: Graph) -> bool:
    """A channels-first graph is left to stock's own fusion, unless the rewrite transposes it."""
    first_stages = {op for pattern in patterns.PATTERNS if pattern.starts for op in pattern.ops}
    is_ours = graph.is_channels_last or any(map(is_inserted, graph.nodes))
    return is_ours and any(node.op in first_stages for node in graph.nodes)


def fuse(graph: Graph, context: Context) -> Graph:
    """The same computation, with the same variables in the same order and the same outputs."""
    if not context.may_fuse:
        return graph
    graph = _in_order(graph, context, _fused)
    every = bool(context.forward_passes or precision.asked(graph, context))
    fused = fuse_formulas(graph, context.types(graph), _exposed(graph, context), every)
    return context.with_same_types(graph, fused)


def _exposed(graph: Graph, context: Context) -> set[Node]:
    """The nodes whose arrays the user may change between a forward pass and its gradient."""
    return set() if context.forward_passes else {*graph.variables, *(x.node for x in graph.heads)}


def inline_formulas(graph: Graph, context: Context) -> Graph:
    """Makes a formula the last stage of the convolution that it reads, if there is no gradient."""
    if not (context.forward_passes and context.may_fuse):
        return graph
    return _in_order(graph, context, _with_tails)


def _in_order(
    graph: Graph, context: Context, run: Callable[[Graph, Context, bool], Graph]
) -> Graph:
    """A chain's inputs come first in its fused node, which may disturb the graph's order unless the
    chain was a stage's first input.
    """
    fused = run(graph, context, True)
    if not fused.keeps_order_of(graph):
        fused = run(graph, context, False)
    return context.with_same_types(graph, fused)


def _fused(graph: Graph, context: Context, any_slot: bool) -> Graph:
    types, exposed = context.types(graph), _exposed(graph, context)
    uses = Counter(ref.node for ref in graph.refs())
    #: For each node that ends a chain: its stage, and the fused node that computes it.
    chains: dict[Node, tuple[str, Node]] = {}
    rows: dict[str, list[Pattern]] = {}
    for pattern in patterns.PATTERNS:
        for op in pattern.ops:
            rows.setdefault(op, []).append(pattern)

    def joined(pattern: Pattern, node: Node, inputs: list[Ref]) -> Node | None:
        """The fused node, with this node's inputs but not yet its attributes."""
        if pattern.starts:
            if not OPERATORS[pattern.starts].has_kernels(types[Ref(node)].dtype, on_gpu=False):
                return None
            return node.replace(inputs, pattern.starts, **dict.fromkeys(visible(node.attrs)))
        for slot in pattern.slots:
            source = node.inputs[slot].node
            if source in chains and uses[source] == 1 and (any_slot or slot == 0):
                stage, chain = chains[source]
                # The gradient of an activation reads the residual again, where stock's does not.
                residual = source.inputs if stage == "residual" else ()
                read = {ref.node for ref in chain.inputs[:1]}
                if any(ref.node in exposed and ref.node not in read for ref in residual):
                    continue
                if stage in pattern.after:
                    others = inputs[:slot] + inputs[slot + 1 :]
                    return Node(chain.op, node.name, chain.attrs, chain.inputs + others)
        return None

    def rebuild(node: Node, inputs: list[Ref]) -> Node | None:
        for pattern in rows.get(node.op, ()):
            if not (fused := joined(pattern, node, inputs)):
                continue
            operands = [types[ref] for ref in node.inputs]
            if pattern.when(Candidate(node, operands, types[Ref(node)], node in types.anchored)):
                kept = {name: node.attrs.get(name) for name in pattern.keeps}
                fused = fused.replace(fused.inputs, None, **kept, **pattern.sets or {})
                chains[node] = pattern.stage, fused
                return fused if pattern.alone else None
        return None

    return graph.rebuilt(rebuild)


def _with_tails(graph: Graph, context: Context, any_slot: bool) -> Graph:
    types, uses = context.types(graph), Counter(ref.node for ref in graph.refs())

    def rebuild(node: Node, inputs: list[Ref]) -> Node | None:
        if node.op != FusedElementwise.name:
            return None
        for slot, ref in enumerate(node.inputs if any_slot else node.inputs[:1]):
            source = inputs[slot].node
            op = patterns.FUSED_CONVOLUTIONS.get(source.op) if source.operator else None
            fits = types[ref].dtype in FusedElementwise.cpu_dtypes and uses[ref.node] == 1
            if op and fits and "formula" not in source.attrs:
                order = [slot, *(other for other in range(len(inputs)) if other != slot)]
                renamed = [f.Operand(order.index(number)) for number in range(len(inputs))]
                dtypes = [
                    types[each].dtype for each in (*(node.inputs[n] for n in order), Ref(node))
                ]
                formula = f.applied(f.parse(node.attrs["formula"]), renamed)
                operands = source.inputs + [inputs[number] for number in order[1:]]
                fused = source.replace(operands, op, formula=repr(formula), dtypes=" ".join(dtypes))
                return Node(op, node.name, fused.attrs, operands)
        return None

    return graph.rebuilt(rebuild)
