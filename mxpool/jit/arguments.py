"""A kernel's arguments, as Python packs them and as staged code reads them.

A family of kernels declares them as a NamedTuple of 64-bit integers. Its last field may be `reals`,
a tuple of float64 whose default gives their number. A field that is named after a table holds that
table's offset in bytes::

    | header | integers ... | reals ... | table | padding | table | padding | ...
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from mxpool.core.launch import ARRAYS, WORD

from . import memory
from .memory import word
from .staging import staged
from .vector import F64, I8, I64, Operand, Value

#: Kernels load whole vectors, so this follows each table. Ones are harmless as numbers and as
#: integers, where the next table's bytes could be subnormal numbers, which are slow.
_PADDING = {
    np.dtype(t): np.ones(32, t).tobytes() for t in (np.int32, np.int64, np.float32, np.float64)
}


class Header(NamedTuple):
    """What a team of threads needs to know."""

    kernel: Any  # the address of void kernel(Call*, int64 task)
    tasks: Any
    thread_number: Any  # the address of int omp_get_thread_num()


_FIRST = len(Header._fields)


def pack(header: Header, fields: Any, tables: Mapping[str, np.ndarray]) -> bytes:
    values = fields._asdict()
    reals = [*values.pop("reals", ())]
    reals += fields._field_defaults.get("reals", ())[len(reals) :]
    layout = f"{_FIRST + len(values)}q{len(reals)}d"
    parts, end = [], struct.calcsize(layout)
    for name, table in tables.items():
        padding = _PADDING[table.dtype]
        parts += [table.tobytes(), padding]
        values[name], end = end, end + table.nbytes + len(padding)
    return b"".join([struct.pack(layout, *header, *values.values(), *reals), *parts])


def start_of(call: Value) -> Value:
    return word(call, WORD["arguments"], I8.as_pointer())


def table_of(call: Value, offset: Value, element: ir.Type = I64) -> Value:
    """Given the field that is named after it."""
    return memory.address(memory.advanced(start_of(call), offset), element)


def entry_of(kind: Any, call: Value, table: Value, number: Operand) -> Any:
    """From a table of the NamedTuple `kind`, given the field that is named after it."""
    count = len(kind._fields)
    first = memory.advanced(table_of(call, table), number * count)
    return kind(*(memory.load_constant(memory.advanced(first, n)) for n in range(count)))


def header_of(call: Value) -> Header:
    return Header(*(word(start_of(call), index) for index in range(_FIRST)))


def arrays_of(call: Value, count: int = ARRAYS) -> tuple[Value, ...]:
    return tuple(word(call, WORD["arrays"] + index, I8.as_pointer()) for index in range(count))


def reals_of(kind: Any, call: Value) -> tuple[Value, ...]:
    first, count = _FIRST + kind._fields.index("reals"), len(kind._field_defaults["reals"])
    places = (memory.address(start_of(call), F64, first + index) for index in range(count))
    return tuple(map(memory.load_constant, places))


@staged
def unpack(kind: Any, call: Value) -> tuple[Any, tuple[Value, ...]]:
    """The arguments, as the NamedTuple `kind`, and the addresses of the call's arrays."""
    start = start_of(call)

    def read(index: int, name: str) -> Any:
        return reals_of(kind, call) if name == "reals" else word(start, index)

    return kind(*(read(*field) for field in enumerate(kind._fields, _FIRST))), arrays_of(call)


@dataclass(frozen=True)
class InMemory:
    """Stands for a `kind` of integers, and loads each where it is used.

    This compiles faster than `unpack` where many fields are passed to many staged functions.
    """

    kind: Any
    start: Value

    @classmethod
    def of(cls, kind: Any, call: Value) -> InMemory:
        start = start_of(call)
        memory.promise_readable(start, 8 * (_FIRST + len(kind._fields)))
        return cls(kind, start)

    def __getattr__(self, name: str) -> Value:
        index = _FIRST + self.kind._fields.index(name)
        return memory.load_constant(memory.address(self.start, I64, index))
