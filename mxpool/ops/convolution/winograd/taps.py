"""The doubtful taps of a box of the weights' gradient: those with no terms, and the others.

Each pair of a channel and a filter has a *mark* in place of its first sum, which holds its `Signs`.
The notes hold a list for each tap, its length first, of the channels to compute directly.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

from numba.core import cgutils

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.staging import staged
from mxpool.jit.vector import F32, I32, I64, Operand, Value

from .algebra import (
    MATRICES,
    OUTPUTS,
    SIDE,
    TAPS,
    Variable,
    at,
    block,
    counting,
    in_strips,
    lanes,
    load,
    multiply,
)
from .doubts import Signs, doubtful, holds
from .tiles import CHUNK, SPACING, Work, corner, gradient_at, input_at, note, patch

#: The tiles that are searched for terms at a time, with a bit of a lane for each.
GROUP = 32
_COUNT = TAPS**2
_ALL = 2**_COUNT - 1
#: Where a mark has each set. The last is of the taps that are known to have a term.
_FAINT, _SPOILT, _SEEN = _COUNT, 2 * _COUNT, 2 * _COUNT + 1


class Box(NamedTuple):
    part: Any
    channel: Any
    channels: Any
    filter: Any
    filters: Any


def sum_plane() -> int:
    return CHUNK * block() + SPACING


def note_words(channels: int) -> int:
    return _COUNT * (1 + channels)


def sums_at(work: Work, channel: Value, filter_: Value) -> Value:
    """In the first of 36 matrices, (channel, filter). Both are counted from the box's first."""
    chunks = (work.job.box_channels + (CHUNK - 1)) // CHUNK
    pair = (filter_ // block() * chunks + channel // CHUNK) * (MATRICES * sum_plane())
    return at(work.scratch, work.job.weights, pair, channel % CHUNK * block(), filter_ % block())


def result_at(work: Work, box: Box, channel: Value, filter_: Value, tap: Operand = 0) -> Value:
    """In the packed form, (part, block, tap, channel, filter)."""
    job = work.job
    blocks = (job.filters + (block() - 1)) // block()
    first = (box.part * blocks + (box.filter + filter_) // block()) * _COUNT
    row = (first + tap) * job.channels + box.channel + channel
    return at(work.arrays[2], row * block(), filter_ % block())


def _mark_at(work: Work, channel: Value, filter_: Value) -> Value:
    return memory.address(sums_at(work, channel, filter_), I32)


def leave_mark(work: Work, channel: Value, filter_: Value, signs: Signs) -> None:
    mark = signs.noise | signs.faint << _FAINT | signs.spoilt << _SPOILT
    memory.store(_mark_at(work, channel, filter_), mark)


def _signs(work: Work, channel: Value, filter_: Value) -> Signs:
    mark = memory.load(_mark_at(work, channel, filter_), lanes())
    return Signs(mark & _ALL, mark >> _FAINT & _ALL, mark >> _SPOILT & 1)


def _unseen(mark: Value) -> Value:
    """The taps that may have no terms."""
    return v.where(holds(mark, _SPOILT), 0, mark & ~(mark >> _SEEN) & _ALL)


def _occupancy(table: Value, side: int, index: Value, position: Operand = 0) -> Value:
    """In (vector, position, lane), where each tile's bit is set if it has no zero there."""
    vector = (index // lanes() * side**2 + position) * lanes()
    return memory.address(table, I32, vector, index % lanes())


@staged
def find_terms(work: Work, box: Box, first: Value, tiles: Value) -> None:
    """Mark the taps for which some position of these tiles is zero in neither x nor dy."""
    in_x, in_dy = work.scratch, at(work.scratch, work.job.products)
    for table, side, position_at, low, count in (
        (in_x, SIDE, input_at, box.channel, box.channels),
        (in_dy, OUTPUTS, gradient_at, box.filter, box.filters),
    ):
        cgutils.memset(v.builder(), table.only, (count * (4 * side**2)).only, 0)
        with counting(0, tiles) as slot:
            bit = v.constant(1, I32) << slot.to(I32)
            places = patch(corner(work.job, first + slot), side)
            sources = [position_at(work, place)[0] for line in places for place in line]
            with counting(0, count // lanes()) as vector:
                index = vector * lanes()
                for position, source in enumerate(sources):
                    place = _occupancy(table, side, index, position)
                    bits = memory.load(place, lanes())
                    is_zero = load(source, low, index) == 0
                    memory.store(place, v.where(is_zero, bits, bits | bit))

    with counting(0, box.filters, lanes()) as filter_:
        outputs = {
            i * SIDE + j: memory.load(_occupancy(in_dy, OUTPUTS, filter_, i * OUTPUTS + j), lanes())
            for i in range(OUTPUTS)
            for j in range(OUTPUTS)
        }
        with counting(0, box.channels) as channel:
            place, inputs = _mark_at(work, channel, filter_), _occupancy(in_x, SIDE, channel)
            mark = memory.load(place, lanes())
            with v.builder().if_then(v.across_lanes("or", _unseen(mark) > 0).only):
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
def clear_empty(work: Work, box: Box) -> None:
    """After `find_terms` has seen every tile, a tap without terms is 0 and is not in doubt."""
    with counting(0, box.filters, lanes()) as filter_, counting(0, box.channels) as channel:
        place = _mark_at(work, channel, filter_)
        mark = memory.load(place, lanes())
        empty = _unseen(mark)
        with v.builder().if_then(v.across_lanes("or", empty > 0).only):
            memory.store(place, mark & ~(empty | empty << _FAINT))
            for tap in range(_COUNT):
                result = result_at(work, box, channel, filter_, tap)
                memory.store(result, v.where(holds(empty, tap), 0.0, load(result)))


def _list(work: Work, tap: Value, index: Operand = -1) -> Value:
    """The address of an entry, or by default of the length."""
    return note(work, tap * (work.job.box_channels + 1) + 1, index)


@staged
def list_doubts(work: Work, box: Box, filter_: Value) -> Value:
    """Those of one block, which start again from 0. Gives whether there are any."""
    vectors = (filter_, v.minimum(filter_ + lanes(), box.filters - lanes()))
    with counting(0, _COUNT) as tap:
        memory.store(_list(work, tap), v.constant(0, I64))
    # An outlier in dy shows as faint taps in many channels of one filter.
    faint = [Variable(v.constant(0, I32, lanes())) for _ in vectors]
    with counting(0, box.channels) as channel:
        for count, vector in zip(faint, vectors, strict=True):
            found = v.minimum(_signs(work, channel, vector).faint, 1)
            count.value += found
    strict = [count.value * 4 > box.channels for count in faint]
    listed = Variable(v.constant(0, I64))
    with counting(0, box.channels) as channel:
        low, high = map(doubtful, (_signs(work, channel, each) for each in vectors), strict)
        doubts = (low | high) & _ALL
        with (
            v.builder().if_then((doubts > 0).only, likely=False),
            counting(0, _COUNT) as tap,
            v.builder().if_then(holds(doubts, tap).only),
        ):
            length = memory.load(_list(work, tap))
            memory.store(_list(work, tap, length), channel)
            memory.store(_list(work, tap), length + 1)
            listed.value = length + 1
            memory.store(result_at(work, box, channel, filter_, tap), v.constant(0, F32, block()))
    return listed.value > 0


@staged
def add_directly(work: Work, box: Box, filter_: Value, tile: Value, tiles: Value) -> None:
    """Add the share of some tiles in one row to the listed taps of a block."""
    job, (x, dy, *_), (image, top, left) = work.job, work.arrays, corner(work.job, tile)
    x, dy = at(x, box.channel), at(dy, box.filter, filter_)
    bottom = v.minimum(top + OUTPUTS, job.output_height)
    right = v.minimum(left + tiles * OUTPUTS, job.output_width)
    last = box.filters - filter_ - lanes()  # spare lanes repeat the last ones

    with counting(0, _COUNT) as tap:
        count = memory.load(_list(work, tap))
        down, across = tap // TAPS - job.pad_top, tap % TAPS - job.pad_left

        @contextmanager
        def positions() -> Iterator[tuple[Value, Value]]:
            """In x and in dy. Padding is left out, since its zeros times infinity would be NaN."""
            rows = v.maximum(top, 0 - down), v.minimum(bottom, job.height - down)
            columns = v.maximum(left, 0 - across), v.minimum(right, job.width - across)
            with counting(*rows) as row, counting(*columns) as column:
                source = (image * job.height + row + down) * job.width + column + across
                target = (image * job.output_height + row) * job.output_width + column
                yield at(x, source * job.channels), at(dy, target * job.filters)

        def strip(first: Value, height: int) -> None:
            entries = (v.minimum(first + row, count - 1) for row in range(height))
            channels = [memory.load(_list(work, tap, entry)) for entry in entries]
            multiply(
                lambda row, term: at(term[0], channels[row]),
                lambda term, column: at(term[1], v.minimum(last, column) if column else 0),
                lambda row: result_at(work, box, channels[row], filter_, tap),
                (height, positions()),
            )

        in_strips(count, strip)
