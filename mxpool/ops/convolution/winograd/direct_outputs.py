"""The outputs of a forward pass that do not come from the transform.

One whose 3x3 window is all zeros is just the bias, and an inaccurate one is computed directly. The
worklist holds each slot's set of all-zero windows, and then the outputs to compute.
"""

from __future__ import annotations

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import Variable, counting, either, when
from mxpool.jit.isa import lanes, target
from mxpool.jit.memory import given
from mxpool.jit.staging import staged
from mxpool.jit.vector import F32, I1, I64, Operand, Value
from mxpool.ops.elementwise.activation import activated

from .accuracy import contains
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
from .tiles import Frame, Place, beside, corner, input_at, worklist_at

#: The outputs of a tile.
WINDOWS = OUTPUTS * OUTPUTS


def worklist_words(tiles: int) -> int:
    return tiles * (1 + WINDOWS)


def _lanes_at(frame: Frame, filter_: Value) -> Value | None:
    """The filters from this one on, where masks are free, so that a vector may be partial."""
    return frame.args.filters - filter_ if target().has_free_masks else None


def bias_of(frame: Frame, filter_: Value) -> Value:
    bias, zero = frame.arrays[2], v.constant(0, F32, lanes())
    return either(
        given(bias),
        lambda: memory.load_lanes(at(bias, filter_), lanes(), _lanes_at(frame, filter_)),
        lambda: zero,
    )


def write(frame: Frame, place: Place, filter_: Value, biased: Value) -> None:
    """One vector of an output, through the residual and the activation."""
    args, (image, row, column), (residual, y) = frame.args, place, frame.arrays[3:]
    position = (image * args.output_height + row) * args.output_width + column
    added, offset = (
        position * pitch + filter_ for pitch in (args.residual_pitch, args.result_pitch)
    )
    count = _lanes_at(frame, filter_)
    total = either(
        given(residual),
        lambda: biased + memory.load_lanes(at(residual, added), lanes(), count),
        lambda: biased,
    )
    memory.prefetch(at(y, offset, args.result_pitch * OUTPUTS))  # for the next tile
    memory.store_lanes(at(y, offset), activated(total, *args.reals), count)


def output_of(frame: Frame, tile: Value, window: Value) -> Place:
    return beside(frame.args, corner(frame.args, tile), window // OUTPUTS, window % OUTPUTS)


@staged
def list_zeros(frame: Frame, tile: Value, slot: Value) -> None:
    args, first = frame.args, corner(frame.args, tile)

    def nonzero(i: Operand, j: Operand, channel: Operand) -> Value:
        position, _ = input_at(frame, beside(args, first, i, j))
        return v.across_lanes("or", ~(load(position, channel) == 0))

    def search() -> Value:
        occupied = Variable(v.constant(0, I64))
        with counting(0, MATRICES) as index, counting(0, args.channels, lanes()) as channel:
            found = nonzero(index // SIDE, index % SIDE, channel).cast("zext", I64)
            occupied.value |= found << index
        window = sum(1 << i * SIDE + j for i in range(TAPS) for j in range(TAPS))
        empty = v.constant(0, I64)
        for each in range(WINDOWS):
            row, column = divmod(each, OUTPUTS)
            read = occupied.value & (window << (row * SIDE + column))
            empty = v.where(read == 0, empty | (1 << each), empty)
        return empty

    # Every window holds one of the four middle positions, so if those are nonzero, none is empty.
    dense = v.constant(1, I1)
    for i, j in ((2, 2), (2, 3), (3, 2), (3, 3)):
        dense &= nonzero(i, j, 0)
    memory.store(worklist_at(frame, slot), either(dense, lambda: v.constant(0, I64), search))


@staged
def list_outputs(frame: Frame, count: Value, tile: Value, inexact: Value) -> Value:
    """Append to the worklist. `inexact` is a set of windows for each vector of a block, in turn."""
    length = Variable(count)
    with counting(0, WINDOWS) as window:
        vectors = ((inexact >> window) & 1) | ((inexact >> (window + WINDOWS - 1)) & 2)
        with when(vectors > 0):
            entry = (tile * WINDOWS + window) << 2 | vectors
            memory.store(worklist_at(frame, frame.args.task_tiles, length.value), entry)
            length.value += 1
    return length.value


@staged
def compute_outputs(frame: Frame, count: Value, filter_: Value) -> None:
    """Those on the list, for one block of filters. Their sums take the place of the products."""
    args, (tallest, _) = frame.args, heights()
    sums = at(frame.scratch, args.products)
    discarded = at(sums, tallest * block())
    sources, targets = (memory.local_array(F32.as_pointer(), tallest) for _ in range(2))

    def listed(index: Value) -> tuple[Place, Value]:
        entry = memory.load(worklist_at(frame, args.task_tiles, v.minimum(index, count - 1)))
        return output_of(frame, (entry >> 2) // WINDOWS, (entry >> 2) % WINDOWS), entry & 3

    def item(table: Value, row: Operand) -> Value:
        return memory.address(table, F32.as_pointer(), row)

    def register_block(first: Value, height: int) -> None:
        with counting(0, (tallest + 1) * block(), lanes()) as index:
            memory.store(at(sums, index), v.constant(0, F32, lanes()))
        with counting(0, TAPS**2) as tap:
            with counting(0, height) as row:
                output, _ = listed(first + row)
                source, inside = input_at(frame, beside(args, output, tap // TAPS, tap % TAPS))
                # Padding is left out, since its zeros times an infinite weight would be NaN.
                target = v.each(v.builder().select, inside, at(sums, row * block()), discarded)
                memory.store(item(sources, row), source)
                memory.store(item(targets, row), target)
            inputs = [memory.load(item(sources, each)) for each in range(height)]
            stored = v.where(args.flipped > 0, TAPS**2 - 1 - tap, tap)
            weights = at(frame.arrays[1], (filter_ * TAPS**2 + stored * block()) * args.channels)
            multiply(
                lambda row, term: at(inputs[row], term),
                lambda term, column: at(weights, term * block(), column),
                lambda row: memory.load(item(targets, row)),
                (height, counting(0, args.channels)),
            )
        with counting(0, v.minimum(count - first, height)) as row:
            place, vectors = listed(first + row)
            with counting(0, 2) as vector, when(contains(vectors, vector)):
                start = filter_ + vector * lanes()
                total = load(sums, row * block(), vector * lanes())
                write(frame, place, start, total + bias_of(frame, start))

    in_register_blocks(count, register_block)
