"""Turns each connected group of stock's elementwise and broadcast nodes into one formula."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

from mxpool.core import parsing
from mxpool.ops.elementwise import formula as f
from mxpool.ops.elementwise.operators import FusedElementwise
from mxpool.ops.elementwise.params import FLOAT_DTYPES

from .context import Types
from .ir import Graph, Node, Ref
from .layout.channel_rules import FOLDED

_BINARY = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
}
_NUMPY_NAMES = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "true_divide"}
_SCALAR_NAMES = {"add": "plus", "sub": "minus"}
_UNARY = "relu sigmoid tanh softsign exp sqrt square abs negative"

#: By operator, and by `act_type` where it has one. Braces hold the node's attributes.
FORMULAS = {
    **{name: f"{name}(x0)" for name in _UNARY.split()},
    **{f"_npx_{name}": f"{name}(x0)" for name in ("relu", "sigmoid")},
    **{f"Activation {name}": f"{name}(x0)" for name in ("sigmoid", "tanh", "softrelu", "softsign")},
    "Activation relu": "rectify(x0)",
    "LeakyReLU leaky": "prelu(x0, {slope})",
    "LeakyReLU elu": "elu(x0, {slope})",
    "clip": "clip(x0, {a_min}, {a_max})",
    "hard_sigmoid": "hard_sigmoid(x0, {alpha}, {beta})",
    "_rminus_scalar": "{scalar} - x0",
    "_rdiv_scalar": "{scalar} / x0",
}
for _name, _text in _BINARY.items():
    _same = f"_{_name}" if _name.endswith("imum") else f"elemwise_{_name}"
    FORMULAS[_same] = _text.format("x0", "x1")
    _numpy = _NUMPY_NAMES.get(_name, _name)
    for _op in (f"broadcast_{_name}", f"_npi_{_numpy}"):
        FORMULAS[_op] = _text.format("broadcast(x0)", "broadcast(x1)")
    for _op in (f"_{_SCALAR_NAMES.get(_name, _name)}_scalar", f"_npi_{_numpy}_scalar"):
        FORMULAS[_op] = _text.format("x0", "{scalar}")
_DEFAULTS = {"slope": "0.25", "alpha": "0.2", "beta": "0.5"}


class Expression(NamedTuple):
    formula: f.Formula
    operands: list[Ref]
    #: How many of stock's nodes it stands for.
    size: int = 1


def _group_of(node: Node, types: Types) -> Expression | None:
    """Of one node."""
    if FOLDED in node.attrs:  # a PReLU between reshapes
        x, slopes = node.inputs[1], node.inputs[0].node.inputs[1]
        return (
            Expression(f.parse("prelu(x0, x1)"), [x, slopes], 3)
            if types[slopes].rank == 1
            else None
        )
    kind = node.attrs.get("act_type", "leaky" * (node.op == "LeakyReLU"))
    if not (text := FORMULAS.get(f"{node.op} {kind}".strip())):
        return None
    attributes = _DEFAULTS | node.attrs
    # Stock's gradient for a negative slope, and its NaN for none, depend on whether oneDNN runs it.
    if node.op == "LeakyReLU" and not float(attributes["slope"]) > 0:
        return None
    if node.op == "clip" and not float(attributes["a_min"]) <= float(attributes["a_max"]):
        return None
    try:
        formula = f.parse(text.format_map(attributes))
    except parsing.Expected:  # such as a scalar that is NaN
        return None
    return _substituted(Expression(formula, node.inputs), None, None)


def _substituted(group: Expression, source: Node | None, inner: Expression | None) -> Expression:
    """With `inner` in the place of `source`, and each operand listed once, as it is read."""
    operands: list[Ref] = []

    def leaf(of: Expression) -> Callable[[f.Operand | float], f.Formula]:
        def replaced(term: f.Operand | float) -> f.Formula:
            if isinstance(term, float):
                return term
            if (ref := of.operands[term.number]).node is source and inner:
                return f.with_leaves(inner.formula, leaf(inner))
            if ref not in operands:
                operands.append(ref)
            return f.Operand(operands.index(ref))

        return replaced

    formula = f.with_leaves(group.formula, leaf(group))
    return Expression(formula, operands, group.size + (inner.size if inner else 0))


def _reads_as_stock(group: Expression, exposed: Container[Node]) -> bool:
    """Whether its gradient reads no array of the user's that the gradients of stock's nodes do not.

    The user may change such an array before the backward pass.
    """
    read: set[f.Formula] = set()
    for term in f.terms(group.formula):
        if isinstance(term, f.Apply) and term.function not in ("add", "subtract"):
            arrays = [f.without_broadcast(x) for x in term.arguments if not isinstance(x, float)]
            read.update(arrays if len(arrays) > 1 else ())
    needed = (n for n in f.needed_by_gradient(group.formula) if group.operands[n].node in exposed)
    return all(f.Operand(number) in read for number in needed)


def _groups(graph: Graph, types: Types, exposed: Container[Node]) -> dict[Node, Expression]:
    """By their last nodes, among those that compute on what mxpool's operators have written.

    A node joins the group that alone reads it, unless that would compute it again for every value
    that it is broadcast to.
    """
    ours = graph.downstream(node for node in graph.nodes if node.operator)
    groups: dict[Node, Expression] = {}
    readers: dict[Node, set[Node | None]] = {ref.node: {None} for ref in graph.heads}
    for node in reversed(graph.nodes):
        if node not in readers:
            continue
        group, owner, own = _group_of(node, types) if node in ours else None, node, types[Ref(node)]
        floats = group and all(types[x].dtype == own.dtype in FLOAT_DTYPES for x in group.operands)
        if group and floats and _reads_as_stock(group, exposed):
            reader = next(iter(readers[node])) if len(readers[node]) == 1 else None
            if reader in groups and types[Ref(reader)].lengths == own.lengths:
                joined = _substituted(groups[reader], node, group)
                if f.is_small(joined.formula) and _reads_as_stock(joined, exposed):
                    owner, group = reader, joined
            groups[owner] = group
        for ref in groups[owner].operands if owner in groups else node.inputs:
            readers.setdefault(ref.node, set()).add(owner)
    return groups


def fuse_formulas(graph: Graph, types: Types, exposed: Container[Node], every: bool) -> Graph:
    """Unless `every` group is wanted, a lone node that broadcasts nothing stays stock's.

    `exposed` are the nodes whose arrays the user has, if there is a gradient.
    """
    groups, made = _groups(graph, types, exposed), dict[Ref, Ref]()

    def rebuild(node: Node, inputs: list[Ref]) -> Node | None:
        made.update(zip(node.inputs, inputs, strict=True))
        if not (group := groups.get(node)):
            return None
        if not every and group.size == 1 and "broadcast" not in repr(group.formula):
            return None
        operands = [made[ref] for ref in group.operands]
        return Node(FusedElementwise.name, node.name, {"formula": repr(group.formula)}, operands)

    return graph.rebuilt(rebuild)
