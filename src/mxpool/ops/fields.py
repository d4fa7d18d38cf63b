"""Dataclass fields that carry their own reader and documentation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, fields
from functools import cache
from typing import Any

from . import spelling
from .errors import PoolingError
from .layout import LAYOUTS


def parameter(default: Any, read: Callable[[Any], Any], kind: str, doc: str) -> Any:
    return field(default=default, metadata={"read": read, "kind": kind, "doc": doc})


def sizes(doc: str) -> Any:
    return parameter((), spelling.integers, "Shape(tuple)", doc)


def flag(default: bool, doc: str) -> Any:
    return parameter(default, spelling.boolean, "boolean", doc)


def options(names: Iterable[str | None]) -> str:
    return "{" + ", ".join(map(repr, names)) + "}"


def layout_parameter() -> Any:
    read = spelling.choice(LAYOUTS)
    doc = "Axis order. Defaults to channels-first."
    return parameter(None, lambda value: LAYOUTS[read(value)], options([None, *LAYOUTS]), doc)


@cache
def _readers(owner: type) -> dict[str, Callable[[Any], Any]]:
    return {each.name: each.metadata["read"] for each in fields(owner)}


def read_all(owner: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The values for `owner`'s fields. One given as None is left out, to take its default."""
    readers, values = _readers(owner), {}
    for name, value in given.items():
        if name not in readers:
            raise PoolingError(f"{name} is not a parameter; they are {', '.join(readers)}")
        try:
            if not spelling.is_none(value):
                values[name] = readers[name](value)
        except spelling.Expected as expected:
            raise PoolingError(f"{name} is {value!r}, but must be {expected}") from None
    return values


def documented(owner: type) -> tuple[tuple[str, str, str], ...]:
    """The name, type and description of each field."""
    return tuple(
        (f.name, f"{f.metadata['kind']}, optional, default={f.default!r}", f.metadata["doc"])
        for f in fields(owner)
    )
