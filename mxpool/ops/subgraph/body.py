"""The nodes of a subgraph. Its tensors are numbered: the inputs, and then each member's outputs."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Shape
from mxpool.core.operator import Operator, Signature

from ..use import infer_shapes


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


class Member(NamedTuple):
    kind: Kind
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def tensors(self) -> dict[str, int]:
        """By the name that its operator has for each."""
        return dict(zip(self.kind.signature.arrays, self.inputs + self.outputs, strict=False))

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
            members.append(
                Member(kinds[number], name, tuple(read), tuple(range(first, first + count)))
            )
            first += count
        return cls(members, inputs, outputs, dtypes)

    @property
    def auxiliary(self) -> list[int]:
        found = (m.tensors[name] for m in self.members for name in m.kind.signature.auxiliary)
        return sorted({tensor for tensor in found if tensor < self.inputs})

    def shapes(self, known: Mapping[int, Shape]) -> dict[int, Shape]:
        """All that follows from the members' rules, which may run either way."""
        shapes, before = dict(known), None
        remembered: dict[tuple[Any, ...], dict[str, Shape]] = {}
        while shapes != before:
            before = dict(shapes)
            for member in self.members:
                tensors, kind = member.tensors, member.kind
                given = {
                    name: shapes[tensor] for name, tensor in tensors.items() if tensor in shapes
                }
                if (key := (kind, *given.items())) not in remembered:
                    with member.blamed():
                        remembered[key] = infer_shapes(
                            kind.operator, kind.params, kind.signature, given
                        )
                shapes |= {
                    tensors[k]: shape for k, shape in remembered[key].items() if k in tensors
                }
            if len(shapes) == len(self.dtypes) and not any(UNKNOWN in x for x in shapes.values()):
                break
        return shapes
