"""The 36 products of a forward pass, for one block of filters and one chunk of channels.

Weights are transformed as they are multiplied. So only their 9 taps come from memory, and the 36
values that those become never fill the first cache. Row i of G makes a *line* of each column of
taps, and row j makes matrix (i, j) of the three lines. Each row of G is ``(1, p, p * p)`` for a
point p, but the last, which picks the last of three. So where a window lacks its first or its last
tap, a row and a column of the matrices are zeros, and only 25 are multiplied.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import Variable, counting, when
from mxpool.jit.isa import lanes, target
from mxpool.jit.staging import Static, staged
from mxpool.jit.vector import F32, I1, I64, Integer, Operand, Value

from .algebra import (
    MATRICES,
    POINTS,
    SIDE,
    TAPS,
    G,
    accumulate,
    at,
    block,
    covered,
    heights,
    in_register_blocks,
    load,
    multiply,
    transformed,
)
from .tiles import CHUNK, SPACING, Frame, Stack, tap_of

INPUTS = Stack.by_tile(CHUNK)
_LAST = SIDE - 1
#: What transforming a vector of weights takes: in a pass over a few tiles, times their number,
#: since fewer registers spill; and otherwise.
_PASS_OPERATIONS, _TRANSFORM_OPERATIONS = 336, 160


def products() -> Stack:
    return Stack.by_tile(block())


def _weight_plane() -> int:
    return CHUNK * block() + SPACING


def weight_floats() -> int:
    """The three lines, and then one matrix."""
    return (TAPS + 1) * _weight_plane()


def _few() -> int:
    """The tiles whose sums for a row of six matrices fit the registers."""
    return target().unroll


def _first_height() -> int:
    """Of a product's first register block, which leaves registers for transforming weights."""
    return 2 * _few() + 1


def slots(tiles: Integer) -> Integer:
    """Those that the register blocks of a task cover."""
    tall, few = _first_height(), v.round_up(tiles, _few())
    many = tall + covered(tiles - tall, heights())
    if isinstance(tiles, int):
        return few if tiles < tall else many
    return v.where(tiles < tall, few, many)


@cache
def operations(tiles: int, stride: int) -> float:
    """Roughly, the vector operations of a task for one channel and one vector of filters."""
    rows, is_few = SIDE - (stride > 1), tiles < _first_height()
    transform = _PASS_OPERATIONS * slots(tiles) // _few() ** 2 if is_few else _TRANSFORM_OPERATIONS
    return (rows * (SIDE if is_few else rows) * slots(tiles) + transform * rows / SIDE) * stride**2


def _point(number: Value) -> Value:
    """0 in place of infinity."""
    found = v.constant(0, F32)
    for index, point in enumerate(POINTS):
        found = v.where(number == index, float(point), found)
    return found


def _polynomial(coefficients: Sequence[Value], x: Value) -> Value:
    constant, linear, square = coefficients
    return v.math("fmuladd", v.math("fmuladd", square, x, linear), x, constant)


@dataclass(frozen=True)
class KernelKey(Static):
    stride: int

    @property
    def side(self) -> int:
        """Of the filter."""
        return TAPS - 1 + self.stride

    @property
    def term_floats(self) -> int:
        return self.side**2 * block()


def _is_needed(key: KernelKey, frame: Frame, axis: int, point: Value) -> Value:
    """Whether that row or column of the matrices is not all zeros."""
    if key.stride == 1:
        return v.constant(1, I1)
    skipped: Value = point == v.where(frame.phases[axis] > 0, 0, v.constant(_LAST, I64))
    return ~skipped


