"""The kinds of rule for operators that have no layout of their own. `table` assigns them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mxpool.core import parsing

from ..errors import GraphError
from ..ir import Node, apply
from . import axes as ax
from .axes import Order
from .builder import NodeVisit, Tensor

REDUCTIONS = ["sum", "mean", "prod", "nansum", "nanprod", "max", "min", "norm"]


class Rule:
    """How an operator is rewritten. This one is always right: it undoes any change of order."""

    #: Whether an input that shares the output's axes may have fewer of them.
    broadcasts = False
    #: Whether such an input may instead hold as many values in a shape of another rank.
    flattens = False

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        return visit.unchanged("has no layout rule")

    # The other methods serve to tell which of a graph's inputs are images.

    def expects(self, node: Node, rank: int) -> str:
        """The axes that the first input must have, if any. Its `rank` is 0 if it is not known."""
        return ""

    def shares_axes(self, node: Node, slot: int) -> bool:
        """Whether this input's axes mean the same as the output's."""
        return False

    def reorders(self, node: Node, rank: int) -> Order:
        """How the output has those axes transposed."""
        return ()


def common_order(tensors: Sequence[Tensor], last: bool) -> Order:
    """The order for an operator that takes any: the goal's, if a feature map is in it already.

    With many axes stock's limits depend on which are neighbours, so those go back to their order.
    """
    maps = [t for t in tensors if ax.is_spatial(t.axes) and len(t.axes) <= ax.MOST_BROADCAST]
    for tensor in maps:
        layout = ax.layout_of(tensor.axes)
        if layout and tensor.order == ax.moving_channels(layout, last):
            return tensor.order
    return maps[0].order if maps else ()


def common_axes(tensors: Sequence[Tensor]) -> str:
    """What tensors of one rank have in common, led by the feature maps among them."""
    known = sorted((t.axes for t in tensors if t.axes), key=lambda axes: not ax.is_spatial(axes))
    return ax.merged(*(axes for axes in known if len(axes) == len(known[0])))


@dataclass
class Elementwise(Rule):
    """Runs in any order, so long as its first `count` inputs (by default, all) are in the same."""

    count: int | None = None

    def shares_axes(self, node: Node, slot: int) -> bool:
        return self.count is None or slot < self.count

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        return self.flow(visit, visit.operands[: self.count])

    def flow(self, visit: NodeVisit, tensors: Sequence[Tensor]) -> list[Tensor]:
        order, axes = common_order(tensors, visit.builder.last), common_axes(tensors)
        because = "needs its inputs in one order"
        inputs = visit.inputs([visit.stored(each, order, because) for each in tensors], because)
        node = visit.node.replace(inputs)
        if not axes:
            return visit.result(node)
        return self.finish(visit, node, Tensor(inputs[0], node.name, axes, order))

    def finish(self, visit: NodeVisit, node: Node, data: Tensor) -> list[Tensor]:
        """The outputs, given the node on its new inputs, which are all stored as `data` is."""
        return visit.result(node, data.axes, data.order)


class Broadcast(Elementwise):
    broadcasts = True

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        if any(ax.is_spatial(tensor.axes) for tensor in visit.operands):
            visit.operands = [_with_scalars_known(tensor) for tensor in visit.operands]
        if not all(tensor.axes for tensor in visit.operands):
            axes = common_axes(visit.operands).upper()
            because = "has an input of unknown rank; give that variable a shape"
            return visit.unchanged(because, axes if ax.is_spatial(axes) else "")
        rank = max(len(tensor.axes) for tensor in visit.operands)
        widest = [tensor for tensor in visit.operands if len(tensor.axes) == rank]
        if not common_order(widest, visit.builder.last):
            aligned = [replace(t, axes=t.axes.rjust(rank, "x")) for t in visit.operands]
            return visit.unchanged("needs its inputs in one order", common_axes(aligned))
        return self.flow(visit, [_with_rank(visit, tensor, rank) for tensor in visit.operands])


def _with_scalars_known(tensor: Tensor) -> Tensor:
    """A reduction of every axis leaves one value, whatever rank its data had."""
    node = tensor.ref.node
    reduces_all = node.op in REDUCTIONS and not node.integers("axis") and not node.flag("keepdims")
    return replace(tensor, axes="x") if reduces_all and not tensor.axes else tensor


def _with_rank(visit: NodeVisit, tensor: Tensor, rank: int) -> Tensor:
    """With the leading axes that broadcasting would give it."""
    while len(tensor.axes) < rank:
        name = visit.builder.fresh_name(f"{tensor.name}_expanded")
        order = tensor.order and (0, *(axis + 1 for axis in tensor.order))
        tensor = Tensor(
            apply("expand_dims", name, tensor.ref, axis=0), name, "x" + tensor.axes, order
        )
    return tensor


class SameRank(Elementwise):
    """Elementwise when its inputs have one rank, but means something else when they do not."""

    broadcasts = True

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        if len({len(tensor.axes) for tensor in visit.operands}) > 1:
            axes = visit.operands[-1].axes
            return visit.unchanged("has inputs that may differ in rank", axes)
        return super().rewrite(visit)


class EachAlone(Rule):
    """Output i depends on the shape of input i alone, elementwise."""

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        node = visit.node.replace(tensor.ref for tensor in visit.operands)
        outputs = visit.results(node, "", ())
        pairs = zip(visit.operands, outputs, strict=False)
        return [replace(tensor, ref=output.ref, name=node.name) for tensor, output in pairs]

    def shares_axes(self, node: Node, slot: int) -> bool:
        return True


class Along(Elementwise):
    """Works along the axis, or axes, that an attribute names, and keeps the rank.

    A value or a `default` of None flattens the data, unless the default is ().
    """

    def __init__(self, attribute: str, default: int | tuple[()] | None, count: int | None = None):
        super().__init__(count)
        self.attribute, self.default = attribute, default

    def named(self, node: Node) -> tuple[int, ...] | None:
        if parsing.is_none(node.attrs.get(self.attribute, self.default)):
            return () if self.default == () else None
        given = self.attribute in node.attrs
        return node.integers(self.attribute) if given else parsing.integers(self.default)

    def shares_axes(self, node: Node, slot: int) -> bool:
        return self.named(node) is not None and super().shares_axes(node, slot)

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        if self.named(visit.node) is None:
            return visit.unchanged("flattens its data")
        return super().rewrite(visit)

    def finish(self, visit: NodeVisit, node: Node, data: Tensor) -> list[Tensor]:
        chosen = [visit.axis(axis, len(data.axes)) for axis in self.named(node) or ()]
        if data.order and chosen:
            stored = tuple(map(data.stored_at, chosen))
            node.attrs[self.attribute] = str(stored[0] if len(stored) == 1 else stored)
        return self.outputs(visit, node, data, chosen)

    def outputs(
        self, visit: NodeVisit, node: Node, data: Tensor, chosen: list[int]
    ) -> list[Tensor]:
        return visit.results(node, ax.with_unit(data.axes, chosen, False), data.order)


class Softmax(Along):
    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        if len(visit.operands) > 1:
            return visit.unchanged("has lengths, which follow its other axes", visit.data.axes)
        return super().rewrite(visit)


class Split(Along):
    def shares_axes(self, node: Node, slot: int) -> bool:
        return not node.flag("squeeze_axis")

    def outputs(
        self, visit: NodeVisit, node: Node, data: Tensor, chosen: list[int]
    ) -> list[Tensor]:
        dropped = chosen if node.flag("squeeze_axis") else []
        return visit.results(node, *ax.without(data.axes, data.order, dropped))


class Squeeze(Along):
    def shares_axes(self, node: Node, slot: int) -> bool:
        return False

    def outputs(
        self, visit: NodeVisit, node: Node, data: Tensor, chosen: list[int]
    ) -> list[Tensor]:
        return visit.result(node, *ax.without(data.axes, data.order, chosen))


class Reduce(Along):
    """Reduces `axis`, under `keepdims` and `exclude`. A `default` of () stands for every axis."""

    def __init__(self, default: tuple[()] | None = ()) -> None:
        super().__init__("axis", default)

    def named(self, node: Node) -> tuple[int, ...] | None:
        named = super().named(node)
        return named if named or self.default is not None else None

    def shares_axes(self, node: Node, slot: int) -> bool:
        return node.flag("keepdims") and super().shares_axes(node, slot)

    def outputs(
        self, visit: NodeVisit, node: Node, data: Tensor, chosen: list[int]
    ) -> list[Tensor]:
        if not chosen or node.flag("exclude"):
            chosen = [axis for axis in range(len(data.axes)) if axis not in chosen]
        if node.flag("keepdims"):
            return visit.result(node, ax.with_unit(data.axes, chosen, True), data.order)
        return visit.result(node, *ax.without(data.axes, data.order, chosen))


class SliceAxis(Along):
    def outputs(
        self, visit: NodeVisit, node: Node, data: Tensor, chosen: list[int]
    ) -> list[Tensor]:
        begin, end = (node.get(name, parsing.integer, 0) for name in ("begin", "end"))
        is_unit = begin >= 0 and end == begin + 1
        return visit.result(node, ax.with_unit(data.axes, chosen, is_unit), data.order)


class PerAxis(Elementwise):
    """Has attributes with an entry per leading axis. Each keyword gives one's neutral entry."""

    def __init__(self, **neutral: int | None) -> None:
        super().__init__()
        self.neutral = neutral

    def finish(self, visit: NodeVisit, node: Node, data: Tensor) -> list[Tensor]:
        rank = len(data.axes)
        for name, neutral in self.neutral.items():
            entries = [entry.strip() for entry in node.entries(name)]
            if len(entries) > rank:
                raise GraphError(f"{node} has {len(entries)} entries in {name}, for {rank} axes")
            if entries and data.order:
                entries += [str(neutral)] * (rank - len(entries))
                node.attrs[name] = f"({', '.join(entries[axis] for axis in data.order)})"
        return visit.result(node, data.axes.upper(), data.order)
