"""The gradient of the weights, for each tap a matrix product over the positions that have it::

    d_weight[row, column] = sum over positions of left[position, row] * right[position, column]

One operand is dy and the other x, whichever fills the vectors better. A task is a tap, a share of
the rows and of the columns, and a part of the positions, which has its own copy of the result. It
takes a *chunk* of positions at a time, and first copies both operands into (vector, term, lane):
where they lie, one position after another would fall into the same set of the cache.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from mxpool.core.dtypes import DType
from mxpool.core.routine import CACHE_LINE
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of, entry_of
from mxpool.jit.blocks import Block, for_each_vector
from mxpool.jit.control import Variable, counting, when
from mxpool.jit.isa import lanes
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel, thread_number
from mxpool.jit.vector import F32, I32, I64, Value

from ..writer import element_at
from .arguments import WIDTH
from .terms import SPARE, Offsets, add_term, list_positions

#: The terms of a chunk. A term is a position, or in bfloat16 a pair of them.
TERMS = 96
#: The bits of a fixed-point number after its point.
_FRACTION = 20


def height() -> int:
    """The rows of a register block."""
    return lanes() // 2


def plane() -> int:
    """The lanes of one vector's terms, and one line more."""
    return TERMS * lanes() + CACHE_LINE // 4


class Factor(NamedTuple):
    """One of the operands. Steps are in elements."""

    length: Any  # in a group
    shares: Any
    image: Any
    row: Any
    column: Any


class Rectangle(NamedTuple):
    """The positions of each image that have a tap, or some taps side by side."""

    rows: Any
    columns: Any
    positions: Any
    # Where it starts in each operand, and in the result.
    left: Any
    right: Any
    result: Any
    #: The rows of the result that it lacks, since their taps are outside the data.
    missing: Any = 0


class Arguments(NamedTuple):
    parts: Any
    groups: Any
    rectangle_count: Any
    thread_lanes: Any
    # In the result, from one to the next.
    part_step: Any
    group_step: Any
    row_step: Any
    vector_step: Any
    operands: Any = 0
    rectangles: Any = 0


@dataclass(frozen=True)
class KernelKey(Static):
    dtype: DType

    @property
    def term_positions(self) -> int:
        return 4 // self.dtype.itemsize

    @property
    def chunk(self) -> int:
        return TERMS * self.term_positions


class _Share(NamedTuple):
    """A task's share of one operand."""

    first: Value
    length: Value
    data: Value
    #: Its table has a chunk's positions, and those of the chunk before or after it.
    offsets: Offsets
    packed: Value

    def part(self, key: KernelKey, number: Value | int) -> Offsets:
        return self.offsets._replace(
            table=memory.advanced(self.offsets.table, number * (key.chunk + SPARE))
        )


def _pack(key: KernelKey, share: _Share, half: Value, count: Value) -> None:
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
            memory.store(memory.advanced(line, block.start // lanes() * plane()), value)

        for_each_vector(share.length, lanes(), copy)


@dataclass(frozen=True)
class _Product:
    """Of one chunk."""

    key: KernelKey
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
        steps = blocks * ((left.length + (height() - 1)) // height()) * v.maximum(self.terms, 1)
        pace = v.constant(self.key.chunk << _FRACTION, I64) // steps
        with counting(0, left.length, height()) as row, counting(0, blocks) as block:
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
            for i in range(height())
        ]
        memory.prefetch(v.joined([place for line in places for place in line]), writing=True)
        totals = [[Variable(v.constant(0, F32, lanes())) for _ in line] for line in places]
        numbers = memory.advanced(left.packed, row // lanes() * plane(), row % lanes())
        vectors = memory.advanced(right.packed, vector * plane())
        with counting(0, self.terms, unroll=False) as term:
            self._prefetch(*ahead)
            add_term(
                totals,
                [memory.advanced(numbers, term * lanes(), i) for i in range(height())],
                [memory.advanced(vectors, term * lanes(), j * plane()) for j in range(width)],
            )
        counts = [*[None] * (width - 1), right.length - (vector + (width - 1)) * lanes()]
        for i, lines in enumerate(zip(places, totals, strict=True)):
            with when(row + i < left.length, likely=True):
                for place, total, count in zip(*lines, counts, strict=True):
                    before = v.where(self.is_first, 0.0, memory.load_lanes(place, lanes(), count))
                    memory.store_lanes(place, total.value + before, count)


@staged
def _run(key: KernelKey, call: Value, task: Value) -> None:
    """The step's arrays are both operands, the copies of the result, and the threads' memory."""
    args, (*arrays, result, scratch) = InMemory.of(Arguments, call), arrays_of(call, 4)
    operands = [entry_of(Factor, call, args.operands, n) for n in range(2)]
    numbers = []
    for count in (
        *(each.shares for each in operands),
        args.rectangle_count,
        args.groups,
        args.parts,
    ):
        numbers.append(task % count)
        task //= count
    *share_numbers, number, group, part = numbers
    rectangle, chunk = entry_of(Rectangle, call, args.rectangles, number), key.chunk
    element = F32 if key.term_positions == 1 else I32
    packed, shares = memory.address(scratch, element, thread_number(call) * args.thread_lanes), []
    for operand, array, start, n in zip(
        operands, arrays, rectangle[3:5], share_numbers, strict=True
    ):
        vectors = (operand.length + (lanes() - 1)) // lanes()
        low, high = ((n + each) * vectors // operand.shares for each in (0, 1))
        first, table = low * lanes(), memory.local_array(I64, 2 * (chunk + SPARE))
        memory.clear(table, v.constant(8 * 2 * (chunk + SPARE), I64))
        data = element_at(array, key.dtype, group * operand.length, first)
        length = v.minimum(high * lanes(), operand.length) - first
        shares.append(_Share(first, length, data, Offsets(table, start, *operand[2:]), packed))
        packed = memory.advanced(packed, (high - low) * plane())
    left, right = shares[0]._replace(length=shares[0].length - rectangle.missing), shares[1]
    steps = (part * args.part_step, group * args.group_step, rectangle.result)
    corner = left.first * args.row_step, right.first // lanes() * args.vector_step
    result = memory.address(result, F32, *steps, *corner)
    first, end = ((part + n) * rectangle.positions // args.parts for n in (0, 1))
    # The first round only lists positions. A tap with none still has a chunk, which writes zeros.
    with counting(first - chunk, v.maximum(end, first + 1), chunk) as start:
        half = (start + chunk - first) // chunk & 1
        count, following = (v.maximum(v.minimum(end - start - n, chunk), 0) for n in (0, chunk))
        tables = [share.part(key, 1 - half) for share in shares]
        list_positions(tables, (rectangle.rows, rectangle.columns), start + chunk, following)
        with when(start >= first):
            for share in (left, right):
                _pack(key, share, half, count)
            terms = (count + (key.term_positions - 1)) // key.term_positions
            _Product(key, args, (left, right), result, half, terms, start == first).compute()


def correlator(key: KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run(key, call, task)

    return kernel
