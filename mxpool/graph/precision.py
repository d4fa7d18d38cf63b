"""The pass that runs a fused graph's convolutions in bfloat16, where that has been asked for.

Variables and outputs stay float32, and so does all of stock's arithmetic. A feature map is
bfloat16 on its way from one such convolution to another. Sums are float32 inside every kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from mxpool.core.parameters import visible
from mxpool.ops.convolution.operators import FusedDense
from mxpool.ops.elementwise.operators import Fork, FusedElementwise
from mxpool.ops.subgraph.views import VIEWS

from .context import Context, Types
from .ir import Graph, Node, Ref, apply
from .layout.options import COMPUTES_IN
from .patterns import FUSED_CONVOLUTIONS

LOW, FULL = "bfloat16", "float32"
#: With fewer, as in an image, a convolution gains nothing and its input would lose digits.
_LEAST_CHANNELS = 8
_AMP_CASTS = ("amp_cast", "amp_multicast")


def _is_convolution(node: Node) -> bool:
    return node.op in FUSED_CONVOLUTIONS and node.op != FusedDense.name


def has_amp_casts(graph: Graph) -> bool:
    return any(node.op == "amp_cast" and node.attrs["dtype"] == LOW for node in graph.nodes)


def replace_amp_casts(graph: Graph, context: Context) -> Graph:
    """Asks for bfloat16 in the convolutions that MXNet's AMP has chosen, in place of its casts.

    Those would end every fusion, and make each weight a new array on every call. A graph in which
    anything else sets a dtype is left as it is.
    """
    if not (context.may_fuse and has_amp_casts(graph)):
        return graph
    types = context.types(graph)
    sources = [node for node in graph.nodes if node.op not in _AMP_CASTS]
    setters = (node for node in sources if node.is_variable or "dtype" in node.attrs)
    if any(types[Ref(node)].dtype in (LOW, "float16") for node in setters):
        return graph

    def rebuild(node: Node, inputs: list[Ref]) -> Node | list[Ref] | None:
        if node.op in _AMP_CASTS and all(types[ref].dtype in (LOW, FULL) for ref in node.inputs):
            return inputs if node.attrs.get("dtype", FULL) in (LOW, FULL) else None
        if _is_convolution(node) and types[Ref(node)].dtype == LOW:
            return node.replace(inputs, None, **{COMPUTES_IN: LOW})
        return None

    bare = graph.rebuilt(rebuild)
    heads = (
        apply("amp_cast", f"{old.node.name}_cast", new, dtype=LOW)
        if types[old].dtype == LOW
        else new
        for old, new in zip(graph.heads, bare.heads, strict=True)
    )
    return Graph(heads, graph.attrs)


def asked(graph: Graph, context: Context) -> list[Node]:
    """The convolutions that are to compute in bfloat16 if that is quicker."""
    found = (node for node in graph.nodes if _is_convolution(node) and node.operator)
    return [node for node in found if node.attrs.get(COMPUTES_IN, context.dtype) == LOW]


def _gains(node: Node, types: Types) -> bool:
    """Channels are multiplied in pairs, but for those of a depthwise layer."""
    data = types[node.inputs[0]]
    channels, (groups,) = data.lengths[-1], node.integers("num_group", (1,))
    pairs = channels // groups % 2 == 0 or channels == groups == int(node.attrs["num_filter"])
    return data.dtype == FULL and channels >= _LEAST_CHANNELS and pairs


def _feature_maps(node: Node, types: Types, views: bool) -> list[int]:
    """The slots of the inputs that have the dtype of the result, if it can be bfloat16."""
    if views and node.op in VIEWS and node.inputs:
        return [0] * (types[node.inputs[0]].dtype == FULL)
    operator, result = node.operator, types[Ref(node)]
    if not operator or result.dtype != FULL or not operator.has_kernels(LOW, on_gpu=False):
        return []
    signature = operator.signature(operator.params.parse(visible(node.attrs)))
    slots = [n for n, name in enumerate(signature.inputs) if name not in signature.dtypes]
    if _is_convolution(node):
        return [slot for slot in slots if signature.inputs[slot] not in ("weight", "bias")]
    maps = all(types[node.inputs[slot]].rank == result.rank for slot in slots)
    is_alike = signature.dtypes.keys().isdisjoint(signature.outputs[1:])
    return slots if is_alike and (maps or node.op == FusedElementwise.name) else []


def _takers(
    graph: Graph, types: Types, convolutions: set[Node], views: bool
) -> dict[Node, list[int]]:
    """The nodes that would take bfloat16, each with its slots for it.

    They are the convolutions, and the other nodes that only takers read, so that no digit is lost
    to a reader in float32. Those may be `views`, such as reshapes, where there is no gradient.
    """
    takers: dict[Node, list[int]] = {}
    read_in_full = {ref.node for ref in graph.heads}
    for node in reversed(graph.nodes):
        may_take = node in convolutions if _is_convolution(node) else node not in read_in_full
        if slots := _feature_maps(node, types, views) if may_take else []:
            takers[node] = slots
        read_in_full |= {ref.node for slot, ref in enumerate(node.inputs) if slot not in slots}
    return takers


def lower_precision(graph: Graph, context: Context) -> Graph:
    if not (candidates := context.may_fuse and asked(graph, context)):
        return graph
    from mxpool.jit.isa import target  # Numba is slow to import, so not before it is needed

    if not target().has_bfloat16:
        context.notes.append("float32, since this processor cannot multiply bfloat16")
        return graph
    types = context.types(graph)
    convolutions = {node for node in candidates if _gains(node, types)}
    context.notes.append(
        f"in bfloat16: {len(convolutions)}, in float32: {len(candidates) - len(convolutions)}"
    )
    takers, low = _takers(graph, types, convolutions, bool(context.forward_passes)), set[Node]()
    casts: dict[tuple[Ref, str], Ref] = {}

    def dtype_of(ref: Ref) -> str:
        return LOW if ref.node in low else FULL

    def cast(old: Ref, new: Ref, dtype: str) -> Ref:
        if dtype_of(old) == dtype:
            return new
        if (old, dtype) not in casts:
            name, dtypes = f"{old.node.name}_{dtype}", f"{dtype_of(old)} {dtype}"
            casts[old, dtype] = apply(FusedElementwise.name, name, new, formula="x0", dtypes=dtypes)
        return casts[old, dtype]

    def rebuild(node: Node, inputs: list[Ref]) -> Node | None:
        slots, is_fed = takers.get(node, []), any(ref.node in low for ref in node.inputs)
        if node.op == FusedElementwise.name and (is_fed or slots):  # which takes any dtypes
            low.update([node] * bool(slots))
            return node.replace(inputs, dtypes=" ".join(map(dtype_of, (*node.inputs, Ref(node)))))
        follows = is_fed or any(_is_convolution(ref.node) for ref in node.inputs)
        if node in convolutions or (slots and follows):
            low.add(node)
        elif not is_fed:
            return None
        pairs = enumerate(zip(node.inputs, inputs, strict=True))
        inputs = [
            cast(*pair, LOW if node in low and slot in slots else FULL) for slot, pair in pairs
        ]
        if node in convolutions:
            return node.replace(inputs, FUSED_CONVOLUTIONS[node.op], weight_dtype=FULL)
        return node.replace(inputs)

    lowered = graph.rebuilt(rebuild)
    pairs = zip(graph.heads, lowered.heads, strict=True)
    lowered = Graph([cast(old, new, FULL) for old, new in pairs], graph.attrs)
    return lowered if context.forward_passes else _forked(lowered, context.types(lowered))


def _forked(graph: Graph, types: Types) -> Graph:
    """Gives each reader of a bfloat16 tensor an output of a `Fork`.

    MXNet would sum their gradients in bfloat16, and round every sum towards zero.
    """
    counts = Counter(ref for node in graph.nodes if node.operator for ref in node.inputs)
    forks: dict[Ref, Iterator[Ref]] = {}

    def branch(old: Ref, new: Ref) -> Ref:
        if counts[old] < 2 or types[old].dtype != LOW:
            return new
        if old not in forks:
            fork = apply(Fork.name, f"{old.node.name}_fork", new, num_outputs=counts[old]).node
            forks[old] = (Ref(fork, output) for output in range(counts[old]))
        return next(forks[old])

    def rebuild(node: Node, inputs: list[Ref]) -> Node | None:
        return node.replace(map(branch, node.inputs, inputs)) if node.operator else None

    return graph.rebuilt(rebuild)
