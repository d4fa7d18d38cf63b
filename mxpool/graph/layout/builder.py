"""What a rule works with: the tensors of the old graph, and where the new graph keeps them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import GraphError
from ..ir import Graph, Node, Ref, apply, copied
from . import axes as ax
from .axes import Order

#: The order by which a node transposes, on each that the rewrite inserts. One that moves no data
#: is a Reshape.
AXES = "__axes__"
#: Why a transpose was inserted, for `layout_report`.
REASON = "__reason__"


def is_inserted(node: Node) -> bool:
    """Whether it is a transpose of the rewrite's, and not the model's own.

    Graphs saved by mxpool 0.2 have `AXES` on a Reshape only, so there `REASON` is the only mark.
    """
    return AXES in node.attrs or REASON in node.attrs


@dataclass(frozen=True)
class Tensor:
    """A tensor of the old graph. In the new one, `ref` holds it transposed by `order`."""

    ref: Ref
    #: Of the node that made it in the old graph.
    name: str
    axes: str = ""
    order: Order = ()

    def stored_at(self, axis: int) -> int:
        return self.order.index(axis) if self.order else axis

    def transposed(self, order: Order) -> Tensor:
        """The same array, seen as this tensor's transpose."""
        back = ax.inverse(order)
        stored = [back[axis] for axis in ax.spelled_out(self.order, len(order))]
        axes = ax.permuted(self.axes or "X" * len(order), order)
        return replace(self, axes=axes, order=ax.simplified(stored))


class Builder:
    """The new graph so far. A transpose is made only when something reads it, and only once."""

    def __init__(self, old: Graph, last: bool) -> None:
        self.old, self.last = old, last
        self.readers = old.readers()
        self._copies: dict[Ref, Ref] = {}
        self._tensors: dict[Node, list[Tensor]] = {}
        self._moves: dict[tuple[Ref, Order], Ref] = {}
        self._names = {node.name for node in old.nodes}

    def define(self, node: Node, outputs: list[Tensor]) -> None:
        self._tensors[node] = outputs

    def __getitem__(self, ref: Ref) -> Tensor:
        outputs = self._tensors[ref.node]
        if ref.output >= len(outputs):  # such as BatchNorm's mean, which has no layout
            return Tensor(Ref(outputs[0].ref.node, ref.output), ref.node.name)
        tensor = outputs[ref.output]
        return replace(tensor, ref=tensor.ref._replace(version=ref.version))

    def fresh_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def copy(self, tensor: Tensor) -> Ref:
        """A copy of its array, which a reader that needs a transpose does without."""
        copy = copied(self.fresh_name(f"{tensor.name}_copy"), tensor.ref)
        self._copies[copy] = tensor.ref
        return copy

    def stored(self, tensor: Tensor, order: Order, reason: str | None) -> Ref:
        """The array that holds `tensor` in this order. With no reason, the model transposes it."""
        if order == tensor.order:
            return tensor.ref
        rank = len(order or tensor.order)
        axes = tensor.axes or "X" * rank
        if len(axes) != rank:
            raise GraphError(f"{tensor.name!r} has {len(axes)} axes, but {reason} with {rank}")
        step = tuple(map(tensor.stored_at, ax.spelled_out(order, rank)))
        if (tensor.ref, step) not in self._moves:
            why = reason if order or ax.is_spatial(axes) else None  # None: the model's own
            name = self.fresh_name(f"{tensor.name}_transposed")
            before = ax.permuted(axes, tensor.order)
            source = self._copies.get(tensor.ref, tensor.ref)
            self._moves[tensor.ref, step] = _transpose(name, source, before, step, why)
        return self._moves[tensor.ref, step]


def _transpose(name: str, ref: Ref, axes: str, step: Order, reason: str | None) -> Ref:
    after = ax.permuted(axes, step)
    shape = [1 if letter.islower() else -1 for letter in after]
    if step[0] == 0:
        shape[0] = 0
    # A weight may get its shape from its reader: through a transpose, but not through a Reshape.
    deferred = ref.node.is_variable and min(ref.node.integers("__shape__"), default=1) < 1
    if ax.keeps_memory(axes, step) and shape.count(-1) <= 1 and not deferred:
        return apply("Reshape", name, ref, shape=tuple(shape), **{AXES: step})
    return apply("transpose", name, ref, axes=step, **{AXES: reason and step, REASON: reason})


class NodeVisit:
    """One node of the old graph as its rule sees it, with the means to build its replacement."""

    def __init__(self, builder: Builder, node: Node, outputs: int) -> None:
        self.builder, self.node, self._outputs = builder, node, outputs
        self.operands = [builder[ref] for ref in node.inputs]

    @property
    def data(self) -> Tensor:
        return self.operands[0]

    def axis(self, axis: int, rank: int) -> int:
        """Counted from the front."""
        if not -rank <= axis < rank:
            raise GraphError(f"{self.node} names axis {axis}, but its data has {rank} axes")
        return axis % rank

    def stored(self, tensor: Tensor, order: Order, because: str) -> Ref:
        return self.builder.stored(tensor, order, f"{self.node} {because}")

    def inputs(
        self, arranged: Sequence[Ref] = (), because: str = "has no layout rule"
    ) -> list[Ref]:
        """The first inputs as given, and the others as the old graph had them."""
        rest = self.operands[len(arranged) :]
        return [*arranged, *(self.stored(tensor, (), because) for tensor in rest)]

    def result(self, node: Node, axes: str = "", order: Order = ()) -> list[Tensor]:
        """The first output of a new node. Any others are taken to have no layout."""
        return [Tensor(Ref(node), self.node.name, axes, order)]

    def results(self, node: Node, axes: str, order: Order) -> list[Tensor]:
        """Every output of a new node, all alike."""
        return [Tensor(Ref(node, n), self.node.name, axes, order) for n in range(self._outputs)]

    def unchanged(self, because: str, axes: str = "") -> list[Tensor]:
        """The node unchanged, on inputs in the order that it had them in."""
        return self.result(self.node.replace(self.inputs(because=because)), axes)
