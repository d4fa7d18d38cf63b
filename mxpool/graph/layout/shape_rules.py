"""The rules for operators that rearrange axes."""

from __future__ import annotations

from dataclasses import replace

from mxpool.core import parsing
from mxpool.core.channels_last import ChannelsLastForm
from mxpool.core.layout import LAYOUTS
from mxpool.ops.registry import OPERATORS

from ..errors import GraphError
from ..ir import Node
from . import axes as ax
from .axes import Order
from .builder import AXES, NodeVisit, Tensor, is_inserted
from .channel_rules import FOLDED, declared_layout, prelu
from .regrouping import Regrouping, groups_of, in_order
from .rules import Rule

TRANSPOSES = ("transpose", "_np_transpose", "SwapAxis")


class Transpose(Rule):
    """Makes no node: its output is its input's array under another order. So transposes cancel."""

    def order(self, node: Node, rank: int) -> Order:
        """Empty if it depends on a rank that is not known."""
        given = node.integers("axes") or node.integers(AXES)
        return tuple(axis % len(given) for axis in given) or tuple(reversed(range(rank)))

    def shares_axes(self, node: Node, slot: int) -> bool:
        return True

    def reorders(self, node: Node, rank: int) -> Order:
        return self.order(node, rank)

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        rank = len(visit.data.axes)
        order = self.order(visit.node, rank)
        if not order:
            return visit.unchanged("has data of unknown rank")
        if sorted(order) != list(range(rank or len(order))):
            raise GraphError(f"{visit.node} has axes {order}, which do not fit its data")
        tensor = replace(visit.data.transposed(order), name=visit.node.name)
        if tensor.ref.node.is_variable and _needs_copy(visit):
            return [replace(tensor, ref=visit.builder.copy(tensor))]
        return [tensor]


def _needs_copy(visit: NodeVisit) -> bool:
    """Whether this is a model's own transpose of a variable, before one of stock's operators.

    Several of those, such as `clip` and `mean`, get a gradient wrong if they must add to it. So
    none may come to read a variable that it did not read before.
    """
    if is_inserted(visit.node):
        return False
    readers = visit.builder.readers[visit.node]
    own = {name for name, each in OPERATORS.items() if not isinstance(each, ChannelsLastForm)}
    return not all(node.op in own or node.op == "BatchNorm" for node, _ in readers)


class SwapAxes(Transpose):
    def order(self, node: Node, rank: int) -> Order:
        order = list(range(rank))
        a, b = (node.get(name, parsing.integer, 0) for name in ("dim1", "dim2"))
        if not -rank <= min(a, b) <= max(a, b) < rank:
            return ()
        order[a], order[b] = order[b], order[a]
        return tuple(order)


class Flatten(Rule):
    """Needs each sample's values in their old sequence, which many orders keep."""

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        data, because = visit.data, "needs the features in their original sequence"
        kept = data.stored_at(0) == 0 and ax.keeps_memory(data.axes, data.order)
        return visit.result(visit.node.replace(visit.inputs([data.ref] * kept, because)), "NX")


class Dense(Flatten):
    def shares_axes(self, node: Node, slot: int) -> bool:
        return slot == 0 and not node.flag("flatten", True)

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        if visit.node.flag("flatten", True):
            return super().rewrite(visit)
        axes = visit.data.axes
        return visit.unchanged("works on the last axis", axes[:-1] + axes[-1:].upper())


class Reshape(Transpose):
    """Splits and merges a feature map's axes where they are stored, if its codes allow."""

    def shares_axes(self, node: Node, slot: int) -> bool:
        return AXES in node.attrs

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        node, axes = visit.node, visit.data.axes
        if AXES in node.attrs:
            return super().rewrite(visit)
        codes, regrouping = node.integers("shape"), None
        if node.flag("reverse"):
            axes = ax.reshaped(axes[::-1], codes[::-1])[::-1]
        else:
            axes = ax.reshaped(axes, codes)
            regrouping = _regrouping(visit, codes, axes)
        if not regrouping:
            return visit.unchanged("needs the values in their original sequence", axes)
        data = visit.builder.stored(visit.data, regrouping.data_order, None)
        return visit.result(
            node.replace([data], shape=regrouping.codes), axes, regrouping.result_order
        )


def _carries_order(data: Tensor, rank: int) -> bool:
    """Whether a result with `rank` axes should keep the order that its data is in."""
    moved = ax.is_spatial(data.axes) and not ax.keeps_memory(data.axes, data.order)
    return moved and rank <= ax.MOST_TRANSPOSED


def _regrouping(visit: NodeVisit, codes: tuple[int, ...], axes: str) -> Regrouping | None:
    """One that needs no transpose, or only a model's own, as at the end of a shuffle."""
    data, source = visit.data, visit.node.inputs[0].node
    if not _carries_order(data, len(axes)):
        return None
    layout = declared_layout(source) if source.op in ("Convolution", "Deconvolution") else None
    lengths = {layout.channel_axis: source.get("num_filter", parsing.integer, 0)} if layout else {}
    groups = groups_of(codes, len(data.axes), lengths)
    found = in_order(groups, data.order) if groups else None
    if not found or found.data_order == data.order:
        return found
    is_own = source.op in TRANSPOSES and not is_inserted(source)
    images = [each for each in LAYOUTS.values() if each.rank + 2 == len(axes)]
    orders = {ax.moving_channels(each, last) for each in images for last in (False, True)}
    is_image = found.result_order in orders and (len(axes) > 3 or ax.layout_of(axes))
    return found if is_own and is_image else None


class ReshapeLike(Rule):
    def shares_axes(self, node: Node, slot: int) -> bool:
        return slot == 1 and FOLDED in node.attrs

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        node, like = visit.node, visit.operands[1]
        inner = node.inputs[0].node
        if (
            FOLDED in node.attrs
            and inner.op == "LeakyReLU"
            and len(inner.inputs) == 2
            and like.axes
        ):
            slopes = visit.builder[inner.inputs[1]]
            return prelu(visit, replace(inner, name=node.name), like, slopes, len(like.axes) - 1)
        in_part = any(node.integers(f"{s}hs_{end}") for s in "lr" for end in ("begin", "end"))
        because = "needs the values in their original sequence"
        return visit.unchanged(because, "" if in_part else like.axes)


class ExpandDims(Rule):
    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        data, axes = visit.data, visit.data.axes
        if axes:
            at = visit.axis(visit.node.get("axis", parsing.integer, 0), len(axes) + 1)
            axes = f"{axes[:at]}x{axes[at:]}"
        if not _carries_order(data, len(axes)):
            return visit.unchanged("changes the rank", axes)
        # Just before the axis that follows it, with which a Reshape may merge it.
        place = data.stored_at(at) if at < len(data.order) else data.stored_at(at - 1) + 1
        order = [axis + (axis >= at) for axis in data.order]
        order.insert(place, at)
        return visit.result(visit.node.replace([data.ref], axis=place), axes, tuple(order))


class Constant(Rule):
    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        return visit.unchanged("has no layout rule", ax.of_shape(visit.node.integers("shape")))