@dataclass(frozen=True)
class _Row:
    """Six of the products."""

    key: KernelKey
    frame: Frame
    packed: Value
    #: The rows of the window that it combines.
    rows: list[Value]
    point: Value
    channels: Value
    #: Of its first matrix.
    inputs: Value
    sums: Value
    is_fresh: Value
    #: Its sixth of the next chunk's weights, which it prefetches.
    following: Value

    def _or_zeros(self, axis: int, n: Operand, value: Value) -> Value:
        is_there = self.key.stride == 1 or (isinstance(n, int) and n == 1)
        return (
            value
            if is_there
            else v.where(tap_of(self.frame, axis, n)[1].splat(lanes()), value, 0.0)
        )

    def line(self, n: Operand, channel: Value, column: Operand) -> Value:
        """Of that column of the window, for a vector of filters."""
        first = channel * self.key.term_floats + tap_of(self.frame, 1, n)[0] * block() + column
        starts = (tap_of(self.frame, 0, row)[0] * (self.key.side * block()) for row in self.rows)
        taps = (load(self.packed, start, first) for start in starts)
        return _polynomial(list(map(partial(self._or_zeros, 0), self.rows, taps)), self.point)

    def multiply_together(self, tiles: Value) -> None:
        """For a few tiles: all six at once, with no transformed weight in memory."""
        cells = [(j, slot) for j in range(SIDE) for slot in range(_few())]
        vectors, pace = block() // lanes(), TAPS**2 * lanes() // SIDE
        with counting(0, tiles, _few()) as first, counting(0, vectors, unroll=False) as vector:
            totals = [Variable(v.constant(0, F32, lanes())) for _ in cells]
            inputs, column = at(self.inputs, first * INPUTS.slot), vector * lanes()
            with counting(0, self.channels, unroll=False) as channel:
                for offset in range(0, pace, SPACING):
                    place = at(self.following, (vector * self.channels + channel) * pace, offset)
                    memory.prefetch(place, level=2)
                lines = [self._or_zeros(1, n, self.line(n, channel, column)) for n in range(TAPS)]
                weights = transformed(G, lines)
                for (j, slot), total in zip(cells, totals, strict=True):
                    x = memory.load(at(inputs, channel, slot * INPUTS.slot + j * INPUTS.matrix))
                    total.value = v.math("fmuladd", weights[j], x, total.value)
            sums, stack = at(self.sums, first * products().slot, column), products()
            places = [at(sums, slot * stack.slot + j * stack.matrix) for j, slot in cells]
            accumulate(places, totals, self.is_fresh)

    def multiply_in_turn(self, tiles: Value, planes: Value) -> None:
        """The first register block of each leaves its weights in `planes` for the others.

        The first and the last matrix are lines themselves, so they come first.
        """
        first_turn = self.frame.phases[1] if self.key.stride > 1 else 0
        with counting(0, SIDE, unroll=False) as turn:
            j, next_j = (v.where(n == 1, _LAST, v.where(n > 1, n - 1, n)) for n in (turn, turn + 1))
            onward = (v.where(turn == _LAST, SIDE, next_j) - j) * INPUTS.matrix
            own, pace = v.where(turn < 2, turn * (TAPS - 1), TAPS), TAPS**2 * block() // MATRICES

            def place(plane: Operand, channel: Value, column: int) -> Value:
                return at(planes, plane * _weight_plane(), channel * block(), column)

            def kept(channel: Value, column: int, value: Value) -> Value:
                if not column:
                    ahead = at(self.following, (turn * self.channels + channel) * pace)
                    memory.prefetch(ahead, level=2)
                memory.store(place(own, channel, column), value)
                return value

            def outer(channel: Value, column: int) -> Value:
                with when(turn == first_turn):
                    memory.store(place(1, channel, column), self.line(1, channel, column))
                return kept(channel, column, self.line(own, channel, column))

            def inner(channel: Value, column: int) -> Value:
                lines = [load(place(plane, channel, column)) for plane in range(TAPS)]
                return kept(
                    channel,
                    column,
                    _polynomial([self._or_zeros(1, *each) for each in enumerate(lines)], point),
                )

            def again(slot: Value, height: int) -> None:
                self._register_block(j, onward, slot, height, lambda *cell: load(place(own, *cell)))

            point = _point(j)
            with when(_is_needed(self.key, self.frame, 1, j)):
                for weights, is_chosen in ((outer, turn < 2), (inner, turn >= 2)):
                    with when(is_chosen):
                        self._register_block(j, onward, 0, _first_height(), weights)
                in_register_blocks(_first_height(), tiles, again, heights())

    def _register_block(
        self, j: Value, onward: Value, slot: Operand, height: int, weights: Callable[..., Value]
    ) -> None:
        """It prefetches its rows of the next product, which lie `onward`, a line with each term."""
        rows, lines = at(self.inputs, j * INPUTS.matrix, slot * INPUTS.slot), CHUNK // SPACING
        sums = at(self.sums, j * products().matrix, slot * products().slot)
        multiply(
            lambda row, term: at(rows, term, row * INPUTS.slot),
            weights,
            lambda row: at(sums, row * products().slot),
            (height, counting(0, self.channels, unroll=False)),
            self.is_fresh,
            lambda term: memory.prefetch(
                at(rows, onward, term // lines * INPUTS.slot, term % lines * SPACING)
            ),
        )


@staged
def multiply_chunk(
    key: KernelKey, frame: Frame, filter_: Value, channel: Value, tiles: Value
) -> None:
    """Adds a chunk's share to the products of one block of filters."""
    args, count = frame.args, v.minimum(frame.args.channels - channel, CHUNK)
    packed = at(frame.arrays[1], (filter_ // block() * args.channels + channel) * key.term_floats)
    inputs, sums = (
        at(frame.scratch, channel // CHUNK * args.input_chunk),
        at(frame.scratch, args.products),
    )
    following = at(packed, count * key.term_floats)
    if key.stride > 1:
        # All phases read the same weights, so each fetches a part of the next block's.
        phase = frame.phases[0] * key.stride + frame.phases[1]
        following = at(packed, (args.channels + phase * count // key.stride**2) * key.term_floats)
        with when(channel == 0):
            memory.clear(sums, tiles * (4 * products().slot))
    with counting(0, SIDE, unroll=False) as i, when(_is_needed(key, frame, 0, i)):
        # G's first and last rows take one row of taps each, which is read in place of the others.
        rows = [
            v.where(i == 0, 0, v.where(i == _LAST, TAPS - 1, v.constant(n, I64)))
            for n in range(TAPS)
        ]
        row = _Row(
            *(key, frame, packed, rows, _point(i), count),
            at(inputs, i * (SIDE * INPUTS.matrix)),
            at(sums, i * (SIDE * products().matrix)),
            channel == 0,
            at(following, i * count * (TAPS**2 * block() // SIDE)),
        )
        with when(tiles < _first_height()):
            row.multiply_together(tiles)
        with when(tiles >= _first_height()):
            row.multiply_in_turn(tiles, at(frame.scratch, args.weights))
