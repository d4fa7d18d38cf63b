"""A forward pass's outputs one window at a time: those of zeros, and those computed directly.

The notes hold each slot's set of windows of zeros, and then a list of the outputs to compute.
"""

from __future__ import annotations

from numba.core import cgutils

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.staging import staged
from mxpool.jit.sweep import given
from mxpool.jit.vector import F32, I1, I64, Operand, Value
from mxpool.ops.elementwise.activation import activated

from .algebra import (
    MATRICES,
    OUTPUTS,
    SIDE,
    TAPS,
    Variable,
    at,
    block,
    counting,
    heights,
    in_strips,
    lanes,
    load,
    multiply,
)
from .doubts import holds
from .tiles import Place, Work, corner, input_at, note

#: The outputs of a tile.
WINDOWS = OUTPUTS * OUTPUTS


def note_words(tiles: int) -> int:
    return tiles * (1 + WINDOWS)


def bias_of(work: Work, filter_: Value) -> Value:
    bias, zero = work.arrays[2], v.constant(0, F32, lanes())
    return v.either(given(bias), lambda: load(bias, filter_), lambda: zero)


def write(work: Work, place: Place, filter_: Value, biased: Value) -> None:
    """One vector of an output, through the residual and the activation."""
    job, (image, row, column), (residual, y) = work.job, place, work.arrays[3:]
    position = (image * job.output_height + row) * job.output_width + column
    offset = position * job.filters + filter_
    total = v.either(given(residual), lambda: biased + load(residual, offset), lambda: biased)
    memory.prefetch(at(y, offset, job.filters * OUTPUTS))  # for the next tile
    memory.store(at(y, offset), activated(total, *work.activation))


def output_of(work: Work, tile: Value, window: Value) -> Place:
    image, top, left = corner(work.job, tile)
    return image, top + window // OUTPUTS, left + window % OUTPUTS


@staged
def note_zeros(work: Work, tile: Value, slot: Value) -> None:
    job, (image, top, left) = work.job, corner(work.job, tile)

    def nonzero(i: Operand, j: Operand, channel: Operand) -> Value:
        position, _ = input_at(work, (image, top + i, left + j))
        return v.across_lanes("or", ~(load(position, channel) == 0))

    def search() -> Value:
        occupied = Variable(v.constant(0, I64))
        with counting(0, MATRICES) as index, counting(0, job.channels, lanes()) as channel:
            found = nonzero(index // SIDE, index % SIDE, channel).cast("zext", I64)
            occupied.value |= found << index
        window = sum(1 << i * SIDE + j for i in range(TAPS) for j in range(TAPS))
        empty = v.constant(0, I64)
        for each in range(WINDOWS):
            row, column = divmod(each, OUTPUTS)
            read = occupied.value & (window << (row * SIDE + column))
            empty = v.where(read == 0, empty | (1 << each), empty)
        return empty

    # Every window holds one of the four positions in the middle, so a glance at those may do.
    dense = v.constant(1, I1)
    for i, j in ((2, 2), (2, 3), (3, 2), (3, 3)):
        dense &= nonzero(i, j, 0)
    memory.store(note(work, slot), v.either(dense, lambda: v.constant(0, I64), search))


@staged
def note_outputs(work: Work, count: Value, tile: Value, doubts: Value) -> Value:
    """Lengthen the list. `doubts` is a set of windows for each vector of a block, in turn."""
    length = Variable(count)
    with counting(0, WINDOWS) as window:
        vectors = ((doubts >> window) & 1) | ((doubts >> (window + WINDOWS - 1)) & 2)
        with v.builder().if_then((vectors > 0).only):
            entry = (tile * WINDOWS + window) << 2 | vectors
            memory.store(note(work, work.job.box_tiles, length.value), entry)
            length.value += 1
    return length.value


@staged
def compute_outputs(work: Work, count: Value, filter_: Value) -> None:
    """Those on the list, for one block of filters. Their sums take the place of the products."""
    job, (tallest, _) = work.job, heights()
    sums = at(work.scratch, job.products)
    discarded = at(sums, tallest * block())
    sources, targets = (
        Value(cgutils.alloca_once(v.builder(), F32.as_pointer(), tallest)) for _ in range(2)
    )

    def listed(index: Value) -> tuple[Place, Value]:
        entry = memory.load(note(work, job.box_tiles, v.minimum(index, count - 1)))
        return output_of(work, (entry >> 2) // WINDOWS, (entry >> 2) % WINDOWS), entry & 3

    def item(table: Value, row: Operand) -> Value:
        return memory.address(table, F32.as_pointer(), row)

    def strip(first: Value, height: int) -> None:
        with counting(0, (tallest + 1) * block(), lanes()) as index:
            memory.store(at(sums, index), v.constant(0, F32, lanes()))
        with counting(0, TAPS**2) as tap:
            with counting(0, height) as row:
                (image, top, left), _ = listed(first + row)
                source, inside = input_at(work, (image, top + tap // TAPS, left + tap % TAPS))
                # Padding is left out, since its zeros times an infinite weight would be NaN.
                target = v.each(v.builder().select, inside, at(sums, row * block()), discarded)
                memory.store(item(sources, row), source)
                memory.store(item(targets, row), target)
            inputs = [memory.load(item(sources, each)) for each in range(height)]
            stored = v.where(job.flipped > 0, TAPS**2 - 1 - tap, tap)
            weights = at(work.arrays[1], (filter_ * TAPS**2 + stored * block()) * job.channels)
            multiply(
                lambda row, term: at(inputs[row], term),
                lambda term, column: at(weights, term * block(), column),
                lambda row: memory.load(item(targets, row)),
                (height, counting(0, job.channels)),
            )
        with counting(0, v.minimum(count - first, height)) as row:
            place, vectors = listed(first + row)
            with counting(0, 2) as vector, v.builder().if_then(holds(vectors, vector).only):
                start = filter_ + vector * lanes()
                total = load(sums, row * block(), vector * lanes())
                write(work, place, start, total + bias_of(work, start))

    in_strips(count, strip)
