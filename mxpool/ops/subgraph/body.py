"""The nodes of a subgraph. Its tensors are numbered: the inputs, and then each member's outputs."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Shape
from mxpool.core.operator import Operator, Signature

from ..use import infer_shapes

#: The members' shapes and routines that are kept. Deep layers see the same few at many image sizes.
REMEMBERED = 1024


class Written(NamedTuple):
    """A member, as the graph's node has it."""

    op: str
    name: str
    attributes: Mapping[str, str]
    inputs: Sequence[int]


def text_of(members: Sequence[Written], outputs: Sequence[int], dtypes: Sequence[str]) -> str:
    """`dtypes` are every tensor's. Members that are alike share their operator and attributes."""
    kinds: dict[tuple[Any, ...], int] = {}
    listed = [
        (kinds.setdefault((op, *attributes.items()), len(kinds)), name, inputs)
        for op, name, attributes, inputs in members
    ]
    return json.dumps([list(kinds), listed, outputs, dtypes], separators=(",", ":"))


@dataclass(frozen=True, eq=False)
class Kind:
    operator: Operator[Any]
    params: Any
    signature: Signature


@lru_cache(maxsize=REMEMBERED)
def _inferred(kind: Kind, *given: Shape | None) -> list[tuple[str, Shape]]:
    """The shapes that are new, given those of its inputs and outputs."""
    names = kind.signature.inputs + kind.signature.outputs
    known = {name: shape for name, shape in zip(names, given, strict=True) if shape is not None}
    found = infer_shapes(kind.operator, kind.params, kind.signature, known)
    return [(name, found[name]) for name in names if found.get(name) != known.get(name)]


class Member(NamedTuple):
    kind: Kind
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    #: The same, by the name that its operator has for each.
    tensors: dict[str, int]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except OperatorError as error:
            raise OperatorError(f"{self.name}: {error}") from None


class Body(NamedTuple):
    members: list[Member]
    #: The number of inputs.
    inputs: int
    outputs: list[int]
    dtypes: list[str]

    @classmethod
    def of(cls, text: str, operators: Mapping[str, Operator[Any]]) -> Body:
        listed_kinds, listed, outputs, dtypes = json.loads(text)
        kinds, members = [], []
        for op, *attributes in listed_kinds:
            params = operators[op].params.parse(dict(attributes))
            kinds.append(Kind(operators[op], params, operators[op].signature(params)))
        counts = [len(kinds[number].signature.outputs) for number, *_ in listed]
        first = inputs = len(dtypes) - sum(counts)
        for (number, name, read), count in zip(listed, counts, strict=True):
            kind, written = kinds[number], tuple(range(first, first + count))
            tensors = dict(zip(kind.signature.arrays, (*read, *written), strict=False))
            members.append(Member(kind, name, tuple(read), written, tensors))
            first += count
        return cls(members, inputs, outputs, dtypes)

    @property
    def auxiliary(self) -> list[int]:
        found = (m.tensors[name] for m in self.members for name in m.kind.signature.auxiliary)
        return sorted({tensor for tensor in found if tensor < self.inputs})

    def shapes(self, known: Mapping[int, Shape]) -> dict[int, Shape]:
        """All that follows from the members' rules, which may run either way."""
        shapes, before = dict(known), None
        while shapes != before:
            before = dict(shapes)
            for member in self.members:
                tensors = member.tensors
                with member.blamed():
                    found = _inferred(member.kind, *map(shapes.get, tensors.values()))
                shapes.update((tensors[name], shape) for name, shape in found)
            if len(shapes) == len(self.dtypes) and not any(UNKNOWN in x for x in shapes.values()):
                break
        return shapes
