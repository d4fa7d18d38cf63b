"""The gradient of the weights, for each tap a matrix product over the positions that have it::

    d_weight[row, column] = sum over positions of left[position, row] * right[position, column]

One operand is dy and the other x, whichever fills the vectors better. A task is a tap, a share of
the rows and of the columns, and a part of the positions, which has its own copy of the result. It
takes a *chunk* of positions at a time, and first copies both operands into (vector, term, lane):
where they lie, one position after another would fall into the same set of the cache.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mxpool.core.dtypes import DType
from mxpool.core.layout import ceil_div, strides_of
from mxpool.core.routine import CACHE_LINE, Array, Routine
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of, entry_of
from mxpool.jit.blocks import Block, for_each_vector
from mxpool.jit.compiler import native
from mxpool.jit.control import Variable, counting, when
from mxpool.jit.isa import lanes, target
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel, thread_number
from mxpool.jit.threads import thread_count
from mxpool.jit.vector import F32, I32, I64, Value, round_up

from ..layer import Layer, Window
from ..packing import Packing
from ..writer import element_at
from .arguments import WIDTH
from .staged import Offsets, add_term, list_positions

#: The terms of a chunk. A term is a position, or in bfloat16 a pair of them.
_TERMS = 96
#: The most rows and columns of a share, so that its chunk stays in the second cache.
_SHARE = 512
#: How many times as large as the copies of the result the data must be, for more than are needed.
_DATA_PER_COPY = 16
#: The bits of a fixed-point number after its point.
_FRACTION = 20


def _height() -> int:
    """The rows of a register block."""
    return lanes() // 2


def _plane() -> int:
    """The lanes of one vector's terms, and one line more."""
    return _TERMS * lanes() + CACHE_LINE // 4


class _Operand(NamedTuple):
    """In elements."""

    length: Any  # in a group
    shares: Any
    image: Any
    row: Any
    column: Any


class _Tap(NamedTuple):
    """The rectangle of each image that has it, and where that starts in each operand."""

    rows: Any
    columns: Any
    positions: Any
    left: Any
    right: Any


class _Arguments(NamedTuple):
    parts: Any
    groups: Any
    tap_count: Any
    thread_lanes: Any
    # In the result, from one to the next.
    part_step: Any
    group_step: Any
    tap_step: Any
    row_step: Any
    vector_step: Any
    operands: Any = 0
    taps: Any = 0


@dataclass(frozen=True)
class _KernelKey(Static):
    dtype: DType

    @property
    def term_positions(self) -> int:
        return 4 // self.dtype.itemsize

    @property
    def chunk(self) -> int:
        return _TERMS * self.term_positions


class _Share(NamedTuple):
    """A task's share of one operand."""

    first: Value
    length: Value
    data: Value
    #: Its table has a chunk's positions, and those of the chunk before or after it.
    offsets: Offsets
    packed: Value

    def part(self, key: _KernelKey, number: Value | int) -> Offsets:
        return self.offsets._replace(
            table=memory.advanced(self.offsets.table, number * (key.chunk + 2))
        )


