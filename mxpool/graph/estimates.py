"""Whether a graph is quicker channels-last. Times are in the values that could be transposed.

The constants are rough fits to small networks of many kinds, in inference and in training.
"""

from __future__ import annotations

import math

from mxpool.core.parameters import visible
from mxpool.ops.convolution.params import ConvolutionParams

from .context import Types
from .ir import Node, Ref

#: Choosing the variant, on each call.
_CALL = 16_000
#: Saved for each value that these write: stock converts its format, or passes over it again.
_PER_OUTPUT = {"Convolution": 1.0, "Deconvolution": 1.0, "BatchNorm": 0.5, "transpose": -1.0}
#: Saved for each multiplication of a layer that Winograd's method may take.
_PER_WINOGRAD_PRODUCT = 1 / 200
#: Lost for each one where a long window has few channels, as over text. Channels-last kernels need
#: many channels to fill their inner loop.
_PER_THIN_PRODUCT, _THIN_CHANNELS, _LONG_WINDOW = -1 / 32, 4, 128


def _per_product(node: Node, channels: int) -> float:
    kernel = node.integers("kernel")
    if node.operator and ConvolutionParams.parse(visible(node.attrs)).has_winograd_window:
        return _PER_WINOGRAD_PRODUCT
    return _PER_THIN_PRODUCT * (channels <= _THIN_CHANNELS and math.prod(kernel) > _LONG_WINDOW)


def _saved(node: Node, types: Types) -> float:
    per_output = _PER_OUTPUT.get(node.op, 0)
    if node.op == "Convolution":
        products = math.prod(types[node.inputs[1]].lengths[1:])
        channels = products // math.prod(node.integers("kernel"))
        per_output += products * _per_product(node, channels)
    return types[Ref(node)].size * per_output


def pays(types: Types) -> bool:
    """For the types of a rewritten graph."""
    return sum(_saved(node, types) for node in types.graph.nodes) > _CALL
