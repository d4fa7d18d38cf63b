"""The dtype and the rank of each node's output, by MXNet's own inference."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from mxpool.core.layout import Shape

from .ir import Graph, Node, Ref


class Facts(NamedTuple):
    """About the first output of a node."""

    #: Empty if it is not known.
    dtype: str
    #: 0 if it is not known.
    rank: int
    #: Whether it depends on a variable whose shape was given. If not, its readers may set it.
    has_source: bool


def _name(dtype: Any) -> str:
    return "" if dtype is None else str((np.dtype(dtype).names or [np.dtype(dtype).name])[0])


def infer(
    graph: Graph, shapes: Mapping[str, Shape], dtypes: Mapping[str, Any]
) -> dict[Node, Facts]:
    """Given those of some variables. Raises MXNetError if they do not fit the graph."""
    codes = {_name(dtype): code for code, dtype in mx.nd.ndarray._DTYPE_MX_TO_NP.items()}

    def declare(variable: Node) -> Node:
        # As attributes, because infer_type ignores an argument that is bfloat16.
        given: dict[str, object] = {}
        if variable.name in shapes:
            given["__shape__"] = tuple(shapes[variable.name])
        if variable.name in dtypes:
            given["__dtype__"] = codes[_name(dtypes[variable.name])]
        return variable.but((), None, **given)

    operators = [node for node in graph.nodes if not node.is_variable]
    everything = Graph(map(Ref, operators), graph.attrs)
    symbol = everything.rebuilt(lambda node, new: node.but(map(new, node.inputs)), declare).symbol()
    types = symbol.infer_type_partial()[1] or [None] * len(operators)
    inferred = symbol.infer_shape_partial()[1] or [None] * len(operators)
    sourced = {node for node in graph.variables if node.name in shapes}
    for node in operators:
        if any(ref.node in sourced for ref in node.inputs):
            sourced.add(node)
    return {
        node: Facts(_name(dtype), len(shape or ()), node in sourced)
        for node, dtype, shape in zip(operators, types, inferred, strict=True)
    }
