"""Two passes that compute a layer on fewer positions, where only fewer are kept.

    average(convolve_1x1(x))          ->  convolve_1x1(average(x))
    convolve_1x1(layer(x), stride=2)  ->  convolve_1x1(layer(x, stride=2))

The first is DenseNet's transition, and the second the end of each stage of the first ResNets.
"""

from __future__ import annotations

import math
from collections import Counter

from mxpool.core.layout import Shape
from mxpool.core.parameters import visible
from mxpool.core.routine import Pass
from mxpool.ops.convolution.operators import Convolution, FusedConvolution
from mxpool.ops.norm.operators import FusedBatchNorm
from mxpool.ops.pooling.operators import Pooling
from mxpool.ops.pooling.params import PoolingParams

from .context import Context
from .ir import Graph, Node, Ref, apply


def _is_convolution(node: Node) -> bool:
    return node.op in (Convolution.name, FusedConvolution.name) and bool(node.operator)


def _reads_one_position(node: Node) -> bool:
    return (
        _is_convolution(node)
        and max(node.integers("kernel")) == 1
        and not any(node.integers("pad"))
    )


def _stride(node: Node) -> Shape:
    return node.integers("stride") or (1,) * len(node.integers("kernel"))


def _shrinks_by_average(node: Node) -> bool:
    """Its windows lie wholly inside the data, so the average of a bias is that bias."""
    if node.op != Pooling.name or not node.is_channels_last():
        return False
    p = PoolingParams.parse(visible(node.attrs))
    is_plain = (p.pool_type, p.pooling_convention, p.divisor) == ("avg", "valid", None)
    return is_plain and not any(p.pad + p.pad_end) and max(p.stride, default=2) > 1


def average_first(graph: Graph, context: Context) -> Graph:
    """For a graph that has no fused nodes yet."""
    uses = Counter(ref.node for ref in graph.refs())
    heads = {ref.node for ref in graph.heads}  # whose names must stay

    def rebuild(node: Node, inputs: list[Ref]) -> Node | None:
        if node.op != Pooling.name or node in heads or uses[node.inputs[0].node] > 1:
            return None
        layer = inputs[0].node
        is_plain = layer.op == Convolution.name and _reads_one_position(layer)
        if not (is_plain and max(_stride(layer)) == 1 and _shrinks_by_average(node)):
            return None
        data, *weights = layer.inputs
        return layer.replace([Ref(node.replace([data])), *weights])

    return graph.rebuilt(rebuild) if context.may_fuse else graph


def _size_source(node: Node) -> Node:
    """The earliest node that has the same positions, whatever the size of the input."""
    while node.op == FusedBatchNorm.name or (_is_convolution(node) and _keeps_size(node)):
        if node.inputs[0].output:
            break
        node = node.inputs[0].node
    return node


def _keeps_size(node: Node) -> bool:
    kernel = node.integers("kernel")
    dilate, pad = node.integers("dilate") or (1,) * 3, node.integers("pad") or (0,) * 3
    pads_all = all(d * (k - 1) == 2 * p for k, d, p in zip(kernel, dilate, pad, strict=False))
    return pads_all and max(_stride(node)) == 1 and "formula" not in node.attrs


def _may_stride(node: Node, context: Context) -> bool:
    """A residual must be sure to fit, since two lengths can be the same once they are strided."""
    if not _is_convolution(node) or "formula" in node.attrs:
        return False
    may_train = Pass.TRAIN in context.forward_passes
    if may_train and node.flag("batch_norm") and not node.flag("use_global_stats"):
        return False
    residual = node.inputs[-1]
    return not node.flag("add_residual") or (
        not residual.output and _size_source(residual.node) is _size_source(node)
    )


def stride_early(graph: Graph, context: Context) -> Graph:
    """For a fused graph in inference, since a batch's statistics need every position."""
    if not context.may_fuse or not context.forward_passes:
        return graph
    readers, heads = graph.readers(), {ref.node for ref in graph.heads}
    #: The convolutions that leave out the positions which nobody reads, each with its step.
    steps: dict[Node, Shape] = {}

    def total(node: Node) -> Shape:
        """Its stride, if its input were whole."""
        return tuple(map(math.prod, zip(_stride(node), steps.get(node, (1,) * 3), strict=False)))

    for node in reversed(graph.nodes):
        if node in heads or not _may_stride(node, context):
            continue
        wanted = {
            total(each) if not slot and _reads_one_position(each) else ()
            for each, slot in readers[node]
        }
        step = wanted.pop()
        if not wanted and max(step, default=1) > 1 and node in context.types(graph).anchored:
            steps[node] = step

    def rebuild(node: Node, inputs: list[Ref]) -> Node | None:
        if not _is_convolution(node) or not (node in steps or node.inputs[0].node in steps):
            return None
        ones = (1,) * len(total(node))
        if node in steps and node.flag("add_residual"):
            window = {"kernel": ones, "stride": steps[node], "layout": node.attrs["layout"]}
            inputs[-1] = apply(
                Pooling.name, f"{node.name}_kept", inputs[-1], pool_type="sum", **window
            )
        # An input that has been strided holds just the positions that this node reads.
        return node.replace(inputs, stride=ones if node.inputs[0].node in steps else total(node))

    return graph.rebuilt(rebuild)
