"""A symbol's graph as plain Python objects, which a pass can read and rebuild."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import mxnet as mx

from mxpool.core import parsing
from mxpool.core.layout import LAYOUTS, Layout
from mxpool.core.operator import Operator
from mxpool.ops.registry import operator_for

from .errors import REFUSALS, GraphError, cause_of

Value = TypeVar("Value")
_RANDOM = re.compile(
    "random|_sample_|shuffle|Dropout|RNN|_npi_(normal|uniform|choice|multinomial|bernoulli)"
)


class Ref(NamedTuple):
    """One output of a node."""

    node: Node
    output: int = 0
    #: How many times an operator has written to this variable, as BatchNorm does to its statistics.
    version: int = 0


@dataclass(eq=False)
class Node:
    op: str
    name: str
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: list[Ref] = field(default_factory=list, repr=False)
    #: The bodies of control flow and of partitioned operators, as MXNet saved them.
    subgraphs: list[Any] = field(default_factory=list, repr=False)

    @property
    def is_variable(self) -> bool:
        return self.op == "null"

    @property
    def is_random(self) -> bool:
        return bool(_RANDOM.search(self.op)) or self.attrs.get("act_type") == "rrelu"

    @property
    def operator(self) -> Operator[Any] | None:
        """Its definition, if mxpool runs it."""
        return operator_for(self.op, self.attrs)

    @property
    def fallback_layout(self) -> Layout | None:
        """Its layout, if it is channels-last and stock needs it restated, as a convolution does."""
        operator = self.operator
        if operator and operator.fallback_layouts and self.is_channels_last():
            return LAYOUTS[self.attrs["layout"]]
        return None

    def is_channels_last(self, input_name: str = "data") -> bool:
        """Whether it is mxpool's, and takes this input with its channels last."""
        if not (operator := self.operator):
            return False
        own = self.attrs.get(operator.fallback_layouts.get(input_name, "layout"))
        order = self.attrs.get("layout", "") if parsing.is_none(own) else str(own)
        return order.endswith(("C", "I"))  # as in NHWC, and in a weight's OHWI

    def nested(self) -> Iterator[Node]:
        """The nodes of its bodies, and of theirs."""
        for body in self.subgraphs:
            for node in Graph.of_saved(body).nodes:
                yield from (node, *node.nested())

    def __str__(self) -> str:
        return f"{'input' if self.is_variable else self.op} {self.name!r}"

    def get(self, name: str, read: Callable[[str], Value], default: Value) -> Value:
        """An attribute, through one of the readers in `parsing`."""
        text = self.attrs.get(name)
        if text is None or parsing.is_none(text):
            return default
        try:
            return read(text)
        except parsing.Expected as expected:
            raise GraphError(f"{self}: {name} is {text}, but must be {expected}") from None

    def flag(self, name: str, default: bool = False) -> bool:
        return self.get(name, parsing.boolean, default)

    def integers(self, name: str, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        return self.get(name, parsing.integers, default)

    def entries(self, name: str) -> list[str]:
        return self.get(name, parsing.entries, list[str]())

    def replace(self, inputs: Iterable[Ref], op: str | None = None, **changes: object) -> Node:
        """A copy on other inputs, with some attributes set, or removed where they are None."""
        attrs = {k: str(v) for k, v in {**self.attrs, **changes}.items() if v is not None}
        return Node(op or self.op, self.name, attrs, list(inputs), self.subgraphs)


def apply(op: str, name: str, *inputs: Ref, **attrs: object) -> Ref:
    """The output of a new node, which is on its first input's device, and in the same loop body."""
    source = inputs[0].node.attrs if inputs else {}
    scope: dict[str, str] = {
        k: v for k, v in source.items() if k in ("__ctx_group__", "__subgraph_name__")
    }
    return Ref(Node(op, name, scope).replace(inputs, None, **attrs))


def copied(name: str, ref: Ref) -> Ref:
    """The same values in another array. Stock's fusion pass can break a graph at a `_copy`."""
    return apply("_mul_scalar", name, ref, scalar=1)


class Graph:
    """The nodes that `heads` depend on. They are in MXNet's order, each after its inputs."""

    def __init__(self, heads: Iterable[Ref], attrs: dict[str, Any]) -> None:
        self.heads, self.attrs = list(heads), attrs
        self.nodes: list[Node] = []
        #: If `rebuilt` made it: what has become of a tensor of the graph before.
        self.successor: Callable[[Ref], Ref] = lambda ref: ref
        seen = set()
        stack = [(head.node, False) for head in reversed(self.heads)]
        while stack:
            node, inputs_done = stack.pop()
            if inputs_done:
                self.nodes.append(node)
            elif node not in seen:
                seen.add(node)
                stack += [(node, True), *((ref.node, False) for ref in reversed(node.inputs))]

    @classmethod
    def of(cls, symbol: Any, merge_variables: bool = False) -> Graph:
        """With `merge_variables`, those of one name become one, as Gluon takes them to be."""
        saved = json.loads(symbol.tojson(remove_amp_cast=False), strict=False)
        return cls.of_saved(saved, merge_variables)

    @classmethod
    def of_saved(cls, saved: dict[str, Any], merge_variables: bool = False) -> Graph:
        """From the JSON that MXNet writes for a symbol, or for the body of a node."""
        nodes: list[Node] = []
        variables: dict[str, Node] = {}

        def refs(entries: list[list[int]]) -> list[Ref]:
            return [Ref(nodes[number], *rest) for number, *rest in entries]

        for entry in saved["nodes"]:
            node = Node(entry["op"], entry["name"], entry.get("attrs", {}), refs(entry["inputs"]))
            node.subgraphs = entry.get("subgraphs", [])
            if merge_variables and node.is_variable:
                node = variables.setdefault(node.name, node)
            nodes.append(node)
        return cls(refs(saved["heads"]), saved.get("attrs", {}))

    @property
    def variables(self) -> list[Node]:
        return [node for node in self.nodes if node.is_variable]

    @property
    def is_channels_last(self) -> bool:
        """Whether it takes a channels-last image, or computes on one with mxpool's operators."""
        declared = (LAYOUTS.get(node.attrs.get("__layout__", "")) for node in self.variables)
        takes = (layout and layout.channels_last for layout in declared)
        return any(takes) or any(node.is_channels_last() for node in self.nodes)

    def keeps_order_of(self, other: Graph) -> bool:
        """Callers pass variables' arrays in order, and random nodes draw in turn from a seed."""
        mine, theirs = ([n.name for n in each.nodes if n.is_random] for each in (self, other))
        return self.variables == other.variables and mine == theirs

    def refs(self) -> list[Ref]:
        """Each use of a tensor, as the graph's output or as a node's input."""
        return [*self.heads, *(ref for node in self.nodes for ref in node.inputs)]

    def bodies(self, node: Node) -> list[Graph]:
        return [Graph.of_saved({**body, "attrs": self.attrs}) for body in node.subgraphs]

    def downstream(self, sources: Iterable[Node]) -> set[Node]:
        """These nodes, and all that depend on them."""
        found = set(sources)
        for node in self.nodes:
            if any(ref.node in found for ref in node.inputs):
                found.add(node)
        return found

    def readers(self) -> dict[Node, list[tuple[Node, int]]]:
        """For each node, the nodes that read any output of it, and as which of their inputs."""
        readers = defaultdict(list)
        for node in self.nodes:
            for slot, ref in enumerate(node.inputs):
                readers[ref.node].append((node, slot))
        return readers

    def rebuilt(self, rebuild: Callable[[Node, list[Ref]], Node | list[Ref] | None]) -> Graph:
        """With each node replaced by `rebuild(node, its new inputs)`; itself, if none changes.

        That gives a node, or what stands for each of the node's outputs, or None to keep it.
        """
        made: dict[Node, Node | list[Ref]] = {}

        def new(ref: Ref) -> Ref:
            if (now := made.get(ref.node)) is None:
                return ref
            return now[ref.output] if isinstance(now, list) else Ref(now, ref.output, ref.version)

        for node in self.nodes:
            inputs = list(map(new, node.inputs))
            if now := rebuild(node, inputs):
                made[node] = now
            elif inputs != node.inputs:
                made[node] = node.replace(inputs)
        if not made:
            return self
        result = Graph(map(new, self.heads), self.attrs)
        result.successor = new
        return result

    def json(self) -> str:
        numbers = {node: number for number, node in enumerate(self.nodes)}

        def entries(refs: list[Ref]) -> list[list[int]]:
            return [[numbers[node], output, version] for node, output, version in refs]

        nodes = [
            {"op": node.op, "name": node.name, "attrs": node.attrs, "inputs": entries(node.inputs)}
            | ({"subgraphs": node.subgraphs} if node.subgraphs else {})
            for node in self.nodes
        ]
        saved = {
            "nodes": nodes,
            "arg_nodes": [numbers[node] for node in self.variables],
            "heads": entries(self.heads),
            "attrs": self.attrs,
        }
        return json.dumps(saved, ensure_ascii=False)  # MXNet does not read \u escapes

    def symbol(self, like: Any = None) -> Any:
        """A Symbol, of NumPy's kind if `like` is."""
        try:
            symbol = mx.sym.load_json(self.json())
        except REFUSALS as error:
            raise GraphError(f"MXNet refuses the rewritten graph: {cause_of(error)}") from error
        return symbol.as_np_ndarray() if isinstance(like, mx.sym.np._Symbol) else symbol
