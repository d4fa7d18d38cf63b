"""Restates channels-last layers in the terms of stock's, where mxpool's cannot run."""

from __future__ import annotations

from mxpool.core import parsing
from mxpool.core.layout import Layout

from .ir import Node, Ref, apply
from .layout.axes import inverse, moving_channels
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


def _cudnn_takes(node: Node, layout: Layout, dtype: str) -> bool:
    """Whether MXNet's cuDNN code runs a channels-last layer, and runs it right."""
    if layout.rank != 2 or node.flag("cudnn_off") or dtype == "float64":
        return False
    # A deconvolution works out its padding for a target shape from the last two axes, and is
    # called for each group on a slice of the channels, which in NHWC is not packed.
    grouped = node.get("num_group", parsing.integer, 1) > 1
    return node.op == "Convolution" or not (grouped or any(node.integers("target_shape")))


def for_cudnn(node: Node, inputs: list[Ref], layout: Layout, dtype: str) -> Node:
    """cuDNN takes channels-last data with the weight in the same order."""
    if not _cudnn_takes(node, layout, dtype):
        return channels_first(node, inputs, layout)
    data, weight, *bias = inputs
    if weight_is_channels_first(node, layout):
        weight = _moved(weight, f"{node.name}_kernel", layout.rank, last=True)
    return node.but([data, weight, *bias], weight_layout=None)


def folds_batch_for_cudnn(node: Node) -> bool:
    """Whether it is a BatchNorm that gives cuDNN several leading axes as one batch axis."""
    if node.op != "BatchNorm" or node.flag("use_global_stats") or node.flag("cudnn_off"):
        return False
    return node.get("axis", parsing.integer, 1) not in (0, 1)


def batch_norm_for_cudnn(node: Node, inputs: list[Ref], rank: int) -> Node | list[Ref]:
    """With the channels second, since cuDNN refuses a batch of more than 65,535 in inference."""
    if not rank:
        return node.but(inputs, cudnn_off=True)
    axis = node.get("axis", parsing.integer, 1) % rank
    if axis <= 1:
        return node.but(inputs)
    order = (0, axis, *(other for other in range(1, rank) if other != axis))
    data = apply("transpose", f"{node.name}_data", inputs[0], axes=order)
    inner = node.but([data, *inputs[1:]], axis=1)
    inner.name += "_channels_first"
    output = apply("transpose", node.name, Ref(inner), axes=inverse(order))
    return [output, Ref(inner, 1), Ref(inner, 2)]
