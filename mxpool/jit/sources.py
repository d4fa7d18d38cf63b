"""The source files that a kernel is made from, so that only a change in those compiles it again."""

from __future__ import annotations

import dataclasses
import hashlib
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import FunctionType

_PACKAGE = __name__.partition(".")[0]
#: Parsing whole files would take longer than loading the kernels does.
_IMPORT = re.compile(r"^ *(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)
_NAME = re.compile(r"#.*|([\w.]+)(?: as \w+)?")


@cache
def _file(module: str) -> Path | None:
    """None unless it is one of this package's modules."""
    top, *rest = module.split(".")
    if top != _PACKAGE:
        return None
    stem = Path(sys.modules[top].__path__[0], *rest)
    return next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)


@cache
def _read(module: str) -> tuple[bytes, set[str]]:
    """The hash of its source, and the modules that it imports anywhere in it."""
    if not (file := _file(module)):
        return b"", set()
    source, imported = file.read_bytes(), set()
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    for origin, listed in _IMPORT.findall(source.decode()):
        names = filter(None, _NAME.findall(listed))
        if origin:
            parent = resolve_name(origin, package)
            imported |= {f"{parent}.{n}" if _file(f"{parent}.{n}") else parent for n in names}
        else:
            imported.update(names)
    return hashlib.sha256(source).digest(), imported


def _homes(thing: object) -> Iterator[str]:
    """The modules that define it and its parts."""
    if isinstance(thing, type | FunctionType):
        yield thing.__module__
        return
    yield type(thing).__module__
    if dataclasses.is_dataclass(thing):
        thing = tuple(getattr(thing, field.name) for field in dataclasses.fields(thing))
    if isinstance(thing, tuple):
        for part in thing:
            yield from _homes(part)


def modules_of(thing: object) -> list[str]:
    """Those of this package that define it and its parts, and all that they import in turn."""
    found: set[str] = set()
    fresh = set(_homes(thing))
    while fresh:
        found |= fresh
        fresh = {each for module in fresh for each in _read(module)[1]} - found
    return sorted(filter(_file, found))


def fingerprint(thing: object) -> str:
    return hashlib.sha256(b"".join(_read(module)[0] for module in modules_of(thing))).hexdigest()
