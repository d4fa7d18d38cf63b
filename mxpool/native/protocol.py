"""What the planner and the bridge exchange. `bridge/protocol.h` declares the same things.

The bridge lists its declarations when it is loaded, and `check` compares them with these.

A request is text fields that each end in a zero: the operator, the name and JSON value of each
argument, an empty field, the name and value of each of the node's attributes, and the request's own
name. A reply is an error message, or an empty one and a record. In it a number is 64 bits, text and
lists follow their length, and a record is its fields.
"""

from __future__ import annotations

import ctypes
import itertools
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mxpool.core.launch import SCRATCH_BYTES, Call
from mxpool.core.layout import Shape
from mxpool.core.routine import Array, Cache, Pass, Space, When

#: By MXNet's type flag.
DTYPES = (
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
    *("int16", "uint16", "uint32", "uint64", "bfloat16"),
)


class Attribute(NamedTuple):
    key: str
    value: str


class Signature(NamedTuple):
    """Lists of numbers name arrays, where the outputs are numbered after the inputs."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    visible_outputs: int
    auxiliary: Sequence[int]
    differentiable_inputs: Sequence[int]
    differentiable_outputs: Sequence[int]
    saved: Sequence[int]
    no_second_order: str
    quantizable: bool
    stock_attributes: Sequence[Attribute]


class Shapes(NamedTuple):
    """Those of the arrays whose rank is known."""

    arrays: Sequence[int]
    shapes: Sequence[Shape]


class Dtypes(NamedTuple):
    """Likewise, with -1 for one that is not known."""

    dtypes: Sequence[int]


class Resource(NamedTuple):
    release: int  # a C function, which is called when the plan goes
    address: int
    bytes: int  # that it holds, roughly


class Lazy(NamedTuple):
    create: int
    argument: int
    destroy: int


class Step(NamedTuple):
    entry: int
    arguments: bytes
    parallel: bool
    failure: str
    resource: Resource
    lazy: Lazy
    when: When
    output: int
    branch: int
    arrays: Sequence[Array]


class Routine(NamedTuple):
    passes: int  # bit i says that it serves Pass(i)
    format: int
    scratch_bytes: int
    caches: Sequence[Cache]
    steps: Sequence[Step]


class Plan(NamedTuple):
    #: Whether stock's GPU code runs instead.
    by_stock: bool
    #: Whether it is over before an engine thread and its team would have woken up.
    brief: bool
    threads: int
    routines: Sequence[Routine]


class DirectCall(NamedTuple):
    """All that the bridge needs to push an unrecorded imperative call to the engine itself."""

    #: Whether the call writes no hidden output.
    possible: bool
    signature: Signature
    #: Of the visible outputs.
    shapes: Sequence[Shape]
    dtypes: Sequence[int]
    plan: Plan


class Keywords(ctypes.Structure):
    """Those of an imperative call."""

    _fields_ = (
        ("registered", ctypes.c_void_p),  # MXNet's operator
        ("op", ctypes.c_void_p),  # the bridge's
        ("count", ctypes.c_int),
        ("keys", ctypes.POINTER(ctypes.c_char_p)),
        ("values", ctypes.POINTER(ctypes.c_char_p)),
    )


class Results(ctypes.Structure):
    """Its outputs. `all` lasts until the thread's next call."""

    _fields_ = (("first", ctypes.c_void_p), ("all", ctypes.POINTER(ctypes.c_void_p)))


def read_request(request: bytes) -> tuple[str, str, dict[str, Any], dict[str, str]]:
    """Its name, operator, arguments and attributes."""
    operator, *fields, name, _ = request.decode(errors="replace").split("\0")
    cut = fields.index("")
    arguments, attributes = (
        dict(zip(part[::2], part[1::2], strict=True)) for part in (fields[:cut], fields[cut + 1 :])
    )
    return name, operator, {key: json.loads(text) for key, text in arguments.items()}, attributes


def encode(value: Any) -> bytes:
    parts: list[bytes] = []
    numbers: list[int] = []  # since the last text
    _flatten([value], numbers, parts)
    return b"".join((*parts, array("q", numbers)))


def _flatten(items: Iterable[Any], numbers: list[int], parts: list[bytes]) -> None:
    """A plan has thousands of fields, so this makes as few calls as it can."""
    for item in items:
        if isinstance(item, int):
            numbers.append(item)
        elif type(item) in _ALL_NUMBERS:
            numbers += item
        elif isinstance(item, bytes | str):
            data = item.encode(errors="replace") if isinstance(item, str) else item
            numbers.append(len(data))
            parts += (array("q", numbers).tobytes(), data)
            numbers.clear()
        else:
            if not hasattr(item, "_fields"):
                numbers.append(len(item))
            _flatten(item, numbers, parts)


_ALL_NUMBERS = {Array, Resource, Lazy}


def _layouts() -> Iterator[str]:
    records = (Attribute, Signature, Shapes, Dtypes, Resource, Lazy, Array, Step, Cache, Routine)
    for record in (*records, Plan, DirectCall):
        yield f"{record.__name__}: {', '.join(record._fields)}"
    for enum in (Pass, Space, When):
        names = [enum(value).name.title().replace("_", "") for value in range(len(enum))]
        yield f"{enum.__name__}: {', '.join(f'k{name}' for name in names)}"
    for shared in (Call, Keywords, Results):
        names = [field[0] for field in shared._fields_]
        offsets = " ".join(str(getattr(shared, name).offset) for name in names)
        yield f"{shared.__name__}: {', '.join(names)} at {offsets} of {ctypes.sizeof(shared)}"
    yield f"scratch: {SCRATCH_BYTES}"


def check(layouts: str) -> None:
    """Refuse a bridge whose declarations, one to a line, are not these."""
    for theirs, ours in itertools.zip_longest(layouts.splitlines(), _layouts()):
        if theirs != ours:
            raise ImportError(
                f"mxpool's bridge was built from other sources; install the package again. It has "
                f"{theirs!r}, where Python has {ours!r}"
            )
