"""The kernel of a forward pass, which is also that of the data's gradient.

A box is some tiles and some blocks of filters. Weights are transformed as they are used, so only
their 9 taps come from memory, and not the 36 values that those become.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.compiler import native
from mxpool.jit.staging import staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, I64, Value

from .algebra import (
    MATRICES,
    OUTPUTS,
    SIDE,
    TAPS,
    A,
    G,
    at,
    block,
    counting,
    heights,
    in_strips,
    lanes,
    load,
    multiply,
    sandwich,
    transformed,
)
from .doubts import Signs, doubtful, holds
from .tiles import CHUNK, Work, corner, gather, note, open_work, patch, transform_input
from .windows import WINDOWS, bias_of, compute_outputs, note_outputs, note_zeros, output_of, write


@staged
def _multiply_chunk(work: Work, filter_: Value, channel: Value, tiles: Value) -> None:
    """Add a chunk's share to the products, (36, slot, filter), of one block of filters."""
    job = work.job
    count, tap_step = v.minimum(job.channels - channel, CHUNK), job.channels * block()
    packed = at(work.arrays[1], filter_ * job.channels * TAPS**2)
    taps = [
        at(packed, v.where(job.flipped > 0, TAPS**2 - 1 - tap, v.constant(tap, I64)) * tap_step)
        for tap in range(TAPS**2)
    ]
    is_last = channel + count == job.channels
    following = at(packed, v.where(is_last, tap_step * TAPS**2, (channel + count) * block()))
    inputs = at(work.scratch, channel // CHUNK * MATRICES * job.input_plane)
    weights, weight_plane = at(work.scratch, job.weights), CHUNK * block()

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
            # Each of the 36 products fetches a quarter of one tap of the next chunk.
            next_ = at(following, matrix // 4 * tap_step, matrix % 4 * (weight_plane // 4))

            def strip(slot: Value, height: int) -> None:
                left = at(inputs, matrix * job.input_plane, slot * CHUNK)
                products = at(work.scratch, job.products, matrix * job.product_plane)
                multiply(
                    lambda row, term: at(left, term, row * CHUNK),
                    lambda term, column: at(weights, j * weight_plane, term * block(), column),
                    lambda row: at(products, slot * block(), row * block()),
                    (height, counting(0, count)),
                    channel == 0,
                    lambda term: at(next_, term * (block() // 4)),
                )

            in_strips(tiles, strip)


def _inside(work: Work, top: Value, left: Value) -> Value:
    """The set of a tile's outputs that lie in the image."""
    one, job = v.constant(1, I64), work.job
    rows = (one << v.minimum(job.output_height - top, OUTPUTS) * OUTPUTS) - 1
    columns = (one << v.minimum(job.output_width - left, OUTPUTS)) - 1
    return rows & columns * sum(1 << row * OUTPUTS for row in range(OUTPUTS))


@staged
def _finish(work: Work, tile: Value, slot: Value, filter_: Value) -> Value:
    """Write one vector of filters of a tile. Gives the set of outputs that are left to compute."""
    job, first = work.job, corner(work.job, tile)
    start = at(work.scratch, job.products, slot * block(), filter_ % block())
    products = gather(start, job.product_plane)
    results = sandwich(A, products)
    inside, zeros = _inside(work, *first[1:]), memory.load(note(work, slot))
    doubts = doubtful(Signs.of(A, products, results).among(inside & ~zeros)) & inside
    trusted, bias = inside & ~doubts, bias_of(work, filter_)
    for i, line in enumerate(patch(first, OUTPUTS)):
        for j, place in enumerate(line):
            with v.builder().if_then(holds(trusted & ~zeros, i * OUTPUTS + j).only, likely=True):
                write(work, place, filter_, results[i][j] + bias)
    with (
        v.builder().if_then(((trusted & zeros) > 0).only, likely=False),
        counting(0, WINDOWS) as window,
        v.builder().if_then(holds(trusted & zeros, window).only),
    ):
        write(work, output_of(work, tile, window), filter_, bias)
    return doubts


def convolver(step: int, width: int, short: int) -> Kernel:
    def kernel(call: Any, box: int) -> None:
        work = open_work(call)
        job = work.job
        part, share = divmod(box, -(-job.filters // job.box_filters))
        first, low = part * job.box_tiles, share * job.box_filters
        tiles = min(job.box_tiles, job.tiles - first)
        for slot in range((tiles + short - 1) & -short):  # spare slots repeat the last tile
            tile = first + min(slot, tiles - 1)
            transform_input(work, tile, slot, 0, job.channels)
            note_zeros(work, tile, slot)
        for start in range(low, min(low + job.box_filters, job.filters), width):
            for channel in range(0, job.channels, CHUNK):
                _multiply_chunk(work, start, channel, tiles)
            listed = 0
            for slot in range(tiles):
                doubts = 0
                for filter_ in range(start, min(start + width, job.filters), step):
                    shift = (filter_ - start) // step * WINDOWS
                    doubts |= _finish(work, first + slot, slot, filter_) << shift
                if doubts:
                    listed = note_outputs(work, listed, first + slot, doubts)
            compute_outputs(work, listed, start)

    return kernel


@cache
def compiled() -> int:
    return native(convolver(lanes(), block(), heights()[1]))
