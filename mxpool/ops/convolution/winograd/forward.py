"""The kernel of a forward pass, which is also that of the data's gradient::

    y[tile, filter] = A (sum over channels of (G w G') * (B x B')) A'

Its arrays are x, the packed weights, the bias, the residual and y. A task is some tiles and some
blocks of filters; a tile's *slot* is its number in the task. Weights are transformed as they are
used, so only their 9 taps come from memory, and not the 36 values that those become.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import Variable, counting, when
from mxpool.jit.isa import lanes, target
from mxpool.jit.staging import staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, I64, Operand, Value

from . import direct_outputs
from .accuracy import ErrorFlags, contains, inaccurate
from .algebra import (
    MATRICES,
    OUTPUTS,
    SIDE,
    TAPS,
    A,
    G,
    at,
    block,
    covered,
    heights,
    in_register_blocks,
    load,
    multiply,
    sandwich,
)
from .direct_outputs import WINDOWS, Outputs
from .tiles import CHUNK, SPACING, Frame, Stack, corner, gather, open_frame, transform_input

INPUTS = Stack.by_tile(CHUNK)


def products() -> Stack:
    return Stack.by_tile(block())


def _weight_plane() -> int:
    return CHUNK * block() + SPACING


def weight_floats() -> int:
    return (TAPS + 1) * _weight_plane()


def _first_heights() -> tuple[int, int]:
    """Of a product's first register block, which leaves registers for transforming weights."""
    return (9, 4) if target().name == "AVX-512" else (4, 2)


def slots(tiles: int) -> int:
    """Those that the register blocks of a task cover."""
    tall, short = _first_heights()
    return short if tiles <= short else tall + covered(tiles - tall, heights())


def _row_of(matrix: np.ndarray, number: Value) -> list[Value]:
    row = [v.constant(0, F32)] * len(matrix[0])
    for index, line in enumerate(matrix):
        row = [v.where(number == index, float(x), y) for x, y in zip(line, row, strict=True)]
    return row


def _dot(items: Sequence[Value], factors: Sequence[Value], total: Value | None = None) -> Value:
    for item, factor in zip(items, factors, strict=True):
        total = item * factor if total is None else v.math("fmuladd", item, factor, total)
    assert total is not None
    return total


class _Weights(NamedTuple):
    """Matrix (i, j) of a chunk's transformed weights, which are made as they are first multiplied.

    Written out beforehand, they would not fit the first cache. Row i of G makes a *line* of each
    column of taps. The first and the last line are matrices themselves, so those are taken first,
    and the others are sums of all three.
    """

    #: Each row's middle tap, and the step to the next column.
    packed: list[Value]
    step: Value
    row: list[Value]
    column: list[Value]
    #: The three lines, and then any other matrix.
    planes: Value
    j: Value

    @property
    def plane(self) -> Value:
        """Where the matrix is kept."""
        number = v.where(
            self.j == 0, 0, v.where(self.j == SIDE - 1, TAPS - 1, v.constant(TAPS, I64))
        )
        return at(self.planes, number * _weight_plane())

    def _line(self, offset: Operand, term: Value, column: int) -> Value:
        first = offset + term * (TAPS**2 * block()) + column
        return _dot([load(middle, first) for middle in self.packed], self.row)

    def outer(self, term: Value, column: int) -> Value:
        with when(self.j == 0):
            memory.store(
                at(self.planes, _weight_plane(), term * block(), column),
                self._line(0, term, column),
            )
        value = self._line(v.where(self.j == 0, 0 - self.step, self.step), term, column)
        memory.store(at(self.plane, term * block(), column), value)
        return value

    def inner(self, term: Value, column: int, keeps: bool) -> Value:
        places = [
            at(self.planes, n * _weight_plane(), term * block(), column) for n in range(TAPS + 1)
        ]
        first, *others = map(load, places[:TAPS])
        value = _dot(others, self.column[1:], first)
        if keeps:
            memory.store(places[TAPS], value)
        return value


