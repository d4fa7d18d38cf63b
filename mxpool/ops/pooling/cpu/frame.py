"""What every part of a kernel is handed: the kernel key, and the call in registers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

from llvmlite import ir

from mxpool.core.dtypes import DType
from mxpool.core.launch import WORD
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of
from mxpool.jit.isa import lanes
from mxpool.jit.memory import word
from mxpool.jit.staging import Static
from mxpool.jit.vector import I8, I32, I64, Operand, Value

from ..problem import ARRAYS
from .arguments import Arguments
from .reducers import Reducer


@dataclass(frozen=True)
class KernelKey(Static):
    """All that a kernel is specialised on. No size is part of it."""

    reducer: Reducer
    dtype: DType
    #: Whether neighbouring windows share most of their columns.
    overlapping: bool = False
    #: If windows are small, a bound on both their rows and their columns. Otherwise 0.
    side: int = 0
    #: Whether it is the key of `axis_by_axis`, which has no other.
    tiled: bool = False
    #: Whether that sums in float64 throughout, because its sums are too long for float32.
    wide: bool = False

    @property
    def stacks(self) -> bool:
        """Whether rows are combined first, once per column, which makes a window cost its side."""
        return self.reducer.separable or (self.reducer.stackable and self.overlapping)

    @property
    def accumulator(self) -> str:
        own = self.reducer.reduction.accumulator or self.dtype.accumulator
        return "float64" if self.wide else own

    @property
    def number(self) -> ir.Type:
        return memory.ELEMENTS[self.accumulator]

    @property
    def index(self) -> ir.Type:
        """The integer type with as many lanes to a vector as `number`."""
        return ir.IntType(v.bits(self.number))

    @property
    def sample_types(self) -> list[ir.Type]:
        """The vectors of a stacked sample."""
        elements = (self.number, self.index)[: self.reducer.sample_parts]
        return [v.shaped(element, self.lanes) for element in elements]

    @cached_property
    def lanes(self) -> int:
        return lanes(v.bits(self.number) // 8)


class Frame(NamedTuple):
    """A Call, in registers."""

    key: KernelKey
    call: Value
    #: The address of the arguments, and those of `ARRAYS`.
    start: Value
    arrays: tuple[Value, ...]
    add: Value
    #: Whether results bypass the caches.
    streams: Value
    # The arguments that the kernels' own loops count with.
    column_step: Value
    batch: Value
    interleaved: Value

    @classmethod
    def of(cls, key: KernelKey, call: Value) -> Frame:
        args, arrays = InMemory.of(Arguments, call), arrays_of(call, len(ARRAYS))
        aligned = (arrays[ARRAYS.index("result")].cast("ptrtoint", I64) & 63) == 0
        add, streams = word(call, WORD["add"]) > 0, aligned & (args.stream > 0)
        counts = args.column_step, args.batch, args.interleaved
        return cls(key, call, args.start, arrays, add, streams, *counts)

    @property
    def args(self) -> Arguments:
        return cast(Arguments, InMemory(Arguments, self.start))

    def table(self, name: str, index: Operand, lanes: int = 0, element: ir.Type = I32) -> Value:
        start = memory.address(self.start, I8, getattr(self.args, name))
        return memory.load_constant(memory.address(start, element, index), lanes)
