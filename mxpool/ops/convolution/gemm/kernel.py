"""The kernel::

    y[position, filter] = tail(bias + sum over taps and terms of x * weight)

A task is some positions of one zone, and some blocks of filters. A register block is a few
positions by up to `WIDTH` vectors of filters, each with its own panel of weights.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from mxpool.core.routine import CACHE_LINE
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of, entry_of
from mxpool.jit.control import Variable, counting, when
from mxpool.jit.isa import lanes, target
from mxpool.jit.staging import staged
from mxpool.jit.streams import Stream
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, I8, I32, I64, Value

from ..writer import Writer
from .arguments import TASK_POSITIONS, WIDTH, Arguments, FilterBlock, KernelKey, Run, Zone, heights
from .terms import SPARE, Offsets, add_term, list_positions


class _Task(NamedTuple):
    call: Value
    args: InMemory
    run: Run
    #: For each position: its offset in x, and its number in y.
    sources: Offsets
    results: Offsets
    ahead: list[Stream]


@dataclass(frozen=True)
class _RegisterBlock:
    key: KernelKey
    task: _Task
    block: FilterBlock
    #: The first of its positions in the task.
    row: Value
    height: int
    width: int

    def _listed(self, offsets: Offsets) -> list[Value]:
        return [offsets[self.row + n] for n in range(self.height)]

    @property
    def _columns(self) -> list[tuple[int, Value | None]]:
        """Each vector's first filter in the block, and its lanes if it may not be whole."""
        *whole, last = range(0, self.width * lanes(), lanes())
        count = self.block.filters - last if self.key.ragged else None
        return [*((column, None) for column in whole), (last, count)]

    def _writer(self) -> Writer:
        return Writer(self.key.ending, self.task.call, self.task.args, self.block.filter)

    def compute(self) -> None:
        """First it asks for the tail's cache lines, so as to have them by the time it writes."""
        for stream in self.task.ahead:
            stream.turn()
        writer = self._writer()
        for position in self._listed(self.task.results):
            for column, _ in self._columns:
                writer.prefetch(position, column)
        sums = self._sums([writer.bias(*column) for column in self._columns])
        writer = self._writer()  # anew, so that no register is kept for it
        for position, line in zip(self._listed(self.task.results), sums, strict=True):
            for (column, count), total in zip(self._columns, line, strict=True):
                writer.write(position, column, count, total.value)

    def _sums(self, biases: list[Value]) -> list[list[Variable]]:
        call, args, run, sources, *_ = self.task
        zone, (x, packed) = entry_of(Zone, call, args.zones, run.zone), arrays_of(call, 2)
        element = I32 if self.key.source.name == "bfloat16" else F32
        first = memory.address(packed, I8, self.block.weights)
        totals = [list(map(Variable, biases)) for _ in range(self.height)]
        rows = [memory.address(x, I8, self.block.source, n) for n in self._listed(sources)]
        following, step = self._next_panels(first)
        with counting(0, zone.tap_rows) as i, counting(0, zone.tap_columns) as j:
            # Opaque, or LLVM would keep a running address for each row in each of these loops.
            offset = v.opaque(i * args.source_down + j * args.source_across)
            tap = v.opaque(zone.weights + i * args.weight_down + j * args.weight_across)
            panels = [memory.address(first, I8, tap, args.panel * n) for n in range(self.width)]
            places = [memory.address(row, I8, offset) for row in rows]
            with counting(0, zone.terms, unroll=False) as term:
                memory.prefetch(following.value, level=2)
                following.value = memory.address(following.value, I8, step)
                add_term(
                    totals,
                    [memory.address(place, element, term) for place in places],
                    [memory.address(panel, element, term * lanes()) for panel in panels],
                )
        return totals

    def _next_panels(self, first: Value) -> tuple[Variable, Value]:
        """Each register block of a task prefetches its share of the next block's weights.

        Gives where it starts, and its step for each term.
        """
        (tall, _), vector_bytes, panel = heights(), target().vector_bytes, self.task.args.panel
        shares = (self.task.run.count + (tall - 1)) // tall
        step = (v.constant(self.width * vector_bytes, I32) // shares.to(I32)).to(I64)
        step = v.minimum(step, CACHE_LINE)
        start = panel // vector_bytes * step * (self.row // tall)
        return Variable(memory.address(first, I8, panel * self.width, start)), step


def _multiply_block(key: KernelKey, task: _Task, block: FilterBlock) -> None:
    vectors, (tall, short) = (block.filters + (lanes() - 1)) // lanes(), heights()
    end = task.run.count - short  # a register block that starts before this must be tall
    for width in (1,) if key.narrow else range(2, WIDTH + 1):
        with when(vectors == width):
            with counting(0, end, tall) as row:
                _RegisterBlock(key, task, block, row, tall, width).compute()
            row = v.round_up(v.maximum(end, 0), tall)
            with when(row < task.run.count):
                _RegisterBlock(key, task, block, row, short, width).compute()


@staged
def _run(key: KernelKey, call: Value, number: Value) -> None:
    args, (tall, _) = InMemory.of(Arguments, call), heights()
    run = entry_of(Run, call, args.runs, number // args.position_period % args.position_tasks)
    share = number // args.filter_period % args.filter_tasks
    zone = entry_of(Zone, call, args.zones, run.zone)
    tables = (memory.local_array(I64, TASK_POSITIONS + SPARE) for _ in range(2))
    sources = Offsets(
        next(tables), zone.source, args.source_image, args.source_row, args.source_column
    )
    results = Offsets(
        next(tables), zone.result, args.result_image, args.result_row, args.result_column
    )
    list_positions((sources, results), (zone.rows, zone.columns), run.first, run.count)
    first, end = ((share + n) * args.block_count // args.filter_tasks for n in (0, 1))
    # The next task's x and y are likely to follow this one's, and to be as long.
    turns, ahead = (end - first) * ((run.count + (tall - 1)) // tall), []
    x, _, _, y = arrays_of(call, 4)
    x = memory.advanced(x, (zone.tap_rows - 1) * args.source_down)
    for array, offsets, scale in (
        (x, sources, 1),
        (y, results, args.pitch0 * key.ending.dtypes[0].itemsize),
    ):
        low, high = (offsets[n] * scale for n in (0, v.maximum(run.count - 1, 0)))
        ahead.append(Stream(memory.advanced(array, high), (high - low) * args.streams, turns))
    task = _Task(call, args, run, sources, results, ahead)
    with counting(first, end) as block:
        _multiply_block(key, task, entry_of(FilterBlock, call, args.blocks, block))


def multiplier(key: KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run(key, call, task)

    return kernel
