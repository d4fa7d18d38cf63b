"""The rules for operators that rearrange axes."""

from __future__ import annotations

from dataclasses import replace

from mxpool.core import parsing

from ..errors import GraphError
from ..ir import Node
from . import axes as ax
from .axes import Order
from .layers import CONVOLUTIONS, FOLDED, rectify
from .rules import Rule
from .site import AXES, REASON, Site, Tensor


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

    def rewrite(self, site: Site) -> list[Tensor]:
        rank = len(site.data.axes)
        order = self.order(site.node, rank)
        if not order:
            return site.as_it_was("has data of unknown rank")
        if sorted(order) != list(range(rank or len(order))):
            raise GraphError(f"{site.node} has axes {order}, which do not fit its data")
        tensor = replace(site.data.transposed(order), name=site.node.name)
        if tensor.ref.node.is_variable and _shields(site):
            return [replace(tensor, ref=site.builder.copy(tensor))]
        return [tensor]


def _shields(site: Site) -> bool:
    """Whether a model's own transpose of a variable stands before one of stock's operators.

    Several of those, such as `clip` and `mean`, get a gradient wrong if they must add to it. So
    none may come to read a variable that it did not read before.
    """
    if site.node.attrs.keys() & {REASON, AXES}:
        return False
    readers = site.builder.readers[site.node]
    return any(node.op not in (*CONVOLUTIONS, "Pooling", "BatchNorm") for node, _ in readers)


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

    def rewrite(self, site: Site) -> list[Tensor]:
        data, because = site.data, "needs the features in their original sequence"
        kept = data.stored_at(0) == 0 and ax.keeps_memory(data.axes, data.order)
        return site.result(site.node.but(site.inputs([data.ref] * kept, because)), "NX")


class Dense(Flatten):
    def shares_axes(self, node: Node, slot: int) -> bool:
        return slot == 0 and not node.flag("flatten", True)

    def rewrite(self, site: Site) -> list[Tensor]:
        if site.node.flag("flatten", True):
            return super().rewrite(site)
        axes = site.data.axes
        return site.as_it_was("works on the last axis", axes[:-1] + axes[-1:].upper())


class Reshape(Transpose):
    """Runs as it was, and is followed only to learn what its output's axes mean."""

    def shares_axes(self, node: Node, slot: int) -> bool:
        return AXES in node.attrs

    def rewrite(self, site: Site) -> list[Tensor]:
        node, axes = site.node, site.data.axes
        if AXES in node.attrs:
            return super().rewrite(site)
        codes = node.integers("shape")
        if node.flag("reverse"):
            axes = ax.reshaped(axes[::-1], codes[::-1])[::-1]
        else:
            axes = ax.reshaped(axes, codes)
        return site.as_it_was("needs the values in their original sequence", axes)


class ReshapeLike(Rule):
    def shares_axes(self, node: Node, slot: int) -> bool:
        return slot == 1 and FOLDED in node.attrs

    def rewrite(self, site: Site) -> list[Tensor]:
        node, like = site.node, site.operands[1]
        inner = node.inputs[0].node
        if (
            FOLDED in node.attrs
            and inner.op == "LeakyReLU"
            and len(inner.inputs) == 2
            and like.axes
        ):
            slopes = site.builder[inner.inputs[1]]
            return rectify(site, replace(inner, name=node.name), like, slopes, len(like.axes) - 1)
        in_part = any(node.integers(f"{s}hs_{end}") for s in "lr" for end in ("begin", "end"))
        because = "needs the values in their original sequence"
        return site.as_it_was(because, "" if in_part else like.axes)


class ExpandDims(Rule):
    def rewrite(self, site: Site) -> list[Tensor]:
        axes = site.data.axes
        if axes:
            at = site.axis(site.node.get("axis", parsing.integer, 0), len(axes) + 1)
            axes = f"{axes[:at]}x{axes[at:]}"
        return site.as_it_was("changes the rank", axes)


class Constant(Rule):
    def rewrite(self, site: Site) -> list[Tensor]:
        return site.as_it_was("has no layout rule", ax.of_shape(site.node.integers("shape")))
