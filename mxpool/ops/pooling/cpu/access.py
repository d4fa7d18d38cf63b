"""Loads and stores at one (row, column), in every vector of a register block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mxpool.core.dtypes import DType
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import Tree, either, when
from mxpool.jit.staging import staged
from mxpool.jit.vector import I32, I64, Value

from ..problem import ARRAYS
from .cursors import RegisterBlock, vector_numbers
from .frame import Frame


@dataclass(frozen=True, eq=False)
class Access:
    """The `Position` that reducers are given."""

    frame: Frame
    #: "source" or "target".
    side: str
    #: Where each vector starts, and the distance from there.
    origin: Value
    offset: Value
    code_shift: Value
    row: Value
    column: Value
    #: Whether lanes are columns. Otherwise they are channels of one column.
    along_row: bool
    #: Lanes per vector, or 0 for a single element.
    lanes: int
    #: Per vector, how many lanes may be touched. None if all may, and the result is overwritten.
    count: Value | None = None
    #: Whether every count is a whole vector, if the last one does not tell.
    whole: Value | None = None

    @property
    def dtype(self) -> DType:
        return self.frame.key.dtype

    def load(self, buffer: str, dtype: str | None = None) -> Value:
        pointer = self._pointer(buffer, dtype)
        stored = self._by_count(
            lambda: memory.load(pointer, self.lanes),
            lambda count: memory.load_lanes(pointer, self.lanes, count),
        )
        key = self.frame.key
        return memory.decode(stored, dtype or self.dtype.name, key.index if dtype else key.number)

    def store(self, buffer: str, value: Value, dtype: str | None = None) -> None:
        pointer = self._pointer(buffer, dtype)
        stored = memory.encode(value, dtype or self.dtype.name)
        self._by_count(
            lambda: memory.store(pointer, stored),
            lambda count: memory.store_lanes(pointer, stored, count),
        )

    def put(self, value: Value) -> None:
        if self.count is not None:
            total = either(~self.frame.add, lambda: value, lambda: value + self.load("result"))
            self.store("result", total)
        else:
            pointer, stored = self._pointer("result"), memory.encode(value, self.dtype.name)
            either(
                ~self.frame.streams,
                lambda: memory.store(pointer, stored),
                lambda: memory.stream(pointer, stored),
            )

    def prefetch(self) -> None:
        """Start to fetch the sources that lie further on, unless they are cached."""
        ahead = self.frame.args.ahead
        with when(ahead > 0, likely=True):
            memory.prefetch(replace(self, offset=v.opaque(self.offset + ahead))._pointer("source"))

    def _by_count(self, whole: Callable[[], Tree], part: Callable[[Value], Tree]) -> Tree:
        count = self.count
        if count is None or not self.lanes:
            return whole()
        is_whole = count[-1] >= self.lanes if self.whole is None else self.whole
        return either(is_whole, whole, lambda: part(count))

    def tags(self) -> tuple[Value, Value]:
        key = self.frame.key
        element = key.number if key.reducer.tags_multiply else I32
        lanes = self.lanes if self.along_row else 0
        row = self.frame.table(f"{self.side}_row_tag", self.row, 0, element)
        column = self.frame.table(f"{self.side}_column_tag", self.column, lanes, element)
        return (row, column) if row.is_float else (row.to(key.index), column.to(key.index))

    def tag(self) -> Value:
        row, column = self.tags()
        return row * column if row.is_float else row + column

    def codes_in_row(self, target_row: Value) -> tuple[Value, Value]:
        first = self.tags()[1] + self.frame.table("target_row_tag", target_row)
        return first, self.frame.args.code_span

    def _pointer(self, buffer: str, dtype: str | None = None) -> Value:
        array = self.frame.arrays[ARRAYS.index(buffer)]
        element = memory.ELEMENTS[dtype or self.dtype.name]
        return memory.address(array, element, self.origin, self.offset)


def visit_position(
    frame: Frame,
    regs: RegisterBlock,
    side: str,
    position: tuple[Value, Value],
    lanes: Any,
    visit: Callable[[Access], Tree],
) -> Tree:
    """``visit(Access at (row, column))``. `lanes` is one of the classes below, or () for a scalar.

    Whole vectors are the rule, even where that reads or overwrites a neighbour's elements. AMD's
    prefetchers do not follow masked accesses, which makes those up to 8 times slower out of cache.
    """
    args, (row, column) = frame.args, position
    origin, room, offset = getattr(regs, side)
    offset = offset + row * getattr(args, f"{side}_row")
    if isinstance(lanes, ChannelLanes):
        channel = lanes.block * args.block_channels
        offset = offset + channel + column * args.channels
    else:
        offset = offset + column
    # Otherwise LLVM keeps a pointer per vector in every loop, which costs a short loop dearly.
    offset = v.opaque(offset)
    width = frame.key.lanes if lanes else 0
    along_row = isinstance(lanes, RowLanes | FullLanes)
    access = Access(frame, side, origin, offset, regs.code_shift, row, column, along_row, width)
    if side == "source":
        access.prefetch()
    if isinstance(lanes, FullLanes):
        return visit(access)
    if not lanes:
        return visit(replace(access, count=v.constant(1, I64)))

    def masked() -> Tree:
        if isinstance(lanes, ChannelLanes):
            count = args.channels - v.opaque(channel) - vector_numbers() * args.vector_channels
        elif side == "source":  # up to the end of the buffer, for the vector that is nearest to it
            count = room + width - v.opaque(offset)
        else:
            count = lanes.end - v.opaque(column)
        return visit(replace(access, count=count))

    return either(offset <= room, lambda: visit(access), masked)


class ChannelLanes(NamedTuple):
    """Lanes are the channels of one block."""

    block: Value


class RowLanes(NamedTuple):
    """Lanes are consecutive elements of a row, up to `end`."""

    end: Value


class FullLanes(NamedTuple):
    """Lanes are consecutive elements of a row, and the caller knows that they all exist."""

    width: Value


# The kernels' ways to say how lanes lie.
across, along, whole = staged(ChannelLanes), staged(RowLanes), staged(FullLanes)
single = staged(lambda: ())
