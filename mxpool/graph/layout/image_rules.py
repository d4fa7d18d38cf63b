"""The rules for operators that stock has only for one order of an image's axes."""

from __future__ import annotations

from dataclasses import dataclass

import mxnet as mx

from mxpool.core import parsing
from mxpool.core.layout import LAYOUTS, Layout

from ..ir import Graph, Node, Ref, apply
from . import axes as ax
from .builder import NodeVisit, Tensor
from .rules import Rule

#: On a node whose input is not taken for an image, since the node that it replaces hid that.
KEEPS_INPUT = "__keeps_input__"


@dataclass
class FixedOrder(Rule):
    """Runs only in the order that it had. Its output's axes mean what its input's do."""

    #: Whether that order is channels-first, and for how many spatial axes if it is always the same.
    channels_first: bool = False
    spatial: int = 0
    #: How many of its inputs are feature maps.
    count: int | None = 1

    def expects(self, node: Node, rank: int) -> str:
        rank = self.spatial + 2 if self.spatial else rank
        return ax.with_channels_at(1, rank) if self.channels_first else ""

    def shares_axes(self, node: Node, slot: int) -> bool:
        return self.count is None or slot < self.count

    def output_axes(self, visit: NodeVisit) -> str:
        axes = visit.data.axes
        return (
            axes if ax.is_spatial(axes) else self.expects(visit.node, len(axes)) or axes
        ).upper()

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        because = "runs channels-first only" if self.channels_first else "has no layout rule"
        return visit.unchanged(because, self.output_axes(visit))


class FollowsData(FixedOrder):
    """Has a channels-last form, which it takes if its data is already stored so."""

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        layout = ax.channels_stored_last(visit.data.order)
        fits = layout and visit.builder.last and self.spatial in (0, layout.rank)
        if layout and fits and (node := self.channels_last(visit, layout)):
            return visit.result(node, self.output_axes(visit), visit.data.order)
        return super().rewrite(visit)

    def channels_last(self, visit: NodeVisit, layout: Layout) -> Node | None:
        """The node on its new inputs, unless its attributes rule that out."""
        raise NotImplementedError


class EitherLayout(FollowsData):
    """mxpool gives it a `layout` attribute, which changes the meaning of no other."""

    def _declared_last(self, node: Node) -> Layout | None:
        layout = LAYOUTS.get(node.get("layout", parsing.choice(LAYOUTS), ""))
        return layout if layout and layout.channels_last else None

    def expects(self, node: Node, rank: int) -> str:
        layout = self._declared_last(node)
        return (
            ax.of_layout(layout) if layout and self.channels_first else super().expects(node, rank)
        )

    def _in_order(self, visit: NodeVisit, order: ax.Order, layout: Layout | None) -> Node:
        because = f"runs in {layout or 'channels-first'}"
        pairs = enumerate(visit.operands)
        maps = [tensor for slot, tensor in pairs if self.shares_axes(visit.node, slot)]
        inputs = visit.inputs([visit.stored(each, order, because) for each in maps], because)
        return visit.node.replace(inputs, layout=layout)

    def channels_last(self, visit: NodeVisit, layout: Layout) -> Node | None:
        if visit.node.flag("output_mean_var"):
            return None
        return self._in_order(visit, visit.data.order, layout)

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        if not (layout := self._declared_last(visit.node)):
            return super().rewrite(visit)
        order = ax.moving_channels(layout, visit.builder.last)
        node = self._in_order(visit, order, None if order else layout)
        return visit.result(node, self.output_axes(visit) or "X" * len(order), order)


class LocalResponse(EitherLayout):
    def channels_last(self, visit: NodeVisit, layout: Layout) -> Node | None:
        """Stock's own kernels disagree on a window that has no middle."""
        is_centred = visit.node.get("nsize", parsing.integer, 0) % 2
        return super().channels_last(visit, layout) if is_centred else None


class UpSampling(EitherLayout):
    def shares_axes(self, node: Node, slot: int) -> bool:
        """The second input of the bilinear kind is a weight."""
        return slot == 0 or node.attrs.get("sample_type") != "bilinear"


class SoftmaxActivation(FollowsData):
    def channels_last(self, visit: NodeVisit, layout: Layout) -> Node | None:
        if visit.node.attrs.get("mode") != "channel":
            return None
        return visit.node.replace([visit.data.ref], "softmax", mode=None, axis=layout.channel_axis)


class SyncBatchNorm(FollowsData):
    """On one device it is a BatchNorm, but for cuDNN's, whose moving variance is unbiased."""

    def channels_last(self, visit: NodeVisit, layout: Layout) -> Node | None:
        node = visit.node
        if node.get("ndev", parsing.integer, 1) != 1 or node.flag("output_mean_var"):
            return None
        inputs, axis = visit.inputs([visit.data.ref]), layout.channel_axis
        return node.replace(inputs, "BatchNorm", ndev=None, key=None, axis=axis, cudnn_off=True)


class ToTensor(Rule):
    """Takes channels-last images, so it need only scale them."""

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        data, node = visit.data, visit.node
        if not visit.builder.last or len(data.axes) != 4 or data.order:
            return super().rewrite(visit)
        name = visit.builder.fresh_name(f"{node.name}_cast")
        floats = apply("Cast", name, data.ref, dtype="float32", **{KEEPS_INPUT: True})
        order = ax.moving_channels(Layout(2), last=True)
        return visit.result(node.replace([floats], "_div_scalar", scalar=255), "XXXX", order)


class TileRule(FixedOrder):
    broadcasts = True

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        data, axes, reps = visit.data, visit.data.axes.upper(), visit.node.integers("reps")
        flows = data.order and ax.is_spatial(axes)
        # Stock can repeat only so many separate runs of axes, and another order may have more.
        if not flows or len(reps) > len(axes) or sum(n != 1 for n in reps) > 1:
            return visit.unchanged("repeats several axes", axes and axes.rjust(len(reps), "X"))
        reps = (1,) * (len(axes) - len(reps)) + reps
        node = visit.node.replace([data.ref], reps=tuple(reps[axis] for axis in data.order))
        return visit.result(node, axes, data.order)


class Custom(FixedOrder):
    """An operator written in Python. It keeps the meaning of the axes if it keeps their lengths."""

    broadcasts = True

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        axes = visit.data.axes if visit.operands else ""
        keeps = ax.is_spatial(axes) and self._keeps_shape(visit, len(axes))
        return visit.unchanged("has no layout rule", axes.upper() if keeps else "")

    def _keeps_shape(self, visit: NodeVisit, rank: int) -> bool:
        shape = tuple(range(4, 4 * rank + 1, 4))
        alike = [tensor.axes.upper() == visit.data.axes.upper() for tensor in visit.operands]
        inputs = [
            apply("null", f"input{slot}", __shape__=shape if is_alike else None)
            for slot, is_alike in enumerate(alike)
        ]
        alone = Graph([Ref(visit.node.replace(inputs))], visit.builder.old.attrs).symbol()
        try:
            return bool(alone.infer_shape_partial()[1] == [shape])
        except mx.MXNetError:
            return False
