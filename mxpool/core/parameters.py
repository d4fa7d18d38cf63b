"""An operator's parameters: a dataclass whose fields carry their own parser and documentation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, TypeVar

from . import parsing
from .errors import OperatorError
from .layout import LAYOUTS, Layout

Self = TypeVar("Self", bound="Parameters")


def parameter(default: Any, read: Callable[[Any], Any], kind: str, doc: str) -> Any:
    return field(default=default, metadata={"read": read, "kind": kind, "doc": doc})


def sizes(doc: str) -> Any:
    return parameter((), parsing.integers, "Shape(tuple)", doc)


def flag(default: bool, doc: str) -> Any:
    return parameter(default, parsing.boolean, "boolean", doc)


def options(names: Iterable[str | None]) -> str:
    return "{" + ", ".join(map(repr, names)) + "}"


def real(default: float, doc: str) -> Any:
    return parameter(default, parsing.real, "float", doc)


def count(default: int, doc: str) -> Any:
    return parameter(default, parsing.integer, "int", doc)


def one_of(names: tuple[str, ...], doc: str) -> Any:
    return parameter(None, parsing.choice(names), options([None, *names]), doc)


def layout_parameter() -> Any:
    read = parsing.choice(LAYOUTS)
    doc = "Axis order. Defaults to channels-first."
    return parameter(None, lambda value: LAYOUTS[read(value)], options([None, *LAYOUTS]), doc)


def visible(attributes: Mapping[str, str]) -> dict[str, str]:
    """A node's attributes without those, such as __lr_mult__, that belong to MXNet."""
    return {k: v for k, v in attributes.items() if not (k.startswith("__") and k.endswith("__"))}


@cache
def _readers(owner: type) -> dict[str, Callable[[Any], Any]]:
    return {each.name: each.metadata["read"] for each in fields(owner)}


@dataclass(frozen=True)
class Parameters:
    """The order of the fields is the order of the operator's positional arguments."""

    @classmethod
    def parse(cls: type[Self], given: Mapping[str, Any]) -> Self:
        """Read parameters given as Python values or as strings. None means the default."""
        readers, values = _readers(cls), {}  # type: ignore[arg-type]
        for name, value in given.items():
            if name not in readers:
                raise OperatorError(f"{name} is not a parameter; they are {', '.join(readers)}")
            try:
                if not parsing.is_none(value):
                    values[name] = readers[name](value)
            except parsing.Expected as expected:
                raise OperatorError(f"{name} is {value!r}, but must be {expected}") from None
        return cls(**values).checked()

    @classmethod
    def documented(cls) -> tuple[tuple[str, str, str], ...]:
        """The name, type and description of each field."""
        return tuple(
            (f.name, f"{f.metadata['kind']}, optional, default={f.default!r}", f.metadata["doc"])
            for f in fields(cls)
        )

    def checked(self: Self) -> Self:
        """These parameters in their normal form, or an error if they do not go together."""
        return self

    def refuse(self, name: str, rule: str) -> OperatorError:
        value = getattr(self, name)
        shown = value if isinstance(value, Layout) else repr(value)
        return OperatorError(f"{name} is {shown}, but {rule}")
