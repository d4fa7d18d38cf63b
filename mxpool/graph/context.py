"""What a pass knows besides the graph: the device, the options, and shapes and dtypes."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx
import numpy as np

from mxpool.core.dtypes import dtype_name
from mxpool.core.layout import UNKNOWN, Shape
from mxpool.core.routine import Pass

from .ir import Graph, Node, Ref

_DTYPE_CODES = {
    dtype_name(dtype): code for dtype, code in mx.nd.ndarray._DTYPE_NP_TO_MX.items() if dtype
}


class TensorType:
    """A tensor's dtype and shape. An unknown dtype is "", and an unknown rank is 0."""

    def __init__(self, dtype: Any, shape: Shape | None) -> None:
        self.dtype = "" if dtype is None else dtype_name(dtype)
        self.rank = len(shape or ())
        self._shape = shape or ()
        self.shape_was_read = False
        #: For estimates of time, on which no result depends. An unknown length is 0.
        self.lengths = [max(length, 0) for length in shape or (0,)]
        self.size = math.prod(self.lengths)

    @property
    def shape(self) -> Shape:
        """Lengths may be `UNKNOWN`. Reading it ties the passes' result to these inputs' sizes."""
        self.shape_was_read = True
        return self._shape if mx.is_np_shape() else tuple(n or UNKNOWN for n in self._shape)


class Types:
    """The type of each tensor of a graph, by MXNet's inference, which raises if nothing fits."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], dtypes: Mapping[str, Any]):
        def declare(node: Node, _: list[Ref]) -> Node | None:
            # As attributes, because infer_type ignores an argument that is bfloat16.
            given: dict[str, object] = {}
            if node.is_variable and node.name in shapes:
                given["__shape__"] = tuple(shapes[node.name])
            if node.is_variable and node.name in dtypes:
                given["__dtype__"] = _DTYPE_CODES[dtype_name(np.dtype(dtypes[node.name]))]
            return node.replace((), None, **given) if given else None

        refs = list(dict.fromkeys(graph.refs()))
        symbol = Graph(refs, graph.attrs).rebuilt(declare).symbol()
        found_dtypes = symbol.infer_type_partial()[1] or [None] * len(refs)
        found_shapes = symbol.infer_shape_partial()[1] or [None] * len(refs)
        self.graph = graph
        self.tensors = {
            (ref.node, ref.output): TensorType(dtype, shape)
            for ref, dtype, shape in zip(refs, found_dtypes, found_shapes, strict=True)
        }
        #: The nodes that depend on a variable whose shape was given.
        self.anchored = graph.downstream(node for node in graph.variables if node.name in shapes)

    def carried_to(self, graph: Graph) -> Types:
        """For a graph that was rebuilt from this one's, with no change in any tensor's type."""
        carried = copy.copy(self)
        carried.graph = graph
        carried.tensors = {graph.successor(Ref(*ref))[:2]: t for ref, t in self.tensors.items()}
        carried.anchored = {graph.successor(Ref(node)).node for node in self.anchored}
        return carried

    def __getitem__(self, ref: Ref) -> TensorType:
        return self.tensors.get((ref.node, ref.output)) or TensorType(None, None)


@dataclass
class Context:
    """For one run of the passes."""

    on_gpu: bool
    #: Of some variables, by name.
    shapes: Mapping[str, Shape]
    dtypes: Mapping[str, Any]
    fuse: bool = True
    #: The only ones that the graph will run, if it is known that it is never differentiated.
    forward_passes: tuple[Pass, ...] = ()
    #: Whether to try acceleration.
    accelerate: bool = False
    #: What convolutions compute in, unless they say so themselves.
    dtype: str = "float32"
    #: What the passes have done, for the report; and whether that includes acceleration.
    notes: list[str] = field(default_factory=list, init=False)
    accelerated: bool = field(default=False, init=False)
    _inferred: list[Types] = field(default_factory=list, init=False)

    @classmethod
    def of_arrays(cls, on_gpu: bool, arrays: Mapping[str, Any]) -> Context:
        shapes = {name: array.shape for name, array in arrays.items()}
        return cls(on_gpu, shapes, {name: array.dtype for name, array in arrays.items()})

    @property
    def may_fuse(self) -> bool:
        return self.fuse and not self.on_gpu and os.environ.get("MXPOOL_FUSION") != "0"

    def types(self, graph: Graph) -> Types:
        """Inferred again only if a pass has changed the graph."""
        if not self._inferred or self._inferred[-1].graph is not graph:
            self._inferred.append(Types(graph, self.shapes, self.dtypes))
        return self._inferred[-1]

    def with_same_types(self, before: Graph, rebuilt: Graph) -> Graph:
        """Gives `rebuilt`, whose types are now known without inference."""
        if rebuilt is not before:
            self._inferred.append(self.types(before).carried_to(rebuilt))
        return rebuilt

    def sized_variables(self) -> set[str]:
        """Those whose lengths the passes' result may depend on, and not only their ranks."""
        tensors = (pair for types in self._inferred for pair in types.tensors.items())
        read = [node for (node, _), tensor in tensors if tensor.shape_was_read]
        if all(node.is_variable for node in read):
            return {node.name for node in read}
        return set(self.shapes)  # inference also runs backwards, so any of them may count