@staged
def _multiply_chunk(frame: Frame, filter_: Value, channel: Value, tiles: Value) -> None:
    """Adds a chunk's share to the products of one block of filters."""
    args, flipped = frame.args, frame.args.flipped > 0
    count, (tall, short) = v.minimum(args.channels - channel, CHUNK), _first_heights()
    packed = at(frame.arrays[1], (filter_ * args.channels + channel * block()) * TAPS**2)
    following = at(packed, count * (TAPS**2 * block()))
    inputs = at(frame.scratch, channel // CHUNK * args.input_chunk)
    step = v.where(flipped, -block(), v.constant(block(), I64))
    with counting(0, SIDE, unroll=False) as i:
        # G's first and last rows take one row of taps each, which is read in place of the others.
        rows = (
            v.where(i == 0, 0, v.where(i == SIDE - 1, TAPS - 1, v.constant(n, I64)))
            for n in range(TAPS)
        )
        middles = [at(packed, TAPS**2 // 2 * block(), (n - 1) * TAPS * step) for n in rows]
        with counting(0, SIDE, unroll=False) as turn:
            j, next_j = (
                v.where(n == 1, SIDE - 1, v.where(n > 1, n - 1, n)) for n in (turn, turn + 1)
            )
            onward = (v.where(turn == SIDE - 1, SIDE, next_j) - j) * INPUTS.matrix
            weights = _Weights(
                middles, step, _row_of(G, i), _row_of(G, j), at(frame.scratch, args.weights), j
            )
            fetched = at(following, (i * SIDE + turn) * count * _pace())

            def register_block(slot: Operand, height: int, right: Any = None) -> None:
                rows = at(inputs, (i * SIDE + j) * INPUTS.matrix, slot * INPUTS.slot)
                sums = at(frame.scratch, args.products, (i * SIDE + j) * products().matrix)

                def prefetch(term: Value) -> None:
                    """Its rows of the next product, and a part of the next chunk of weights."""
                    lines = CHUNK // SPACING
                    memory.prefetch(
                        at(rows, onward, term // lines * INPUTS.slot, term % lines * SPACING)
                    )
                    if right:
                        memory.prefetch(at(fetched, term * _pace()), level=2)

                multiply(
                    lambda row, term: at(rows, term, row * INPUTS.slot),
                    right or (lambda term, column: load(weights.plane, term * block(), column)),
                    lambda row: at(sums, (slot + row) * products().slot),
                    (height, counting(0, count, unroll=False)),
                    channel == 0,
                    prefetch,
                )

            for height, chosen in ((short, tiles <= short), (tall, tiles > short)):
                with when(chosen & (turn < 2)):
                    register_block(0, height, weights.outer)
                with when(chosen & (turn >= 2)):
                    register_block(0, height, partial(weights.inner, keeps=height == tall))
            in_register_blocks(tall, tiles, register_block, heights())


def _pace() -> int:
    """The floats of weights to prefetch with each term, for a chunk in 36 products."""
    return TAPS**2 * block() // MATRICES


@staged
def _start(frame: Frame, first: Value, tiles: Value) -> None:
    """Transforms the tiles. Spare slots get zeros, since what they held may be slow to multiply."""
    args = frame.args
    with counting(0, tiles) as slot:
        place = corner(args, first + slot)
        addresses = transform_input(frame, INPUTS, place, slot, 0, args.channels)
        direct_outputs.outputs_of(frame, place, addresses).store(frame, slot)
    tall, short = _first_heights()
    end = Variable(v.where(tiles > short, tall, v.constant(short, I64)))
    in_register_blocks(
        tall, tiles, lambda row, height: setattr(end, "value", row + height), heights()
    )
    with counting(0, args.channels, CHUNK) as channel:
        spare = at(frame.scratch, channel // CHUNK * args.input_chunk, tiles * INPUTS.slot)
        memory.clear(spare, (end.value - tiles) * (4 * INPUTS.slot))


@staged
def _finish(frame: Frame, slot: Value, filter_: Value) -> Value:
    """Write one vector of filters of a tile. Gives the set of outputs that are left to compute."""
    position, inside, zeros = Outputs.of(frame, slot)
    start = at(frame.scratch, frame.args.products, slot * products().slot, filter_ % block())
    sums = gather(start, products().matrix)
    results = sandwich(A, sums)
    inexact = inaccurate(ErrorFlags.of(A, sums, results).among(inside & ~zeros)) & inside
    trusted, write = inside & ~inexact, direct_outputs.writer(frame, position, filter_)
    for window in range(WINDOWS):
        i, j = divmod(window, OUTPUTS)
        with when(contains(trusted & ~zeros, window), likely=True):
            write(i, j, results[i][j])
    with (
        when((trusted & zeros) > 0, likely=False),
        counting(0, WINDOWS, unroll=False) as empty,
        when(contains(trusted & zeros, empty)),
    ):
        write(empty // OUTPUTS, empty % OUTPUTS, v.constant(0, F32, lanes()))
    return inexact


def convolver(step: int, width: int) -> Kernel:
    """Given the filters of a vector and of a register block."""

    def kernel(call: Any, task: int) -> None:
        frame = open_frame(call)
        args = frame.args
        part, share = divmod(task, -(-args.filters // args.task_filters))
        first, low = part * args.task_tiles, share * args.task_filters
        tiles, high = (
            min(args.task_tiles, args.tiles - first),
            min(low + args.task_filters, args.filters),
        )
        _start(frame, first, tiles)
        for start in range(low, high, width):
            for channel in range(0, args.channels, CHUNK):
                _multiply_chunk(frame, start, channel, tiles)
            listed = 0
            for slot in range(tiles):
                inexact = 0
                for filter_ in range(start, min(start + width, args.filters), step):
                    inexact |= _finish(frame, slot, filter_) << (filter_ - start) // step * WINDOWS
                if inexact:
                    listed = direct_outputs.list_outputs(frame, listed, first + slot, inexact)
            direct_outputs.compute_outputs(frame, listed, start)

    return kernel
