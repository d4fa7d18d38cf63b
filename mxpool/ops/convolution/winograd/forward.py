"""The kernel of a forward pass, which is also that of the data's gradient::

    y[tile, filter] = A (sum over channels of (G w G') * (B x B')) A'

Its arrays are x, the packed weights, the bias, the residual and y. A task is some tiles and some
blocks of filters; a tile's *slot* is its number in the task. Weights are transformed as they are
used, so only their 9 taps come from memory, and not the 36 values that those become.
"""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import counting, when
from mxpool.jit.isa import lanes
from mxpool.jit.staging import staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, I64, Value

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
    in_register_blocks,
    load,
    multiply,
    sandwich,
    transformed,
)
from .direct_outputs import WINDOWS, bias_of, output_of, write
from .tiles import CHUNK, Frame, corner, gather, open_frame, patch, transform_input, worklist_at


@staged
def _multiply_chunk(frame: Frame, filter_: Value, channel: Value, tiles: Value) -> None:
    """Add a chunk's share to the products, (36, slot, filter), of one block of filters."""
    args = frame.args
    count, tap_step = v.minimum(args.channels - channel, CHUNK), args.channels * block()
    packed = at(frame.arrays[1], filter_ * args.channels * TAPS**2)
    taps = [
        at(packed, v.where(args.flipped > 0, TAPS**2 - 1 - tap, v.constant(tap, I64)) * tap_step)
        for tap in range(TAPS**2)
    ]
    is_last = channel + count == args.channels
    following = at(packed, v.where(is_last, tap_step * TAPS**2, (channel + count) * block()))
    inputs = at(frame.scratch, channel // CHUNK * MATRICES * args.input_plane)
    weights, weight_plane = at(frame.scratch, args.weights), CHUNK * block()

    with counting(0, SIDE) as i:
        factors = [v.constant(0, F32)] * TAPS
        for row in range(SIDE):
            factors = [v.where(i == row, float(g), f) for g, f in zip(G[row], factors, strict=True)]
        with counting(0, count * block(), lanes()) as index:
            line = []
            for column in range(TAPS):
                items = [load(tap, channel * block(), index) for tap in taps[column::TAPS]]
                total = items[0] * factors[0]
                for item, factor in zip(items[1:], factors[1:], strict=True):
                    total = v.math("fmuladd", item, factor, total)
                line.append(total)
            for column, value in enumerate(transformed(G, line)):
                memory.store(at(weights, column * weight_plane, index), value)
        with counting(0, SIDE) as j:
            matrix = i * SIDE + j
            # Each of the 36 products fetches a quarter of one tap of the next chunk, and the next
            # product's inputs.
            next_ = at(following, matrix // 4 * tap_step, matrix % 4 * (weight_plane // 4))

            def register_block(slot: Value, height: int) -> None:
                left = at(inputs, matrix * args.input_plane, slot * CHUNK)
                products = at(frame.scratch, args.products, matrix * args.product_plane)
                multiply(
                    lambda row, term: at(left, term, row * CHUNK),
                    lambda term, column: at(weights, j * weight_plane, term * block(), column),
                    lambda row: at(products, slot * block(), row * block()),
                    (height, counting(0, count)),
                    channel == 0,
                    lambda term: (
                        at(next_, term * (block() // 4)),
                        at(left, args.input_plane, term * height),
                    ),
                )

            in_register_blocks(tiles, register_block)


def _inside(frame: Frame, top: Value, left: Value) -> Value:
    """The set of a tile's outputs that lie in the image."""
    args, found = frame.args, list[Value]()
    for start, end, step in ((top, args.output_height, OUTPUTS), (left, args.output_width, 1)):
        flags = ((start + args.dilation * n < end).cast("zext", I64) for n in range(OUTPUTS))
        found.append(reduce(operator.or_, (flag << n * step for n, flag in enumerate(flags))))
    return found[0] * found[1]


@staged
def _finish(frame: Frame, tile: Value, slot: Value, filter_: Value) -> Value:
    """Write one vector of filters of a tile. Gives the set of outputs that are left to compute."""
    args, first = frame.args, corner(frame.args, tile)
    start = at(frame.scratch, args.products, slot * block(), filter_ % block())
    products = gather(start, args.product_plane)
    results = sandwich(A, products)
    inside, zeros = _inside(frame, *first[1:]), memory.load(worklist_at(frame, slot))
    inexact = inaccurate(ErrorFlags.of(A, products, results).among(inside & ~zeros)) & inside
    trusted, bias = inside & ~inexact, bias_of(frame, filter_)
    for i, line in enumerate(patch(args, first, OUTPUTS)):
        for j, place in enumerate(line):
            with when(contains(trusted & ~zeros, i * OUTPUTS + j), likely=True):
                write(frame, place, filter_, results[i][j] + bias)
    with (
        when((trusted & zeros) > 0, likely=False),
        counting(0, WINDOWS) as window,
        when(contains(trusted & zeros, window)),
    ):
        write(frame, output_of(frame, tile, window), filter_, bias)
    return inexact


def convolver(step: int, width: int, short: int) -> Kernel:
    """Given the filters of a vector and of a register block, and the least rows of such a block."""

    def kernel(call: Any, task: int) -> None:
        frame = open_frame(call)
        args = frame.args
        part, share = divmod(task, -(-args.filters // args.task_filters))
        first, low = part * args.task_tiles, share * args.task_filters
        tiles = min(args.task_tiles, args.tiles - first)
        for slot in range((tiles + short - 1) & -short):  # spare slots repeat the last tile
            tile = first + min(slot, tiles - 1)
            transform_input(frame, tile, slot, 0, args.channels)
            direct_outputs.list_zeros(frame, tile, slot)
        for start in range(low, min(low + args.task_filters, args.filters), width):
            for channel in range(0, args.channels, CHUNK):
                _multiply_chunk(frame, start, channel, tiles)
            listed = 0
            for slot in range(tiles):
                inexact = 0
                for filter_ in range(start, min(start + width, args.filters), step):
                    shift = (filter_ - start) // step * WINDOWS
                    inexact |= _finish(frame, first + slot, slot, filter_) << shift
                if inexact:
                    listed = direct_outputs.list_outputs(frame, listed, first + slot, inexact)
            direct_outputs.compute_outputs(frame, listed, start)

    return kernel
