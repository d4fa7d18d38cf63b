"""How a kernel starts a sum from the bias, and takes it through its `Tail` to y.

Such a kernel's arrays are x, the packed weights, the bias, y and the formula's other operands. Its
arguments end with the fields that `Ending.of` gives.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mxpool.core.dtypes import DTYPES, DType
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of, reals_of
from mxpool.jit.control import either
from mxpool.jit.isa import lanes
from mxpool.jit.vector import F32, Operand, Value
from mxpool.ops.elementwise import formula as f
from mxpool.ops.elementwise.kernels import evaluated, without_numbers

from .tail import Tail

#: The most numbers of a formula, once an activation has joined it.
NUMBERS = f.NUMBERS + 2


@dataclass(frozen=True)
class Ending:
    """The part of a kernel key that follows from the bias and the tail."""

    bias: DType
    formula: f.Formula
    #: Of y, and then of the formula's operands after the first.
    dtypes: tuple[DType, ...]
    #: For each of those, whether it is the same at every position.
    per_filter: tuple[bool, ...]

    @classmethod
    def of(cls, bias: DType | None, tail: Tail, filters: int) -> tuple[Ending, dict[str, Any]]:
        """For a tail `as_formula`. Also gives each array's pitch and the numbers, by field."""
        fields = {f"pitch{n}": each.pitch or filters for n, each in enumerate(tail.maps)}
        dtypes, per_filter = zip(
            *((each.dtype, each.per_filter) for each in tail.maps), strict=True
        )
        key = cls(bias or DTYPES["float32"], without_numbers(tail.formula), dtypes, per_filter)
        return key, fields | {"reals": f.numbers(tail.formula)}


def loaded(place: Value, dtype: DType, count: Value | None) -> Value:
    """A vector of float32, with `count` lanes unless that is None."""
    return memory.decode(memory.load_lanes(place, lanes(), count), dtype.name, F32)


def element_at(array: Value, dtype: DType, *offsets: Operand) -> Value:
    return memory.address(array, memory.ELEMENTS[dtype.name], *offsets)


class Writer:
    """For the filters from `first` on. A `column` counts from there."""

    def __init__(self, key: Ending, call: Value, args: InMemory, first: Value) -> None:
        bias, *arrays = arrays_of(call)[2 : 3 + len(key.dtypes)]
        self._key, self._args = key, args
        self._bias, self._has_bias = element_at(bias, key.bias, first), memory.given(bias)
        self._starts = [element_at(*pair, first) for pair in zip(arrays, key.dtypes, strict=True)]
        self._reals = reals_of(args.kind, call)[: len(f.numbers(key.formula))]

    def bias(self, column: int, count: Value | None) -> Value:
        return either(
            self._has_bias,
            lambda: loaded(memory.advanced(self._bias, column), self._key.bias, count),
            lambda: v.constant(0, F32, lanes()),
        )

    def _place(self, number: int, position: Value, column: Operand) -> Value:
        pitch = 0 if self._key.per_filter[number] else getattr(self._args, f"pitch{number}")
        return memory.advanced(self._starts[number], position * pitch, column)

    def prefetch(self, position: Value, column: Operand) -> None:
        for number, is_shared in enumerate(self._key.per_filter):
            if not is_shared:
                memory.prefetch(self._place(number, position, column), writing=number == 0)

    def write(self, position: Value, column: int, count: Value | None, total: Value) -> None:
        key, others = self._key, list(enumerate(self._key.dtypes))[1:]
        operands = (loaded(self._place(n, position, column), dtype, count) for n, dtype in others)
        numbers = [each.to(F32) for each in self._reals]
        value = evaluated(key.formula, [total, *operands], numbers)[key.formula]
        stored = memory.encode(value, key.dtypes[0].name, subnormals=False)
        memory.store_lanes(self._place(0, position, column), stored, count)