def _pack(key: _KernelKey, share: _Share, half: Value, count: Value) -> None:
    offsets = share.part(key, half)
    with counting(0, count, key.term_positions, unroll=False) as index:
        sources = [
            memory.advanced(share.data, offsets[index + n]) for n in range(key.term_positions)
        ]
        line = memory.advanced(share.packed, index // key.term_positions * lanes())

        def copy(block: Block) -> None:
            value, *second = (block.load(source) for source in sources)
            if second:
                high = v.where(index + 1 < count, second[0].cast("zext", I32) << 16, 0)
                value = value.cast("zext", I32) | high
            memory.store(memory.advanced(line, block.start // lanes() * _plane()), value)

        for_each_vector(share.length, lanes(), copy)


@dataclass(frozen=True)
class _Product:
    """Of one chunk."""

    key: _KernelKey
    args: InMemory
    shares: tuple[_Share, _Share]
    result: Value
    half: Value
    terms: Value
    is_first: Value

    def compute(self) -> None:
        left, right = self.shares
        vectors, fetched = (right.length + (lanes() - 1)) // lanes(), Variable(v.constant(0, I64))
        blocks = (vectors + (WIDTH - 1)) // WIDTH
        steps = blocks * ((left.length + (_height() - 1)) // _height()) * v.maximum(self.terms, 1)
        pace = v.constant(self.key.chunk << _FRACTION, I64) // steps
        with counting(0, left.length, _height()) as row, counting(0, blocks) as block:
            first, end = ((block + n).to(I32) * vectors.to(I32) // blocks.to(I32) for n in (0, 1))
            for width in range(1, WIDTH + 1):
                with when(end - first == width):
                    self._register_block(row, first.to(I64), width, (fetched, pace))

    def _prefetch(self, fetched: Variable, pace: Value) -> None:
        """The next chunk, at an even pace. `fetched` counts positions, with a fraction."""
        position, fraction = fetched.value >> _FRACTION, fetched.value & 2**_FRACTION - 1
        for share in self.shares:
            start = share.part(self.key, 1 - self.half)[position]
            memory.prefetch(
                memory.advanced(share.data, start, fraction * share.length >> _FRACTION), level=2
            )
        fetched.value += pace

    def _register_block(
        self, row: Value, vector: Value, width: int, ahead: tuple[Variable, Value]
    ) -> None:
        args, (left, right) = self.args, self.shares
        corner = memory.advanced(self.result, row * args.row_step, vector * args.vector_step)
        places = [
            [memory.advanced(corner, args.row_step * i, args.vector_step * j) for j in range(width)]
            for i in range(_height())
        ]
        memory.prefetch(v.joined([place for line in places for place in line]), writing=True)
        totals = [[Variable(v.constant(0, F32, lanes())) for _ in line] for line in places]
        numbers = memory.advanced(left.packed, row // lanes() * _plane(), row % lanes())
        vectors = memory.advanced(right.packed, vector * _plane())
        with counting(0, self.terms, unroll=False) as term:
            self._prefetch(*ahead)
            add_term(
                totals,
                [memory.advanced(numbers, term * lanes(), i) for i in range(_height())],
                [memory.advanced(vectors, term * lanes(), j * _plane()) for j in range(width)],
            )
        counts = [*[None] * (width - 1), right.length - (vector + (width - 1)) * lanes()]
        for i, lines in enumerate(zip(places, totals, strict=True)):
            with when(row + i < left.length, likely=True):
                for place, total, count in zip(*lines, counts, strict=True):
                    before = v.where(self.is_first, 0.0, memory.load_lanes(place, lanes(), count))
                    memory.store_lanes(place, total.value + before, count)


@staged
def _run(key: _KernelKey, call: Value, task: Value) -> None:
    """The step's arrays are both operands, the copies of the result, and the threads' memory."""
    args, (*arrays, result, scratch) = InMemory.of(_Arguments, call), arrays_of(call, 4)
    operands = [entry_of(_Operand, call, args.operands, n) for n in range(2)]
    numbers = []
    for count in (*(each.shares for each in operands), args.tap_count, args.groups, args.parts):
        numbers.append(task % count)
        task //= count
    *share_numbers, tap_number, group, part = numbers
    tap, chunk = entry_of(_Tap, call, args.taps, tap_number), key.chunk
    element = F32 if key.term_positions == 1 else I32
    packed, shares = memory.address(scratch, element, thread_number(call) * args.thread_lanes), []
    for operand, array, start, n in zip(operands, arrays, tap[3:], share_numbers, strict=True):
        vectors = (operand.length + (lanes() - 1)) // lanes()
        low, high = ((n + each) * vectors // operand.shares for each in (0, 1))
        first, table = low * lanes(), memory.local_array(I64, 2 * (chunk + 2))
        memory.clear(table, v.constant(8 * 2 * (chunk + 2), I64))
        data = element_at(array, key.dtype, group * operand.length, first)
        length = v.minimum(high * lanes(), operand.length) - first
        shares.append(_Share(first, length, data, Offsets(table, start, *operand[2:]), packed))
        packed = memory.advanced(packed, (high - low) * _plane())
    left, right = shares
    steps = (part * args.part_step, group * args.group_step, tap_number * args.tap_step)
    corner = left.first * args.row_step, right.first // lanes() * args.vector_step
    result = memory.address(result, F32, *steps, *corner)
    first, end = ((part + n) * tap.positions // args.parts for n in (0, 1))
    # The first round only lists positions. A tap with none still has a chunk, which writes zeros.
    with counting(first - chunk, v.maximum(end, first + 1), chunk) as start:
        half = (start + chunk - first) // chunk & 1
        count, following = (v.maximum(v.minimum(end - start - n, chunk), 0) for n in (0, chunk))
        tables = [share.part(key, 1 - half) for share in shares]
        list_positions(tables, (tap.rows, tap.columns), start + chunk, following, 2)
        with when(start >= first):
            for share in shares:
                _pack(key, share, half, count)
            terms = (count + (key.term_positions - 1)) // key.term_positions
            _Product(key, args, (left, right), result, half, terms, start == first).compute()


def correlator(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run(key, call, task)

    return kernel


def _stretches(window: Window, length: int, outputs: int) -> list[tuple[int, int, int]]:
    """For each tap: how many outputs have it, the first of those, and what that one reads."""
    found = []
    for shift in (tap * window.dilation - window.pad for tap in range(window.taps)):
        first, end = (
            min(max(ceil_div(edge - shift, window.stride), 0), outputs) for edge in (0, length)
        )
        found.append((end - first, first, first * window.stride + shift))
    return found


def _waste(rows: int, columns: int) -> int:
    """Relative times. A register block of one vector has a load for each multiplication."""
    return round_up(rows, _height()) * max(round_up(columns, lanes()), lanes() * 4 // 3)


def correlate(routine: Routine, layer: Layer, x: Array, dy: Array, d_weight: Array) -> None:
    w, (down, across) = layer.weights, layer.windows
    in_x, in_dy = strides_of(layer.source), strides_of(layer.result)
    # Columns are channels, unless filters fill the vectors better.
    order = -1 if _waste(w.channels, w.filters) < 0.95 * _waste(w.filters, w.channels) else 1
    taps = [
        _Tap(
            *(max(rows, 1), max(columns, 1), layer.source[0] * rows * columns),
            *(top * in_dy[1] + left * in_dy[2], row * in_x[1] + column * in_x[2])[::order],
        )
        for (rows, top, row), (columns, left, column) in itertools.product(
            *map(_stretches, layer.windows, layer.source[1:3], layer.result[1:3])
        )
    ]
    packing = Packing(w.swapped if order == 1 else w)
    stored = packing.weights  # whose channels are the rows
    lengths = stored.channels, stored.filters
    microseconds = packing.nbytes / target().vector_bytes * layer.positions / team.VECTOR_OPS_PER_US
    shares, parts = _cut(layer, lengths, packing.nbytes, microseconds)
    steps = (in_dy[:3], (in_x[0], in_x[1] * down.stride, in_x[2] * across.stride))[::order]
    operands = [_Operand(*each, *step) for *each, step in zip(lengths, shares, steps, strict=True)]
    if in_place := parts == stored.filter_step == 1 and w.dtype.itemsize == 4:
        result, places = d_weight, (0, w.group_step, w.tap_step, stored.channel_step, lanes())
    else:
        result = routine.allocate(parts * packing.nbytes)
        sizes = (packing.nbytes, packing.set_bytes, packing.tap_bytes, 4 * lanes(), packing.panel)
        places = tuple(size // 4 for size in sizes)  # type: ignore[assignment]
    planes = sum(ceil_div(ceil_div(each.length, lanes()), each.shares) for each in operands)
    args = _Arguments(parts, w.groups, w.taps, planes * _plane(), *places)
    tasks, tables = (
        parts * w.groups * w.taps * math.prod(shares),
        {"operands": operands, "taps": taps},
    )
    kernel = native(correlator, _KernelKey(layer.dtype))
    launch = team.launch(
        kernel, tasks, microseconds, args, **{k: np.array(x) for k, x in tables.items()}
    )
    scratch = routine.allocate(4 * args.thread_lanes * thread_count())
    routine.run(launch, *(dy, x)[::order], result, scratch)
    if not in_place:
        packing.unpack(routine, result, parts, d_weight)


def _cut(
    layer: Layer, lengths: tuple[int, int], nbytes: int, microseconds: float
) -> tuple[list[int], int]:
    """The shares of each operand, and the parts of the positions. `nbytes` are a copy's.

    The threads share out whichever is the larger, the positions or the weights.
    """
    shares = [ceil_div(length, _SHARE) for length in lengths]
    threads = min(thread_count(), team.threads_for(microseconds))
    longer, each = int(lengths[1] > lengths[0]), layer.weights.groups * layer.weights.taps
    is_deep = nbytes * threads > layer.traffic * layer.weights.taps / 2
    while is_deep and (tasks := each * math.prod(shares)) % threads and tasks < 8 * threads:
        if shares[longer] == ceil_div(lengths[longer], lanes()):
            break
        shares[longer] += 1
    tasks = each * math.prod(shares)
    needed = threads // math.gcd(tasks, threads) if tasks < 8 * threads else 1
    affordable = min(layer.traffic // (_DATA_PER_COPY * nbytes), ceil_div(8 * threads, tasks))
    parts = max(affordable // needed, 1) * needed if threads > 1 else 1
    return shares, min(parts, ceil_div(layer.positions, _TERMS))
