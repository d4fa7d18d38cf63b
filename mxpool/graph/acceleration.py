"""The pass that makes a channels-first graph channels-last inside, and changes nothing outside.

It runs only after `mxpool.accelerate()`. It never fails: a graph that it cannot take, or would
slow down, stays as it is, and the report says why.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from mxpool.core.layout import Shape
from mxpool.core.routine import Pass
from mxpool.ops.convolution.operators import Convolution, Deconvolution

from . import estimates, precision
from .context import Context, Types
from .errors import REFUSALS, cause_of
from .ir import Graph, Node, Ref
from .layout.options import Goal
from .layout.rewrite import Variables, rewrite
from .layout.table import KEEPS_ORDER

Result = TypeVar("Result")

enabled = False
#: What convolutions compute in.
dtype = "float32"

_CONVOLUTIONS = (Convolution.name, Deconvolution.name)
#: What `optimize_for(backend="MKLDNN")` makes of a convolution and the nodes after it.
_PARTITION = "_sg_mkldnn_conv"


class Outcome(NamedTuple):
    """What became of one graph."""

    outputs: tuple[str, ...]
    accelerated: bool
    #: Why it runs as on stock, or else what it now consists of.
    reason: str

    def __str__(self) -> str:
        more = f" and {len(self.outputs) - 1} more" * (len(self.outputs) > 1)
        how = "channels-last" if self.accelerated else "as on stock"
        return f"{self.outputs[0]}{more}: {how}; {self.reason}"


#: The latest ones, oldest first.
outcomes: deque[Outcome] = deque(maxlen=1000)


def record(graph: Graph, accelerated: bool, reason: str) -> None:
    outcome = Outcome(tuple(head.node.name for head in graph.heads), accelerated, reason)
    if outcome not in list(outcomes):
        outcomes.append(outcome)


def or_as_on_stock(
    graph: Graph, accelerated: Callable[[], Result], plain: Callable[[], Result]
) -> Result:
    """Some inputs may fit only the original. Then they get stock's result, or stock's error."""
    try:
        return accelerated()
    except RuntimeError as error:  # simple_bind's, and the base of MXNetError
        cause = cause_of(error)
    result = plain()
    record(graph, False, f"for some inputs: {cause}")
    return result


class _Declined(Exception):
    pass


def may_accelerate(graph: Graph) -> bool:
    nodes = (each for node in graph.nodes for each in (node, *node.nested()))
    return enabled and any(node.op in _CONVOLUTIONS and not node.operator for node in nodes)


def accelerate(graph: Graph, context: Context) -> Graph:
    try:
        rewritten = _rewritten(graph, context)
        summary = _weighed(context.types(rewritten))
    except _Declined as reason:
        record(graph, False, str(reason))
        return graph
    except REFUSALS as error:
        record(graph, False, f"it cannot be rewritten: {cause_of(error)}")
        return graph
    context.notes.append(summary)
    return rewritten


def _rewritten(graph: Graph, context: Context) -> Graph:
    if context.on_gpu:
        raise _Declined("it is on a GPU")
    if not context.fuse:
        raise _Declined("a monitor, an operator hook or group2ctx needs each of its own nodes")
    if any("quantize" in node.op or node.flag("quantized") for node in graph.nodes):
        raise _Declined("it is quantized")
    if not context.forward_passes and any(node.op == _PARTITION for node in graph.nodes):
        raise _Declined("it is partitioned for inference, but its gradient may be asked for")
    prepared = precision.replace_amp_casts(graph, context)
    prepared = prepared.rebuilt(lambda node, inputs: _inlined(graph, node, inputs))
    prepared = prepared.rebuilt(partial(_keeping_random_order, context))
    # With no variable named as an input, none is looked for: each keeps its order in any case.
    variables = Variables([], _ranks_only(graph, context))
    symbol = rewrite(prepared.symbol(), Goal(True, "unchanged", "unchanged"), variables).symbol
    rewritten = Graph.of(symbol)
    if [node.name for node in rewritten.variables] != [node.name for node in graph.variables]:
        raise _Declined("two of its variables have one name, or they would change places")
    return rewritten


def _inlined(graph: Graph, node: Node, inputs: list[Ref]) -> list[Ref] | None:
    """The nodes that stock has fused, which use the moving statistics in any mode."""
    if node.op != _PARTITION:
        return None
    (body,) = graph.bodies(node)
    arguments = dict(zip(body.variables, inputs, strict=True))

    def rebuild(inner: Node, operands: list[Ref]) -> Node | list[Ref]:
        if inner.is_variable:
            return [arguments[inner]]
        return inner.replace(operands, use_global_stats=inner.op == "BatchNorm" or None)

    (output,) = body.rebuilt(rebuild).heads
    output.node.name = node.name
    return [output]


def _keeping_random_order(context: Context, node: Node, inputs: list[Ref]) -> Node | None:
    """Random numbers are dealt out in memory order, and a seed must give stock's."""
    may_train = context.forward_passes != (Pass.INFER,)
    drops = node.op == "Dropout" and (may_train or node.attrs.get("mode") == "always")
    if drops or (node.op == "LeakyReLU" and node.attrs.get("act_type") == "rrelu"):
        return node.replace(inputs, None, **{KEEPS_ORDER: True})
    return None


def _ranks_only(graph: Graph, context: Context) -> dict[str, Shape]:
    """Each variable's shape, without the lengths of 1 that the rewrite would rely on."""

    def rank(node: Node) -> int:
        given = context.shapes.get(node.name)
        return len(given) if given else context.types(graph)[Ref(node)].rank

    return {node.name: (2,) * rank(node) for node in graph.variables}


def _weighed(types: Types) -> str:
    """A summary of the rewritten graph, if it promises to be quicker at the present sizes."""
    nodes = types.graph.nodes
    if not (convolutions := [node for node in nodes if node.op in _CONVOLUTIONS]):
        raise _Declined("its convolutions are in the body of a loop or a branch")
    for node in convolutions:
        if (found := types[Ref(node)].dtype) not in ("float32", ""):
            raise _Declined(f"{node} is {found}")
    transposes = sum(node.op == "transpose" for node in nodes)
    if not estimates.pays(types):
        raise _Declined(f"it would be no quicker, with its transposes: {transposes}")
    return f"convolutions: {len(convolutions)}, transposes: {transposes}"
