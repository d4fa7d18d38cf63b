"""The rules for operators that read an input's shape and not its values, so need no transpose."""

from __future__ import annotations

from dataclasses import replace

from ..ir import Node, Ref, apply
from . import axes as ax
from .builder import NodeVisit, Tensor
from .rules import Along, Rule

#: Models put these before such an operator, to show that the values do not matter.
_BLANKING = ("zeros_like", "ones_like", "_mul_scalar")


def _any_array_like(tensor: Tensor) -> Ref:
    ref = tensor.ref
    while ref.node.op in _BLANKING:
        ref = ref.node.inputs[0]
    return ref


def _entry(visit: NodeVisit, ref: Ref, axis: int, index: int) -> Ref:
    name = visit.builder.fresh_name(f"{visit.node.name}_entry")
    return apply("slice_axis", name, ref, axis=axis, begin=index, end=index + 1)


class SliceLike(Along):
    broadcasts = True

    def shares_axes(self, node: Node, slot: int) -> bool:
        return slot == 0

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        data, like = visit.operands
        if len(data.axes) == len(like.axes) and ax.is_spatial(data.axes):
            return super().rewrite(visit)
        visit.operands[1] = self._thinned(visit, like)
        return visit.unchanged("cuts something other than a feature map to its size", data.axes)

    def _thinned(self, visit: NodeVisit, like: Tensor) -> Tensor:
        """One channel of an image, which is the same in either layout, if its size is enough."""
        named, layout = self.named(visit.node), ax.layout_of(like.axes)
        if not (named and like.order and layout) or min(named) < 0 or layout.channel_axis in named:
            return like
        channel = _entry(visit, _any_array_like(like), like.stored_at(layout.channel_axis), 0)
        return replace(like, ref=channel, axes=ax.with_unit(like.axes, [layout.channel_axis], True))


class ShapeArray(Rule):
    """The stored array's lengths, put back in order."""

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        data, node = visit.data, visit.node
        if not data.order:
            return super().rewrite(visit)
        name = visit.builder.fresh_name(f"{node.name}_stored")
        stored = apply(node.op, name, _any_array_like(data))
        lengths = [_entry(visit, stored, 0, axis) for axis in ax.inverse(data.order)]
        return visit.result(node.replace(lengths, "Concat", dim=0, num_args=len(lengths)))
