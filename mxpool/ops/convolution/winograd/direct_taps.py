"""The inaccurate taps of a task of the weights' gradient: set to 0, or else computed directly.

A tap is 0 if x or dy is zero in each of its terms. Once the 36 sums of a channel and a filter are
transformed, the first is overwritten by a *mark*, which holds their `ErrorFlags` as bits. The
worklist has a list for each tap, its length first, of the channels to compute directly.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import Variable, counting, when
from mxpool.jit.isa import lanes
from mxpool.jit.staging import staged
from mxpool.jit.vector import F32, I32, I64, Operand, Value

from .accuracy import ErrorFlags, contains, inaccurate
from .algebra import (
    MATRICES,
    OUTPUTS,
    SIDE,
    TAPS,
    at,
    block,
    heights,
    in_register_blocks,
    load,
    multiply,
)
from .tiles import CHUNK, SPACING, Frame, beside, corner, data_of, gradient_of, worklist_at

#: The tiles that are searched for terms at a time, with a bit of a lane for each.
GROUP = 32
_COUNT = TAPS**2
_ALL = 2**_COUNT - 1
#: Where a mark's fields start, after `noise`. The last is the taps known to have a nonzero term.
_FAINT, _OVERFLOW, _SEEN = _COUNT, 2 * _COUNT, 2 * _COUNT + 1


class Task(NamedTuple):
    """Its copy of the result, and the first and the count of its channels and its filters."""

    part: Any
    channel: Any
    channels: Any
    filter: Any
    filters: Any


def sum_plane() -> int:
    return CHUNK * block() + SPACING


def worklist_words(channels: int) -> int:
    return _COUNT * (1 + channels)


def sums_at(frame: Frame, channel: Value, filter_: Value) -> Value:
    """In the first of 36 matrices, (channel, filter). Both are counted from the task's first."""
    chunks = v.round_up(frame.args.task_channels, CHUNK) // CHUNK
    pair = (filter_ // block() * chunks + channel // CHUNK) * (MATRICES * sum_plane())
    return at(frame.scratch, frame.args.weights, pair, channel % CHUNK * block(), filter_ % block())


def result_at(frame: Frame, task: Task, channel: Value, filter_: Value, tap: Operand = 0) -> Value:
    """In the packed form, (part, block, channel, tap, filter)."""
    args = frame.args
    blocks = v.round_up(args.filters, block()) // block()
    first = (task.part * blocks + (task.filter + filter_) // block()) * args.channels
    row = (first + task.channel + channel) * _COUNT + tap
    return at(frame.arrays[2], row * block(), filter_ % block())


def _mark_at(frame: Frame, channel: Value, filter_: Value) -> Value:
    return memory.address(sums_at(frame, channel, filter_), I32)


def store_mark(frame: Frame, channel: Value, filter_: Value, flags: ErrorFlags) -> None:
    mark = flags.noise | flags.faint << _FAINT | flags.overflow << _OVERFLOW
    memory.store(_mark_at(frame, channel, filter_), mark)


def _signs(frame: Frame, channel: Value, filter_: Value) -> ErrorFlags:
    mark = memory.load(_mark_at(frame, channel, filter_), lanes())
    return ErrorFlags(mark & _ALL, mark >> _FAINT & _ALL, mark >> _OVERFLOW & 1)


def _unseen(mark: Value) -> Value:
    """The taps that may have no terms."""
    return v.where(contains(mark, _OVERFLOW), 0, mark & ~(mark >> _SEEN) & _ALL)


def _occupancy(table: Value, side: int, index: Value, position: Operand = 0) -> Value:
    """In a table (vector, position, lane) of bit sets: the tiles that are nonzero there."""
    vector = (index // lanes() * side**2 + position) * lanes()
    return memory.address(table, I32, vector, index % lanes())


@staged
def find_terms(frame: Frame, task: Task, first: Value, tiles: Value) -> None:
    """Mark the taps for which some position of these tiles is zero in neither x nor dy."""
    in_x, in_dy = frame.scratch, at(frame.scratch, frame.args.products)
    for table, side, source_map, low, count in (
        (in_x, SIDE, data_of(frame), task.channel, task.channels),
        (in_dy, OUTPUTS, gradient_of(frame), task.filter, task.filters),
    ):
        memory.clear(table, count * (4 * side**2))
        with counting(0, tiles) as slot:
            bit = v.constant(1, I32) << slot.to(I32)
            place_of = source_map.patch(corner(frame.args, first + slot), side, frame.args.dilation)
            sources = [place_of(i, j) for i in range(side) for j in range(side)]
            with counting(0, count // lanes()) as vector:
                index = vector * lanes()
                for position, source in enumerate(sources):
                    place = _occupancy(table, side, index, position)
                    bits = memory.load(place, lanes())
                    is_zero = load(source, low, index) == 0
                    memory.store(place, v.where(is_zero, bits, bits | bit))

    with counting(0, task.filters, lanes()) as filter_:
        outputs = {
            i * SIDE + j: memory.load(_occupancy(in_dy, OUTPUTS, filter_, i * OUTPUTS + j), lanes())
            for i in range(OUTPUTS)
            for j in range(OUTPUTS)
        }
        with counting(0, task.channels) as channel:
            place, inputs = _mark_at(frame, channel, filter_), _occupancy(in_x, SIDE, channel)
            mark = memory.load(place, lanes())
            with when(v.across_lanes("or", _unseen(mark) > 0)):
                for tap in range(_COUNT):
                    start = memory.address(inputs, I32, (tap // TAPS * SIDE + tap % TAPS) * lanes())
                    terms = (
                        bits & memory.load(memory.address(start, I32, position * lanes()))
                        for position, bits in outputs.items()
                    )
                    mark = v.where(
                        reduce(operator.or_, terms) == 0, mark, mark | 1 << (_SEEN + tap)
                    )
                memory.store(place, mark)


@staged
def clear_empty(frame: Frame, task: Task) -> None:
    """After `find_terms` has seen every tile, zero the taps without terms, and unflag them."""
    with counting(0, task.filters, lanes()) as filter_, counting(0, task.channels) as channel:
        place = _mark_at(frame, channel, filter_)
        mark = memory.load(place, lanes())
        empty = _unseen(mark)
        with when(v.across_lanes("or", empty > 0)):
            memory.store(place, mark & ~(empty | empty << _FAINT))
            for tap in range(_COUNT):
                result = result_at(frame, task, channel, filter_, tap)
                memory.store(result, v.where(contains(empty, tap), 0.0, load(result)))


def _list(frame: Frame, tap: Value, index: Operand = -1) -> Value:
    """The address of an entry, or by default of the length."""
    return worklist_at(frame, tap * (frame.args.task_channels + 1) + 1, index)


@staged
def list_inaccurate(frame: Frame, task: Task, filter_: Value) -> Value:
    """List the inaccurate taps of a block of filters, and zero them. True if there are any."""
    vectors = (filter_, v.minimum(filter_ + lanes(), task.filters - lanes()))
    with counting(0, _COUNT) as tap:
        memory.store(_list(frame, tap), v.constant(0, I64))
    # An outlier in dy shows as faint taps in many channels of one filter.
    faint = [Variable(v.constant(0, I32, lanes())) for _ in vectors]
    with counting(0, task.channels) as channel:
        for count, vector in zip(faint, vectors, strict=True):
            found = v.minimum(_signs(frame, channel, vector).faint, 1)
            count.value += found
    strict = [count.value * 4 > task.channels for count in faint]
    listed = Variable(v.constant(0, I64))
    with counting(0, task.channels) as channel:
        low, high = map(inaccurate, (_signs(frame, channel, each) for each in vectors), strict)
        inexact = (low | high) & _ALL
        with (
            when(inexact > 0, likely=False),
            counting(0, _COUNT) as tap,
            when(contains(inexact, tap)),
        ):
            length = memory.load(_list(frame, tap))
            memory.store(_list(frame, tap, length), channel)
            memory.store(_list(frame, tap), length + 1)
            listed.value = length + 1
            memory.store(result_at(frame, task, channel, filter_, tap), v.constant(0, F32, block()))
    return listed.value > 0


@staged
def add_directly(frame: Frame, task: Task, filter_: Value, first: Value, end: Value) -> None:
    """Computes the listed taps of a block over these tiles, a group of them at a time."""
    args, last = frame.args, task.filters - filter_ - lanes()  # spare lanes repeat the last ones

    with counting(first, end, GROUP) as start, counting(0, _COUNT) as tap:
        count = memory.load(_list(frame, tap))

        @contextmanager
        def positions() -> Iterator[tuple[Value, Value]]:
            """In x and in dy. Padding is left out, since its zeros times infinity would be NaN."""
            with counting(start, v.minimum(start + GROUP, end)) as tile:
                top_left = corner(args, tile)
                with (
                    counting(0, OUTPUTS, unroll=False) as i,
                    counting(0, OUTPUTS, unroll=False) as j,
                ):
                    output = beside(args, top_left, i, j)
                    x, is_read = data_of(frame).at(beside(args, output, tap // TAPS, tap % TAPS))
                    dy, is_written = gradient_of(frame).at(output)
                    with when(is_read & is_written, likely=True):
                        yield at(x, task.channel), at(dy, task.filter, filter_)

        def register_block(first: Value, height: int) -> None:
            entries = (v.minimum(first + row, count - 1) for row in range(height))
            channels = [memory.load(_list(frame, tap, entry)) for entry in entries]
            multiply(
                lambda row, term: at(term[0], channels[row]),
                lambda term, column: load(term[1], v.minimum(last, column) if column else 0),
                lambda row: result_at(frame, task, channels[row], filter_, tap),
                (height, positions()),
            )

        in_register_blocks(0, count, register_block, heights()[::2])
