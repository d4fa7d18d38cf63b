"""The pass that replaces nodes of a channels-last graph by quicker ones with the same results."""

from __future__ import annotations

from collections.abc import Callable

from mxpool.core import parsing
from mxpool.core.layout import Layout
from mxpool.core.parameters import visible
from mxpool.ops.movement.borders import PadParams

from .context import Context, Types
from .ir import Graph, Node, Ref, apply

#: Stock's slow kernels do for an array with fewer elements, which spares compiling another.
_LEAST_SIZE = 2**13
#: The gradient of each part of a split is as large as the whole.
_MOST_PARTS = 4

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


def _slices(node: Node, inputs: list[Ref], types: Types) -> list[Ref] | None:
    """For a split of the last axis, which stock does element by element."""
    data, parts = types[node.inputs[0]], node.get("num_outputs", parsing.integer, 0)
    last = data.rank - 1
    if node.get("axis", parsing.integer, 1) not in (-1, last) or node.flag("squeeze_axis"):
        return None
    is_output = any(head.node is node for head in types.graph.heads)  # whose names must stay
    if is_output or parts > _MOST_PARTS or data.size < _LEAST_SIZE:
        return None
    whole = apply("Reshape", f"{node.name}_parts", *inputs, shape=(*[0] * last, -4, parts, -1))
    cuts = (
        apply("slice_axis", f"{node.name}_cut{n}", whole, axis=last, begin=n, end=n + 1)
        for n in range(parts)
    )
    return [_merged_with_next(f"{node.name}_part{n}", cut, last) for n, cut in enumerate(cuts)]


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


_SUBSTITUTIONS: dict[str, Substitution] = {
    "Convolution": _padding_convolution,
    "sum": _pooling,
    "mean": _pooling,
    "SliceChannel": _slices,
    "repeat": _upsampling,
    "slice_like": _crop,
}


def may_substitute(graph: Graph) -> bool:
    ops = ("Pad", *(_SUBSTITUTIONS.keys() - {"Convolution"}))
    return any(node.op in ops for node in graph.nodes) and graph.is_channels_last


def substitute(graph: Graph, context: Context) -> Graph:
    if not context.may_fuse:
        return graph
    types = context.types(graph)

    def rebuild(node: Node, inputs: list[Ref]) -> Node | list[Ref] | None:
        substitution = _SUBSTITUTIONS.get(node.op)
        if substitution is _slices and context.forward_passes:
            return None  # a subgraph splits without copying
        return substitution(node, inputs, types) if substitution else None

    return graph.rebuilt(rebuild)
