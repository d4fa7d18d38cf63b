"""How a reducer reaches memory: a `Site` is one position in every member of a pack."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

from llvmlite import ir

from mxpool.core.dtypes import DType
from mxpool.core.launch import WORD
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.isa import target
from mxpool.jit.memory import word
from mxpool.jit.staging import Static
from mxpool.jit.vector import I8, I32, I64, Tree, Value

from ..problem import ARRAYS
from .job import Job

if TYPE_CHECKING:
    from .reducers import Reducer


@dataclass(frozen=True)
class Recipe(Static):
    """All that a kernel is specialised on. No size is part of it."""

    reducer: Reducer
    dtype: DType
    #: Whether neighbouring windows share most of their columns.
    overlapping: bool = False
    #: If windows are small, a bound on both their rows and their columns. Otherwise 0.
    side: int = 0

    @property
    def stacks(self) -> bool:
        """Whether rows are combined first, once per column, which makes a window cost its side."""
        return self.reducer.separable or (self.reducer.splits and self.overlapping)

    @property
    def accumulator(self) -> str:
        return self.reducer.accumulator or self.dtype.accumulator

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
        return 8 * target().vector_bytes // v.bits(self.number)


class Buffers(NamedTuple):
    job: Value
    source: Value
    result: Value
    x: Value
    y: Value
    argmax: Value

    @classmethod
    def of(cls, call: Value) -> Buffers:
        words = (WORD["arguments"], *(WORD["arrays"] + index for index in range(len(ARRAYS))))
        return cls(*(word(call, index, I8.as_pointer()) for index in words))


class Work(NamedTuple):
    """A Call, in registers."""

    recipe: Recipe
    call: Value
    buffers: Buffers
    add: Value
    #: Whether results bypass the caches.
    streams: Value
    # The fields of the Job that the kernels' own loops count with.
    column_step: Value
    batch: Value
    tile: Value

    @classmethod
    def of(cls, recipe: Recipe, call: Value) -> Work:
        buffers = Buffers.of(call)
        memory.promise_readable(buffers.job, 8 * len(Job._fields))
        job, aligned = _JobInMemory(buffers.job), (buffers.result.cast("ptrtoint", I64) & 63) == 0
        add, streams = word(call, WORD["add"]) > 0, aligned & (job.stream > 0)
        return cls(recipe, call, buffers, add, streams, job.column_step, job.batch, job.tile)

    @property
    def job(self) -> Job:
        return cast(Job, _JobInMemory(self.buffers.job))

    def table(self, name: str, index: Value, lanes: int = 0, element: ir.Type = I32) -> Value:
        start = memory.address(self.buffers.job, I8, getattr(self.job, name))
        return memory.load_constant(memory.address(start, element, index), lanes)


@dataclass(frozen=True)
class _JobInMemory:
    """Loads a field where it is used. Passing them all to every step would slow the compile."""

    start: Value

    def __getattr__(self, name: str) -> Value:
        return memory.load_constant(memory.address(self.start, I64, Job._fields.index(name)))


@dataclass(frozen=True, eq=False)
class Site:
    work: Work
    #: "source" or "target".
    side: str
    #: Where each member starts, and the distance from there.
    origin: Value
    offset: Value
    #: What each member adds to the keys in the tables, which are those of the first.
    key_shift: Value
    row: Value
    column: Value
    #: Whether lanes are columns. Otherwise they are channels of one column.
    along_row: bool
    #: Lanes per member, or 0 for a site of one element.
    lanes: int
    #: Per member, how many lanes may be touched. None if all may, and nothing is to be added.
    count: Value | None = None

    @property
    def dtype(self) -> DType:
        return self.work.recipe.dtype

    def load(self, buffer: str, dtype: str = "") -> Value:
        """Numbers of the data's dtype, or else integers of `dtype`."""
        pointer = self._pointer(buffer, dtype)
        stored = self._by_count(
            lambda: memory.load(pointer, self.lanes),
            lambda count: memory.load_lanes(pointer, self.lanes, count),
        )
        recipe = self.work.recipe
        return memory.decode(
            stored, dtype or self.dtype.name, recipe.index if dtype else recipe.number
        )

    def store(self, buffer: str, value: Value, dtype: str = "") -> None:
        pointer = self._pointer(buffer, dtype)
        stored = memory.encode(value, dtype or self.dtype.name)
        self._by_count(
            lambda: memory.store(pointer, stored),
            lambda count: memory.store_lanes(pointer, stored, count),
        )

    def put(self, value: Value) -> None:
        """Write or add the result, as the call asks."""
        if self.count is not None:
            self.store(
                "result",
                v.either(~self.work.add, lambda: value, lambda: value + self.load("result")),
            )
        else:
            pointer, stored = self._pointer("result", ""), memory.encode(value, self.dtype.name)
            v.either(
                ~self.work.streams,
                lambda: memory.store(pointer, stored),
                lambda: memory.stream(pointer, stored),
            )

    def prefetch(self) -> None:
        """Start to fetch the sources that this site will move on to, unless they are cached."""
        ahead = self.work.job.ahead
        with v.builder().if_then((ahead > 0).only, likely=True):
            memory.prefetch(
                replace(self, offset=v.opaque(self.offset + ahead))._pointer("source", "")
            )

    def _by_count(self, whole: Callable[[], Tree], part: Callable[[Value], Tree]) -> Tree:
        count = self.count
        if count is None or not self.lanes:
            return whole()
        return v.either(count[-1] >= self.lanes, whole, lambda: part(count))

    def tags(self) -> tuple[Value, Value]:
        """The reducer's table entries for this row and this column."""
        recipe = self.work.recipe
        element = recipe.number if recipe.reducer.tags_multiply else I32
        lanes = self.lanes if self.along_row else 0
        row = self.work.table(f"{self.side}_row_tag", self.row, 0, element)
        column = self.work.table(f"{self.side}_column_tag", self.column, lanes, element)
        return (row, column) if row.is_float else (row.to(recipe.index), column.to(recipe.index))

    def tag(self) -> Value:
        row, column = self.tags()
        return row * column if row.is_float else row + column

    def _pointer(self, buffer: str, dtype: str) -> Value:
        element = memory.ELEMENTS[dtype or self.dtype.name]
        return memory.address(getattr(self.work.buffers, buffer), element, self.origin, self.offset)
