"""Replaces channels-last operators, and chains of them, by mxpool's fused ones for the CPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from mxpool.core import parsing
from mxpool.core.layout import LAYOUTS

from .inference import Facts
from .ir import Graph, Node, Ref
from .layout import axes as ax
from .layout.layers import channels_last_convolution

OPERATORS = (
    CONVOLUTION := "_contrib_FusedConvolution",
    BATCH_NORM := "_contrib_FusedBatchNorm",
    CONCAT := "_contrib_ConcatChannels",
    MOVE := "_contrib_MoveChannels",
)

#: Those of oneDNN's convolution, and of the fused operators that compute.
DTYPES = ("float32", "bfloat16")

_MOVES = {
    ax.moving_channels(layout, not layout.channels_last): "first"
    if layout.channels_last
    else "last"
    for layout in LAYOUTS.values()
}


@dataclass(frozen=True)
class _Chain:
    """``act(norm(conv(x)) + residual)``, as far as it has come."""

    op: str
    attrs: dict[str, object]
    inputs: list[Ref]

    def then(self, inputs: list[Ref], **attrs: object) -> _Chain:
        return replace(self, attrs={**self.attrs, **attrs}, inputs=self.inputs + inputs)

    def lacks(self, *stages: str) -> bool:
        return not self.attrs.keys() & stages


def _activation(node: Node) -> dict[str, object] | None:
    kind = node.attrs.get("act_type")
    if node.op in ("relu", "_npx_relu"):
        return {"act_type": "relu", "propagate_nan": True}
    if (node.op, kind) == ("Activation", "relu"):
        return {"act_type": "relu"}
    if node.op == "clip" and float(node.attrs["a_min"]) < float(node.attrs["a_max"]):
        return {"act_type": "clip", "a_min": node.attrs["a_min"], "a_max": node.attrs["a_max"]}
    if node.op == "LeakyReLU" and kind in (None, "leaky"):
        slope = node.attrs.get("slope", "0.25")
        return {"act_type": "leaky", "slope": slope} if float(slope) >= 0 else None
    return None


def _is_last_axis(node: Node, attribute: str, rank: int) -> bool:
    return rank >= 3 and node.get(attribute, parsing.integer, 1) in (-1, rank - 1)


class _Fuser:
    def __init__(self, graph: Graph, facts: Mapping[Node, Facts], addends: int) -> None:
        self.facts, self.addends = facts, addends
        refs = [*graph.heads, *(ref for node in graph.nodes for ref in node.inputs)]
        self.uses = Counter(ref.node for ref in refs)
        self.chains: dict[Node, _Chain] = {}

    def rebuild(self, node: Node, new: Callable[[Ref], Ref]) -> Node:
        inputs, (dtype, rank, has_source) = list(map(new, node.inputs)), self.facts[node]
        if dtype in DTYPES and (chain := self._chain(node, inputs, rank)):
            self.chains[node] = chain
            if len(chain.inputs) > len(inputs) or chain.op == BATCH_NORM:
                return Node(chain.op, node.name).but(chain.inputs, None, **chain.attrs)
        if dtype in DTYPES and node.op == "Concat" and _is_last_axis(node, "dim", rank):
            return node.but(inputs, CONCAT, dim=None)
        # Stock's transpose can also infer its input's rank and dtype from its output's.
        if node.op == "transpose" and has_source and (to := _MOVES.get(node.integers("axes"))):
            return node.but(inputs, MOVE, axes=None, to=to)
        return node.but(inputs)

    def _open(self, ref: Ref, *later_stages: str) -> _Chain | None:
        """The chain that gives `ref`, if nothing else reads that and a stage may still follow."""
        chain = self.chains.get(ref.node)
        return chain if chain and self.uses[ref.node] == 1 and chain.lacks(*later_stages) else None

    def _chain(self, node: Node, inputs: list[Ref], rank: int) -> _Chain | None:
        """The chain that ends in this node."""
        if node.op == "Convolution" and channels_last_convolution(node):
            return _Chain(CONVOLUTION, dict(node.attrs), inputs)
        if node.op == "BatchNorm":
            if node.flag("output_mean_var") or not _is_last_axis(node, "axis", rank):
                return None
            names = ("eps", "momentum", "fix_gamma", "use_global_stats")
            attrs: dict[str, object] = {name: node.attrs.get(name) for name in names}
            chain = self._open(node.inputs[0], "batch_norm", "add_residual", "act_type")
            if chain and chain.op == CONVOLUTION:
                return chain.then(inputs[1:], batch_norm=True, **attrs)
            return _Chain(BATCH_NORM, attrs, inputs)
        if node.op == "elemwise_add":
            for slot in range(self.addends):
                if chain := self._open(node.inputs[slot], "add_residual", "act_type"):
                    return chain.then([inputs[1 - slot]], add_residual=True)
        if (stage := _activation(node)) and (chain := self._open(node.inputs[0], "act_type")):
            return chain.then([], **stage)
        return None


def fuse(graph: Graph, facts: Mapping[Node, Facts]) -> Graph:
    """The same computation, with the same variables in the same order and the same outputs."""
    fused = graph.rebuilt(_Fuser(graph, facts, addends=2).rebuild)
    if fused.variables == graph.variables:
        return fused
    # A residual is a fused node's last input, so taking in a sum's second term can reorder them.
    return graph.rebuilt(_Fuser(graph, facts, addends=1).rebuild)
