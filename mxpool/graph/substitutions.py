"""The pass that replaces nodes of a channels-last graph by quicker ones with the same results."""

from __future__ import annotations

from collections.abc import Callable

from mxpool.core import parsing
from mxpool.core.layout import Layout
from mxpool.core.parameters import visible
from mxpool.ops.convolution.operators import FusedDense
from mxpool.ops.movement.borders import PadParams
from mxpool.ops.movement.operators import ConcatChannels
from mxpool.ops.norm.operators import FusedSoftmax

from .context import Context, Types
from .ir import Graph, Node, Ref, apply

#: Stock's slow kernels do for an array with fewer elements, which spares compiling another.
_LEAST_SIZE = 2**13
#: A larger layer would gain too little for the memory of its packed weights.
_MOST_DENSE_WEIGHTS = 2**22

Substitution = Callable[[Node, list[Ref], Types], Node | list[Ref] | None]


def _padding_convolution(node: Node, inputs: list[Ref], types: Types) -> Node | None:
    """A convolution adds an even border of zeros by itself."""
    source = inputs[0].node
    if source.op != "Pad" or not source.operator or not node.operator:
        return None
    pad = PadParams.parse(visible(source.attrs))
    widths = [before for before, after in pad.borders if before == after >= 0]
    is_zeros = not any(pad.pad_width) or (pad.mode, pad.constant_value) == ("constant", 0)
    own = node.integers("pad") or (0,) * len(widths)
    if not is_zeros or not len(pad.borders) == len(widths) == len(own):
        return None
    return node.replace(
        [*source.inputs, *inputs[1:]], pad=tuple(map(sum, zip(own, widths, strict=True)))
    )


def _merged_with_next(name: str, ref: Ref, axis: int) -> Ref:
    return apply("Reshape", name, ref, shape=(*[0] * axis, -3, -2))


def _pooling(node: Node, inputs: list[Ref], types: Types) -> list[Ref] | None:
    """For a sum or a mean that leaves the first axis and the last."""
    data = types[node.inputs[0]]
    if not 3 <= data.rank <= 5 or data.size < _LEAST_SIZE or data.dtype != "float32":
        return None
    layout, axes = Layout(data.rank - 2, True), {axis % data.rank for axis in node.integers("axis")}
    if node.flag("exclude") or not axes or not axes <= set(layout.spatial_axes):
        return None
    size = tuple(1 if axis in axes else None for axis in layout.spatial_axes)
    kind = "avg" if node.op == "mean" else "sum"
    result = apply("Pooling", node.name, *inputs, pool_type=kind, output_size=size, layout=layout)
    for axis in () if node.flag("keepdims") else sorted(axes, reverse=True):
        result.node.name += f"_with_axis{axis}"
        result = _merged_with_next(node.name, result, axis)
    return [result]


def _is_large_map(node: Node, types: Types) -> bool:
    data = types[node.inputs[0]]
    return data.rank == 4 and data.size >= _LEAST_SIZE and data.dtype == "float32"


def _upsampling(node: Node, inputs: list[Ref], types: Types) -> Node | None:
    """For a `repeat` of the rows and one of the columns, which stock does element by element."""
    pair = node, inputs[0].node
    if pair[1].op != node.op or not _is_large_map(node, types):
        return None
    axes = {each.get("axis", parsing.integer, 0) % 4 for each in pair}
    first, second = (each.get("repeats", parsing.integer, 0) for each in pair)
    if axes != {1, 2} or not first == second > 0:
        return None
    form = {"sample_type": "nearest", "scale": first, "num_args": 1, "layout": "NHWC"}
    return apply("UpSampling", node.name, *pair[1].inputs, **form).node


def _crop(node: Node, inputs: list[Ref], types: Types) -> Node | None:
    """For a map that is cut to another's height and width."""
    axes = {axis % 4 for axis in node.integers("axes")}
    if axes != {1, 2} or not _is_large_map(node, types) or types[node.inputs[1]].rank != 4:
        return None
    return node.replace(inputs, "Crop", axes=None, num_args=2, layout="NHWC")


def _dense(node: Node, inputs: list[Ref], types: Types) -> Node | None:
    data, weight = (types[ref] for ref in node.inputs[:2])
    is_stored = all(
        x.node.is_variable and x.node.attrs.get("__storage_type__", "0") == "0" for x in inputs[1:]
    )
    if not is_stored or not 0 < weight.size <= _MOST_DENSE_WEIGHTS or data.rank < 2:
        return None
    if data.rank > 2:
        if not node.flag("flatten", True):
            return None
        inputs = [apply("Flatten", f"{node.name}_matrix", inputs[0]), *inputs[1:]]
    renamed = {"num_filter": node.attrs["num_hidden"], "num_hidden": None, "flatten": None}
    return node.replace(inputs, FusedDense.name, **renamed)


def _softmax(node: Node, inputs: list[Ref], types: Types) -> Node | None:
    is_plain = all(parsing.is_none(node.attrs.get(name)) for name in ("temperature", "dtype"))
    if not is_plain or node.flag("use_length") or not types[node.inputs[0]].rank:
        return None
    return node.replace(inputs, FusedSoftmax.name, temperature=None, dtype=None, use_length=None)


def _joined_rows(node: Node, inputs: list[Ref], types: Types) -> Node | None:
    """For a concatenation of flattened maps."""
    if types[Ref(node)].rank != 2 or node.get("dim", parsing.integer, 1) not in (-1, 1):
        return None
    is_flattened = all(ref.node.op in ("Flatten", "Reshape") for ref in inputs)
    return node.replace(inputs, ConcatChannels.name, dim=None) if is_flattened else None


#: What is no quicker by itself, but lets a subgraph go on. They are for float32, with no gradient.
_MEMBERS: dict[str, Substitution] = {
    "FullyConnected": _dense,
    "softmax": _softmax,
    "Concat": _joined_rows,
}
_SUBSTITUTIONS: dict[str, Substitution] = {
    "Convolution": _padding_convolution,
    "sum": _pooling,
    "mean": _pooling,
    "repeat": _upsampling,
    "slice_like": _crop,
}


def may_substitute(graph: Graph) -> bool:
    ops = ("Pad", *_MEMBERS, *(_SUBSTITUTIONS.keys() - {"Convolution"}))
    return any(node.op in ops for node in graph.nodes) and graph.is_channels_last


def substitute(graph: Graph, context: Context) -> Graph:
    if not context.may_fuse:
        return graph
    types = context.types(graph)

    ours = graph.downstream(node for node in graph.nodes if node.operator) & types.anchored

    def rebuild(node: Node, inputs: list[Ref]) -> Node | list[Ref] | None:
        if node.op in _MEMBERS and context.forward_passes and node.inputs[0].node in ours:
            is_float = all(types[ref].dtype == "float32" for ref in node.inputs)
            return _MEMBERS[node.op](node, inputs, types) if is_float else None
        substitution = _SUBSTITUTIONS.get(node.op)
        return substitution(node, inputs, types) if substitution else None

    return graph.rebuilt(rebuild)
