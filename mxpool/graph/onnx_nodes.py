"""Writes the ONNX nodes for one MXNet node, inside `mx.onnx.export_model`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from mxpool.core.layout import UNKNOWN, Shape


class Writer:
    """`context` is the keywords that MXNet hands to a converter. Tensors are their names."""

    def __init__(self, node: dict[str, Any], context: dict[str, Any]) -> None:
        self.node, self.context = node, context
        self.name: str = node["name"]
        self.nodes: list[Any] = []
        sources = [context["outputs_lookup"][entry[0]][entry[1]] for entry in node["inputs"]]
        self.inputs: list[str] = [source.name for source in sources]
        self.dtype: np.dtype = sources[0].dtype
        self.opset: int = context["opset_version"]

    def refuse(self, why: str) -> NotImplementedError:
        return NotImplementedError(f"ONNX cannot express {self.node['op']} node {self.name}: {why}")

    def add(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """A node's output, or all of them. An input that is not a name becomes a constant."""
        from onnx import helper

        tensors = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        names = [f"{self.name}/{len(self.nodes)}.{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, tensors, names, names[0], **attributes))
        return names if outputs > 1 else names[0]

    def _constant(self, value: Any) -> str:
        from onnx import numpy_helper

        return str(self.add("Constant", value=numpy_helper.from_array(np.asarray(value))))

    def reduce(self, op: str, x: str, axes: Sequence[int], keep: bool) -> str:
        as_input = self.opset >= (13 if op == "ReduceSum" else 18)
        if as_input:
            return str(self.add(op, x, np.array(axes, np.int64), keepdims=int(keep)))
        return str(self.add(op, x, axes=list(axes), keepdims=int(keep)))

    def cast(self, x: str, dtype: Any) -> str:
        from onnx import helper

        return str(self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))))

    def publish(self, x: str, suffix: str = "") -> None:
        """Give a tensor a name that MXNet's exporter looks for."""
        from onnx import helper

        self.nodes.append(
            helper.make_node("Identity", [x], [self.name + suffix], self.name + suffix)
        )

    def input_shape(self) -> Shape | None:
        """As far as it follows from the exported graph's inputs, whose axes may be dynamic."""
        from onnx import ValueInfoProto

        known = {name: weight.shape for name, weight in self.context["weights"].items()}
        for info in self.context["proc_nodes"]:
            if isinstance(info, ValueInfoProto):
                dims = info.type.tensor_type.shape.dim
                known[info.name] = tuple(dim.dim_value or UNKNOWN for dim in dims)
        nodes = self.context["mx_graph"]
        graph = {
            "nodes": nodes,
            "arg_nodes": [index for index, node in enumerate(nodes) if node["op"] == "null"],
            "heads": self.node["inputs"][:1],
            "attrs": {"mxnet_version": ["int", 10901]},
        }
        with mx.np_shape(any(UNKNOWN in shape for shape in known.values()) or mx.is_np_shape()):
            source = mx.sym.load_json(json.dumps(graph))
            given = {name: known[name] for name in source.list_inputs() if name in known}
            try:
                shape = source.infer_shape_partial(**given)[1][0]
            except mx.MXNetError:  # some operators reject an axis of unknown length
                return None
        return tuple(n if n > 0 else UNKNOWN for n in shape) if shape else None
