"""The kernel::

    y[position, filter] = formula(bias + sum over taps and terms of x * weight, operands ...)

Its arrays are x, the packed weights, the bias, y and the formula's other operands. A task is some
positions of one zone, and some blocks of filters. A register block is a few positions by up to
`WIDTH` vectors of filters. Each vector of filters has a *panel* of weights, (tap, term, lane).

A *term* is one multiplication of whole vectors. In a dense layer it is a channel, or a pair of
them in bfloat16, which is broadcast to every lane. Where several groups fit one vector, each lane
instead takes a channel of its own group; a depthwise layer has one such term.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from mxpool.core.dtypes import DType
from mxpool.core.routine import CACHE_LINE
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of, reals_of, table_of
from mxpool.jit.control import Variable, counting, either, when
from mxpool.jit.isa import lanes, target
from mxpool.jit.staging import staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, I8, I32, I64, Operand, Value
from mxpool.ops.elementwise import formula as f
from mxpool.ops.elementwise.kernels import evaluated

from .arguments import TASK_POSITIONS, WIDTH, Arguments, FilterBlock, KernelKey, Run, Zone, heights


class _Task(NamedTuple):
    call: Value
    zone: Value  # its address
    positions: Any
    first_block: Any
    end_block: Any
    #: For each position: its offset in x, and its number in y.
    sources: Value
    results: Value


def _entry(call: Value, table: Value, kind: Any, number: Operand) -> Value:
    return memory.advanced(table_of(call, table), number * len(kind._fields))


def _read(kind: Any, entry: Value) -> Any:
    return kind(
        *(memory.load_constant(memory.address(entry, I64, n)) for n in range(len(kind._fields)))
    )


@staged
def _open(call: Value, number: Value) -> _Task:
    args = InMemory.of(Arguments, call)
    part = number // args.position_period % args.position_tasks
    share = number // args.filter_period % args.filter_tasks
    owner, first, count = _read(Run, _entry(call, args.runs, Run, part))
    zone = _read(Zone, entry := _entry(call, args.zones, Zone, owner))
    tall, _ = heights()
    sources, results = (memory.local_array(I64, TASK_POSITIONS + tall) for _ in range(2))

    def place(table: Value, index: Value) -> Value:
        return memory.address(table, I64, index)

    lines = first // zone.columns, (first + count + zone.columns - 1) // zone.columns
    with counting(*lines) as line:
        image, row, start = line // zone.rows, line % zone.rows, line * zone.columns - first
        source = zone.source + image * args.source_image + row * args.source_row
        result = zone.result + image * args.result_image + row * args.result_row
        with counting(v.maximum(start, 0), v.minimum(start + zone.columns, count)) as index:
            column = v.opaque(index - start)  # or LLVM would vectorise this, at length
            memory.store(place(sources, index), source + column * args.source_column)
            memory.store(place(results, index), result + column * args.result_column)
    for table in (sources, results):  # spare rows of the last register block repeat its last
        last = memory.load(place(table, v.maximum(count - 1, 0)))
        memory.store(place(table, count), last.splat(tall))
    first_block, end_block = ((share + n) * args.block_count // args.filter_tasks for n in (0, 1))
    return _Task(call, entry, count, first_block, end_block, sources, results)


@dataclass(frozen=True)
class _RegisterBlock:
    key: KernelKey
    task: _Task
    args: InMemory
    block: FilterBlock
    #: The first of its positions in the task.
    row: Value
    height: int
    width: int

    def _listed(self, table: Value) -> list[Value]:
        return [memory.load(memory.address(table, I64, self.row, n)) for n in range(self.height)]

    def _count(self, column: int) -> Value | None:
        """The lanes of a vector, if it may not be whole."""
        is_last = self.key.ragged and column == self.width - 1
        return self.block.filters - column * lanes() if is_last else None

    def _load(self, start: Value, dtype: DType, column: int) -> Value:
        place = memory.address(start, memory.ELEMENTS[dtype.name], column * lanes())
        return memory.decode(
            memory.load_lanes(place, lanes(), self._count(column)), dtype.name, F32
        )

    def _at_filter(self, array: Value, dtype: DType, offset: Operand = 0) -> Value:
        return memory.address(array, memory.ELEMENTS[dtype.name], self.block.filter, offset)

    def _bias(self, bias: Value) -> tuple[Value, ...]:
        start, dtype = self._at_filter(bias, self.key.bias), self.key.bias
        loaded: tuple[Value, ...] = either(
            memory.given(bias),
            lambda: tuple(self._load(start, dtype, n) for n in range(self.width)),
            lambda: (v.constant(0, F32, lanes()),) * self.width,
        )
        return loaded

    def compute(self) -> None:
        """First it asks for y's cache lines, so as to have them by the time it writes."""
        y, dtype = arrays_of(self.task.call)[3], self.key.dtypes[0]
        for position in self._listed(self.task.results):
            start = self._at_filter(y, dtype, position * self.args.pitch0)
            for column in range(self.width):
                memory.prefetch(memory.advanced(start, column * lanes()), writing=True)
        self._finish(self._sums())

    def _sums(self) -> list[list[Value]]:
        args, zone = self.args, _read(Zone, self.task.zone)
        x, packed, bias = arrays_of(self.task.call, 3)
        start, first = self._bias(bias), memory.address(packed, I8, self.block.weights)
        totals = [[Variable(each) for each in start] for _ in range(self.height)]
        rows = [
            memory.address(x, I8, self.block.source, n) for n in self._listed(self.task.sources)
        ]
        ahead = None if self.key.group else self._next_panels(first)
        with counting(0, zone.tap_rows) as i, counting(0, zone.tap_columns) as j:
            offset = i * args.source_down + j * args.source_across
            tap = zone.weights + i * args.weight_down + j * args.weight_across
            panels = [memory.address(first, I8, tap, args.panel * n) for n in range(self.width)]
            places = [memory.address(row, I8, offset) for row in rows]
            if ahead:
                self._dense(totals, places, panels, zone.terms, ahead)
            else:
                self._by_lane(totals, places, panels)
        return [[total.value for total in line] for line in totals]

    def _next_panels(self, first: Value) -> tuple[Variable, Value]:
        """Each register block of a task prefetches its share of the next block's weights.

        Gives where it starts, and its step for each term.
        """
        (tall, _), vector_bytes = heights(), target().vector_bytes
        shares = (self.task.positions + (tall - 1)) // tall
        step = (v.constant(self.width * vector_bytes, I32) // shares.to(I32)).to(I64)
        step = v.minimum(step, CACHE_LINE)
        start = self.args.panel // vector_bytes * step * (self.row // tall)
        return Variable(memory.address(first, I8, self.args.panel * self.width, start)), step

    def _dense(
        self,
        totals: list[list[Variable]],
        places: list[Value],
        panels: list[Value],
        terms: Value,
        ahead: tuple[Variable, Value],
    ) -> None:
        pairs = self.key.source.name == "bfloat16"
        element, (following, step) = I32 if pairs else F32, ahead
        with counting(0, terms, unroll=False) as term:
            weights = [
                memory.load(memory.address(p, element, term * lanes()), lanes()) for p in panels
            ]
            memory.prefetch(following.value, level=2)
            following.value = memory.address(following.value, I8, step)
            for line, place in zip(totals, places, strict=True):
                x = memory.load(memory.address(place, element, term)).splat(lanes())
                for total, weight in zip(line, weights, strict=True):
                    total.value = (
                        v.dot_pairs(x, weight, total.value)
                        if pairs
                        else v.math("fmuladd", x, weight, total.value)
                    )

    def _by_lane(
        self, totals: list[list[Variable]], places: list[Value], panels: list[Value]
    ) -> None:
        group = self.key.group
        firsts = v.iota(I32, lanes()) & -group

        def multiply(term: Operand) -> None:
            for column, panel in enumerate(panels):
                weight = memory.load(memory.address(panel, F32, term * lanes()), lanes())
                for line, place in zip(totals, places, strict=True):
                    x = self._load(place, self.key.source, column)
                    x = v.permute(firsts + term, x) if group > 1 else x
                    line[column].value = v.math("fmuladd", x, weight, line[column].value)

        if group == 1:
            return multiply(0)
        with counting(0, group, unroll=False) as term:
            multiply(term)

    def _finish(self, sums: list[list[Value]]) -> None:
        key, call = self.key, self.task.call
        arrays = arrays_of(call)[3 : 3 + len(key.dtypes)]
        pitches = [getattr(self.args, f"pitch{n}") for n in range(len(arrays))]
        numbers = [
            each.to(F32) for each in reals_of(Arguments, call)[: len(f.numbers(key.formula))]
        ]
        for position, line in zip(self._listed(self.task.results), sums, strict=True):
            kinds = zip(arrays, key.dtypes, pitches, (False, *key.per_filter), strict=True)
            y, *others = (
                self._at_filter(array, dtype, 0 if same else position * pitch)
                for array, dtype, pitch, same in kinds
            )
            for column, total in enumerate(line):
                operands = (
                    self._load(*each, column) for each in zip(others, key.dtypes[1:], strict=True)
                )
                value = evaluated(key.formula, [total, *operands], numbers)[key.formula]
                stored = memory.encode(value, key.dtypes[0].name, subnormals=False)
                place = memory.address(y, stored.element, column * lanes())
                memory.store_lanes(place, stored, self._count(column))


@staged
def _multiply_block(key: KernelKey, task: _Task, number: Value) -> None:
    args = InMemory.of(Arguments, task.call)
    block = _read(FilterBlock, _entry(task.call, args.blocks, FilterBlock, number))
    vectors = (block.filters + (lanes() - 1)) // lanes()
    tall, short = heights()
    end = task.positions - short  # a register block that starts before this must be tall
    for width in (1,) if key.narrow else range(2, WIDTH + 1):
        with when(vectors == width):
            with counting(0, end, tall) as row:
                _RegisterBlock(key, task, args, block, row, tall, width).compute()
            row = v.round_up(v.maximum(end, 0), tall)
            with when(row < task.positions):
                _RegisterBlock(key, task, args, block, row, short, width).compute()


def multiplier(key: KernelKey) -> Kernel:
    def kernel(call: Any, number: int) -> None:
        task = _open(call, number)
        for block in range(task.first_block, task.end_block):
            _multiply_block(key, task, block)

    return kernel
