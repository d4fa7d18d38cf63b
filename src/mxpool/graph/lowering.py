"""Restates a channels-last convolution in the terms of stock's, where mxpool's cannot run."""

from __future__ import annotations

from ..ops.layout import Layout
from .ir import Node, Ref, apply
from .layout.axes import moving_channels
from .layout.layers import weight_is_channels_first


def _moved(ref: Ref, name: str, rank: int, last: bool) -> Ref:
    return apply("transpose", name, ref, axes=moving_channels(Layout(rank, not last), last))


def channels_first(node: Node, inputs: list[Ref], layout: Layout) -> Node:
    """Between two transposes. Stock can run that on any device, in any of its dtypes."""
    data, weight, *bias = inputs
    data = _moved(data, f"{node.name}_data", layout.rank, last=False)
    if not weight_is_channels_first(node, layout):
        weight = _moved(weight, f"{node.name}_kernel", layout.rank, last=False)
    inner = node.but([data, weight, *bias], layout=Layout(layout.rank), weight_layout=None)
    inner.name += "_channels_first"
    return _moved(Ref(inner), node.name, layout.rank, last=True).node


def for_cudnn(node: Node, inputs: list[Ref], layout: Layout) -> Node:
    """cuDNN takes 2-D and 3-D data channels-last, with the weight in the same order."""
    if layout.rank == 1 or node.flag("cudnn_off"):
        return channels_first(node, inputs, layout)
    data, weight, *bias = inputs
    if weight_is_channels_first(node, layout):
        weight = _moved(weight, f"{node.name}_kernel", layout.rank, last=True)
    return node.but([data, weight, *bias], weight_layout=None)
