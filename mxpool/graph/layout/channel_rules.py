"""The rules for operators that know which axis holds the channels."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxpool.core import parsing
from mxpool.core.layout import LAYOUTS, Layout
from mxpool.core.parameters import visible

from ..ir import Node, Ref, apply
from . import axes as ax
from .builder import NodeVisit, Tensor
from .rules import Along, Elementwise, Rule

ADAPTIVE = "_contrib_AdaptiveAvgPooling2D"
#: On the `reshape_like` that ends a channels-last PReLU.
FOLDED = "__folded__"


def declared_layout(node: Node, rank: int = 0) -> Layout | None:
    """That of a convolution's or a pooling's data, if the node or the data's `rank` tells."""
    if name := node.get("layout", parsing.choice(LAYOUTS), ""):
        return LAYOUTS[name]
    if node.op == ADAPTIVE:
        return Layout(2)
    kernel = len(node.integers("kernel"))
    if kernel and not node.flag("global_pool"):
        spatial = kernel
    elif rank:
        spatial = rank - 2
    else:  # a global pooling ignores its kernel, and one output size serves any rank
        sizes = len(node.entries("output_size"))
        spatial = kernel or (sizes if sizes > 1 else 0)
    return Layout(spatial) if 1 <= spatial <= 3 else None


@dataclass
class Windowed(Rule):
    """Has a `layout` attribute, which its first `count` inputs and all its outputs follow."""

    count: int = 1

    def expects(self, node: Node, rank: int) -> str:
        layout = declared_layout(node, rank)
        return ax.of_layout(layout) if layout else ""

    def shares_axes(self, node: Node, slot: int) -> bool:
        return slot < self.count

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        old = declared_layout(visit.node, len(visit.data.axes))
        if old is None:
            return visit.unchanged("has data of unknown rank; give it a layout")
        new = self.new_layout(visit, old)
        order, because = ax.moving_channels(old, new.channels_last), f"runs in {new}"
        arranged = [visit.stored(tensor, order, because) for tensor in visit.operands[: self.count]]
        if order:
            node = self.in_new_layout(visit, arranged, old, new)
        else:
            node = visit.node.replace(visit.inputs(arranged, because))
        axes = ax.with_unit(ax.of_layout(old), self.unit_axes(visit, old), True)
        return visit.results(node, axes, order)

    def new_layout(self, visit: NodeVisit, old: Layout) -> Layout:
        return Layout(old.rank, visit.builder.last)

    def in_new_layout(
        self, visit: NodeVisit, arranged: list[Ref], old: Layout, new: Layout
    ) -> Node:
        return visit.node.replace(visit.inputs(arranged), layout=new)

    def unit_axes(self, visit: NodeVisit, layout: Layout) -> list[int]:
        return []


@dataclass
class ConvolutionRule(Windowed):
    """The weight keeps its shape, so it loads from and saves to the same checkpoints."""

    #: Whether it is a deconvolution.
    transposed: bool = False

    def in_new_layout(
        self, visit: NodeVisit, arranged: list[Ref], old: Layout, new: Layout
    ) -> Node:
        if visit.node.is_channels_last("weight"):
            order = ax.moving_channels(old, last=False)
            arranged = [*arranged, visit.stored(visit.operands[1], order, f"runs in {new}")]
        weight_layout = f"OI{str(new)[1:-1]}" if new.channels_last else None
        return visit.node.replace(visit.inputs(arranged), layout=new, weight_layout=weight_layout)

    def unit_axes(self, visit: NodeVisit, layout: Layout) -> list[int]:
        node, axes = visit.node, visit.data.axes
        if self.transposed or any(node.integers("pad")) or len(axes) != layout.rank + 2:
            return []
        return [axis for axis in layout.spatial_axes if axes[axis].islower()]


def _output_size(node: Node) -> tuple[int | None, ...]:
    return node.get("output_size", parsing.integers_or_nones, tuple[int | None, ...]())


class PoolingRule(Windowed):
    def new_layout(self, visit: NodeVisit, old: Layout) -> Layout:
        """One pixel is the same in either layout, so it is not worth transposing a map for."""
        data, is_global = visit.data, len(self.unit_axes(visit, old)) == old.rank
        is_first = ax.is_spatial(data.axes) and not data.order and not old.channels_last
        return old if is_global and is_first else super().new_layout(visit, old)

    def in_new_layout(
        self, visit: NodeVisit, arranged: list[Ref], old: Layout, new: Layout
    ) -> Node:
        node = visit.node
        size = _output_size(node)
        if node.op == ADAPTIVE:
            size = size or (1,)
            return node.replace(arranged, "Pooling", pool_type="avg", output_size=size, layout=new)
        plain = node.attrs.get("pool_type") == "avg" and not node.integers("divisor")
        if new == Layout(2) and size and None not in size and plain:  # stock has only this form
            others = dict.fromkeys(visible(node.attrs))
            return node.replace(arranged, ADAPTIVE, **others | {"output_size": size})
        return super().in_new_layout(visit, arranged, old, new)

    def unit_axes(self, visit: NodeVisit, layout: Layout) -> list[int]:
        whole = (1,) * (visit.node.flag("global_pool") or visit.node.op == ADAPTIVE)
        size = _output_size(visit.node) or whole
        sizes = size * layout.rank if len(size) == 1 else size
        return [axis for axis, n in zip(layout.spatial_axes, sizes, strict=False) if n == 1]


class BatchNormRule(Along):
    def __init__(self) -> None:
        super().__init__("axis", 1, count=1)

    def channel_axis(self, node: Node) -> int:
        return node.get("axis", parsing.integer, 1)

    def expects(self, node: Node, rank: int) -> str:
        return ax.with_channels_at(self.channel_axis(node), rank)

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        # Stock fuses any BatchNorm that follows a convolution as if it were over the channels.
        axes = visit.data.axes
        if axes and axes[visit.axis(self.channel_axis(visit.node), len(axes))] in "NnSs":
            return visit.unchanged("is not over the channels", axes)
        return super().rewrite(visit)

    def outputs(
        self, visit: NodeVisit, node: Node, data: Tensor, chosen: list[int]
    ) -> list[Tensor]:
        return visit.result(node, data.axes, data.order)


class LeakyReLU(Elementwise):
    def __init__(self) -> None:
        super().__init__(count=1)

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        if len(visit.operands) == 1 or visit.operands[1].axes == "x":
            return super().rewrite(visit)
        return prelu(visit, visit.node, visit.data, visit.operands[1], axis=1)


def prelu(visit: NodeVisit, node: Node, data: Tensor, slopes: Tensor, axis: int) -> list[Tensor]:
    """With a slope per position along `axis`, which stock wants second.

    If it is stored last, the other axes are folded into one for the call.
    """
    last, because = len(data.axes) - 1, "has its slopes along the second axis"
    order = data.order if len(slopes.axes) <= 1 and data.stored_at(axis) in (1, last) else ()
    x, gamma = visit.stored(data, order, because), visit.stored(slopes, (), because)
    if (order.index(axis) if order else axis) == 1:
        return visit.result(node.replace([x, gamma]), data.axes, order)
    fresh_name = visit.builder.fresh_name
    rows = apply("Reshape", fresh_name(f"{node.name}_rows"), x, shape=(-1, 0), reverse=True)
    y = replace(node, name=fresh_name(f"{node.name}_rectified")).replace([rows, gamma])
    folded = apply("reshape_like", node.name, Ref(y), x, **{FOLDED: True})
    return visit.result(folded.node, data.axes, order)
