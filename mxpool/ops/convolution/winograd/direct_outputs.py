"""The outputs of a forward pass that do not come from the transform.

One whose 3x3 window is all zeros is just the bias, and an inaccurate one is computed directly. The
worklist holds each slot's `Outputs`, and then the outputs to compute.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import Variable, counting, either, when
from mxpool.jit.isa import lanes, target
from mxpool.jit.memory import given
from mxpool.jit.staging import staged
from mxpool.jit.vector import F32, I64, Operand, Value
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
from .tiles import Frame, Place, beside, corner, data_of, tap_of, worklist_at

#: The outputs of a tile.
WINDOWS = OUTPUTS * OUTPUTS


def worklist_words(tiles: int) -> int:
    return tiles * (1 + WINDOWS)


def _lanes_at(frame: Frame, filter_: Value) -> Value | None:
    """The filters from this one on, where masks are free, so that a vector may be partial."""
    return frame.args.filters - filter_ if target().has_free_masks else None


def _bias(frame: Frame, filter_: Value) -> Value:
    bias, zero = frame.arrays[2], v.constant(0, F32, lanes())
    return either(
        given(bias),
        lambda: memory.load_lanes(at(bias, filter_), lanes(), _lanes_at(frame, filter_)),
        lambda: zero,
    )


class Outputs(NamedTuple):
    """Of a tile."""

    #: Of the first, in y.
    position: Value
    #: Two sets: those that lie in the image, and those whose windows are all zeros.
    inside: Value
    zeros: Value

    def store(self, frame: Frame, slot: Value) -> None:
        word = (self.position << WINDOWS | self.inside) << WINDOWS | self.zeros
        memory.store(worklist_at(frame, slot), word)

    @classmethod
    def of(cls, frame: Frame, slot: Value) -> Outputs:
        word, bits = memory.load(worklist_at(frame, slot)), 2**WINDOWS - 1
        return cls(word >> 2 * WINDOWS, word >> WINDOWS & bits, word & bits)


def position_of(frame: Frame, place: Place) -> Value:
    """In y, for the first phase."""
    (image, row, column), args = place, frame.args
    line = (image * args.output_height + row) * args.stride
    position: Value = (line * args.output_width + column) * args.stride
    return position


def writer(
    frame: Frame, position: Value, filter_: Value
) -> Callable[[Operand, Operand, Value], None]:
    """Takes a vector of sums through the bias, the residual and the activation.

    It is for the output that many rows and columns of a tile from this position.
    """
    args, (residual, y), count = frame.args, frame.arrays[3:], _lanes_at(frame, filter_)
    width = args.output_width * args.stride
    position += frame.phases[0] * width + frame.phases[1]
    pitch = v.where(given(residual), args.residual_pitch, 0)
    residual = v.each(v.builder().select, given(residual), at(residual), frame.zeros)
    residual = at(residual, position * pitch, filter_)
    y = at(y, position * args.result_pitch, filter_)
    bias = _bias(frame, filter_)

    def write(row: Operand, column: Operand, sums: Value) -> None:
        offset = (width * row + column) * (args.dilation * args.stride)
        total = sums + bias + memory.load_lanes(at(residual, offset * pitch), lanes(), count)
        place = at(y, offset * args.result_pitch)
        memory.prefetch(at(place, args.result_pitch * args.stride * OUTPUTS))  # for the next tile
        memory.store_lanes(place, activated(total, *args.reals), count)

    return write


def _inside(frame: Frame, top: Value, left: Value) -> Value:
    args, found = frame.args, list[Value]()
    for start, end, step in ((top, args.output_height, OUTPUTS), (left, args.output_width, 1)):
        flags = ((start + args.dilation * n < end).cast("zext", I64) for n in range(OUTPUTS))
        found.append(reduce(operator.or_, (flag << n * step for n, flag in enumerate(flags))))
    return found[0] * found[1]


def outputs_of(frame: Frame, first: Place, place: Callable[[int, int], Value]) -> Outputs:
    """Given a tile's corner and the addresses of its inputs."""
    args = frame.args

    def nonzero(position: Value, channel: Operand) -> Value:
        return v.across_lanes("or", ~(load(position, channel) == 0))

    def search() -> Value:
        occupied = Variable(v.constant(0, I64))
        with counting(0, MATRICES, unroll=False) as index:
            position, _ = data_of(frame).at(beside(args, first, index // SIDE, index % SIDE))
            with counting(0, args.channels, lanes(), unroll=False) as channel:
                occupied.value |= nonzero(position, channel).cast("zext", I64) << index
        window = sum(1 << i * SIDE + j for i in range(TAPS) for j in range(TAPS))
        empty = v.constant(0, I64)
        for each in range(WINDOWS):
            row, column = divmod(each, OUTPUTS)
            read = occupied.value & (window << (row * SIDE + column))
            empty = v.where(read == 0, empty | (1 << each), empty)
        return empty

    # Every window holds one of the four middle positions, so if those are nonzero, none is empty.
    dense = reduce(operator.and_, (nonzero(place(i, j), 0) for i in (2, 3) for j in (2, 3)))
    zeros = either(dense, lambda: v.constant(0, I64), search)
    return Outputs(position_of(frame, first), _inside(frame, *first[1:]), zeros)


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
    args, (tallest, _, lowest) = frame.args, heights()
    sums = at(frame.scratch, args.products)
    discarded = at(sums, tallest * block())
    sources, targets = (memory.local_array(F32.as_pointer(), tallest) for _ in range(2))

    def listed(index: Value) -> tuple[Place, Value]:
        entry = memory.load(worklist_at(frame, args.task_tiles, v.minimum(index, count - 1)))
        tile, window = (entry >> 2) // WINDOWS, (entry >> 2) % WINDOWS
        return beside(args, corner(args, tile), window // OUTPUTS, window % OUTPUTS), entry & 3

    def item(table: Value, row: Operand) -> Value:
        return memory.address(table, F32.as_pointer(), row)

    def register_block(first: Value, height: int) -> None:
        with counting(0, (tallest + 1) * block(), lanes()) as index:
            memory.store(at(sums, index), v.constant(0, F32, lanes()))
        with counting(0, TAPS**2) as tap:
            (down, has_row), (across, has_column) = map(
                partial(tap_of, frame), (0, 1), (tap // TAPS, tap % TAPS)
            )
            with counting(0, height) as row:
                output, _ = listed(first + row)
                source, inside = data_of(frame).at(beside(args, output, tap // TAPS, tap % TAPS))
                # Padding is left out, since its zeros times an infinite weight would be NaN.
                target = v.each(
                    v.builder().select,
                    inside & has_row & has_column,
                    at(sums, row * block()),
                    discarded,
                )
                memory.store(item(sources, row), source)
                memory.store(item(targets, row), target)
            inputs = [memory.load(item(sources, each)) for each in range(height)]
            side = args.stride + (TAPS - 1)
            start = filter_ * side * side * args.channels + (down * side + across) * block()
            weights = at(frame.arrays[1], start)
            multiply(
                lambda row, term: at(inputs[row], term),
                lambda term, column: load(weights, term * (side * side * block()), column),
                lambda row: memory.load(item(targets, row)),
                (height, counting(0, args.channels)),
            )
        with counting(0, v.minimum(count - first, height)) as row:
            place, vectors = listed(first + row)
            with counting(0, 2) as vector, when(contains(vectors, vector)):
                write = writer(frame, position_of(frame, place), filter_ + vector * lanes())
                write(0, 0, load(sums, row * block(), vector * lanes()))

    in_register_blocks(0, count, register_block, (tallest, lowest))
