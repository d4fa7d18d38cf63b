"""Mends stock's calibrated int8 convolutions, where they mix up int8 and uint8.

- A sum is written over its residual, in the residual's dtype. So a uint8 output is cut off at 127
  if the residual is int8, and an int8 output loses its negative values if the residual is uint8.
- After a ReLU the output is uint8 even if its range was calibrated as symmetric, and the next
  convolution refuses uint8 data whose range starts below 0.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .ir import Graph, Node, Ref, apply

_MIN, _MAX = "min_calib_range", "max_calib_range"
#: On a node whose range has been doubled.
_WIDENED = "__widened__"
#: The variables that the quantization pass adds for a parameter. It knows their dtypes.
_OFFLINE = re.compile(r"_quantize(_min|_max)?$")
#: From the end of a node's inputs, which are: ..., residual, data's range, residual's range.
_RESIDUAL = -5


def _dtypes(refs: list[Ref], whole: Graph) -> dict[Ref, Any]:
    graph = Graph(refs, whole.attrs)
    untyped = (node.name for node in graph.variables if "__dtype__" not in node.attrs)
    floats = {name: "float32" for name in untyped if not _OFFLINE.search(name)}
    return dict(zip(refs, graph.symbol().infer_type_partial(**floats)[1], strict=True))


def _with_signed_residual(inputs: list[Ref], name: str) -> list[Ref]:
    ends = inputs[-2:]
    values = apply("_contrib_dequantize", f"{name}_float", inputs[_RESIDUAL], *ends)
    signed = apply("_contrib_quantize", f"{name}_int8", values, *ends, out_type="int8").node
    residual, *ends = (Ref(signed, output) for output in range(3))
    return [*inputs[:_RESIDUAL], residual, *inputs[_RESIDUAL + 1 : -2], *ends]


def mended(symbol: Any) -> Any:
    """Of a graph that has been partitioned after its calibration. Before, the outputs are int32."""
    graph = Graph.of(symbol)
    nodes = [node for node in graph.nodes if node.op == "_sg_mkldnn_conv" and _MAX in node.attrs]
    if not nodes:
        return symbol
    residuals = {node: node.inputs[_RESIDUAL] for node in nodes if node.flag("with_sum")}
    dtypes = _dtypes([*map(Ref, nodes), *residuals.values()], graph)

    def mend(node: Node, inputs: list[Ref]) -> Node | None:
        if node not in nodes:
            return None
        residual = dtypes[residuals[node]] if node in residuals else None
        if dtypes[Ref(node)] == np.uint8:
            changes: dict[str, object] = {_MIN: max(float(node.attrs[_MIN]), 0.0)}
            if residual == np.int8 and _WIDENED not in node.attrs:  # then no value is above 127
                changes |= {_MAX: 2 * float(node.attrs[_MAX]), _WIDENED: True}
            return node.replace(inputs, None, **changes)
        if residual == np.uint8:
            return node.replace(_with_signed_residual(inputs, f"residual{nodes.index(node)}"))
        return None

    return graph.rebuilt(mend).symbol(like=symbol)
