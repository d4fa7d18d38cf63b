"""Reading a saved graph and its parameters.

MXNet follows the node numbers in a graph unchecked, so a damaged file can crash it. They are
checked here before it sees them. Upgrading the graphs of older versions is left to MXNet.
"""

from __future__ import annotations

import ctypes
import json
import re
from pathlib import Path
from typing import Any

import mxnet as mx

from mxpool.core.layout import Shape
from mxpool.core.parameters import visible

from .errors import REFUSALS, GraphError, cause_of
from .ir import Graph, Node

#: Attributes for which MXNet makes a list of that length, and how long it may be.
_COUNTS = ("num_args", "num_arrays", "num_outputs", "num_tensors", "num_weights", "sections")
_MAX_COUNT = 2**16


def _listed(owner: Any, key: str, where: str) -> list[Any]:
    if not isinstance(owner, dict) or not isinstance(owner.get(key), list):
        raise GraphError(f"{where} has no list of {key}")
    return list(owner[key])


def _check_references(entries: list[Any], limit: int, where: str) -> None:
    for entry in entries:
        numbers = entry if isinstance(entry, list) else [entry]
        whole = numbers and all(type(n) is int and 0 <= n < 2**31 for n in numbers)
        if not whole or numbers[0] >= limit:
            raise GraphError(f"{where} refers to {entry}, which is not one of the nodes before it")


def _check_structure(saved: Any) -> None:
    nodes = _listed(saved, "nodes", "it")
    for number, node in enumerate(nodes):
        where = f"node {number}"
        inputs = _listed(node, "inputs", where)
        _check_references(inputs, number, where)
        if inputs and node.get("op") == "null":
            raise GraphError(f"{where} is a variable, but has inputs")
        if (op := str(node.get("op"))).startswith("_backward_"):
            raise GraphError(f"{where} is {op}, a gradient, which is never saved")
        if op.startswith("_sg_") and not node.get("subgraphs"):
            raise GraphError(f"{where} is {op}, but has no subgraph")
        if "control_deps" in node:
            _check_references(_listed(node, "control_deps", where), number, where)
        for body in _listed(node, "subgraphs", where) if "subgraphs" in node else ():
            _check_structure(body)
        for attrs in (node.get(key) for key in ("attrs", "attr", "param")):
            for name in attrs.keys() & _COUNTS if isinstance(attrs, dict) else ():
                count = re.fullmatch(r"\s*([0-9]{1,9})L?\s*", str(attrs[name]))
                if not count or int(count[1]) > _MAX_COUNT:
                    raise GraphError(
                        f"{where} has {name}={attrs[name]}, but it must be from 0 to {_MAX_COUNT}"
                    )
    for key in ("heads", "arg_nodes"):
        _check_references(_listed(saved, key, "it"), len(nodes), f"its list of {key}")
    if not saved["heads"]:
        raise GraphError("it has no outputs")


def _arity(node: Node) -> tuple[int, int]:
    """How many inputs and outputs the operator has, with these attributes."""
    if node.is_variable:
        return 0, 1
    handle, attrs = ctypes.c_void_p(), visible(node.attrs)
    mx.base.check_call(mx.base._LIB.NNGetOpHandle(node.op.encode(), ctypes.byref(handle)))
    create = mx.sym._internal._symbol_creator
    alone = create(handle.value, [], {}, list(attrs), list(attrs.values()), "alone", False, False)
    return len(alone.list_inputs()), len(alone)


def _check_arities(graph: Graph) -> None:
    outputs = {}
    for node in graph.nodes:
        inputs, outputs[node] = (len(node.inputs), _MAX_COUNT) if node.subgraphs else _arity(node)
        if inputs != len(node.inputs):
            raise GraphError(f"{node} has {len(node.inputs)} inputs, but takes {inputs}")
    for ref in graph.refs():
        if ref.output >= outputs[ref.node]:
            raise GraphError(f"{ref.node} has no output {ref.output}")


def parse_graph(content: bytes) -> Any:
    """The Symbol in a ``-symbol.json`` file of any version of MXNet."""
    try:
        saved = json.loads(content, strict=False)
    except (ValueError, RecursionError) as error:
        raise GraphError(f"it is not JSON ({error})") from None
    _check_structure(saved)
    try:
        symbol = mx.sym.load_json(json.dumps(saved, ensure_ascii=False))
        _check_arities(Graph.of(symbol))
    except REFUSALS as error:
        raise GraphError(cause_of(error)) from None
    return symbol


def read_graph(path: Path) -> Any:
    try:
        return parse_graph(path.read_bytes())
    except GraphError as error:
        raise GraphError(f"{path} is not an MXNet graph: {error}") from None


def read_shapes(path: Path) -> dict[str, Shape]:
    """The shape of each array in a ``.params`` file, by its name less any ``arg:`` or ``aux:``."""
    path.open("rb").close()  # for the operating system's own words, if it cannot be read
    cause = ""
    for numpy_shapes in (False, True):  # a file loads only in the mode that it was saved in
        try:
            with mx.util.np_shape(numpy_shapes):
                arrays = mx.nd.load(str(path.resolve()))
                if not isinstance(arrays, dict):
                    raise GraphError("its arrays have no names")
                return {re.sub("^(arg|aux):", "", k): v.shape for k, v in arrays.items()}
        except REFUSALS as error:
            cause = cause or cause_of(error)
    raise GraphError(f"{path} is not an MXNet parameter file, or is damaged: {cause}")
