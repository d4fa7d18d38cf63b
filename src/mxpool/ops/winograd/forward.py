"""The kernel of a forward pass, which is also that of the data's gradient.

A box is some tiles and some blocks of filters. Weights are transformed as they are used, so only
their 9 taps come from memory, and not the 36 values that those become.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from ..cpu import memory
from ..cpu import vector as v
from ..cpu.compiler import native
from ..cpu.kernels import Kernel
from ..cpu.normalize import activated
from ..cpu.staging import staged
from ..cpu.sweep import given
from ..cpu.vector import F32, I64, Value
from .algebra import (
    MATRICES,
    SIDE,
    TAPS,
    A,
    G,
    at,
    block,
    combination,
    counting,
    heights,
    in_strips,
    lanes,
    load,
    multiply,
    sandwich,
)
from .tiles import CHUNK, Work, corner, gather, open_work, transform_input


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
            for column, entries in enumerate(G):
                memory.store(at(weights, column * weight_plane, index), combination(entries, line))
        with counting(0, SIDE) as j:
            matrix = i * SIDE + j
            # Each of the 36 products fetches a quarter of one tap of the next chunk.
            next_ = at(following, matrix // 4 * tap_step, matrix % 4 * (weight_plane // 4))

            def strip(slot: Value, height: int) -> None:
                left = at(inputs, matrix * job.input_plane, slot * CHUNK)
                multiply(
                    lambda row, term: at(left, term, row * CHUNK),
                    at(weights, j * weight_plane),
                    at(work.scratch, job.products, matrix * job.product_plane, slot * block()),
                    (height, count),
                    channel == 0,
                    lambda term: at(next_, term * (block() // 4)),
                )

            in_strips(tiles, strip)


@staged
def _finish(work: Work, tile: Value, slot: Value, filter_: Value) -> None:
    """One vector of filters of a tile: its products' transform, bias, residual and activation."""
    job, (_, _, bias, residual, y) = work.job, work.arrays
    first = at(work.scratch, job.products, slot * block(), filter_ % block())
    zero = v.constant(0, F32, lanes())
    shift = v.either(given(bias), lambda: load(bias, filter_), lambda: zero)
    image, top, left = corner(job, tile)

    def write(offset: Value, t: Value) -> None:
        total = v.either(given(residual), lambda: t + load(residual, offset), lambda: t)
        memory.store(at(y, offset), activated(total, *work.activation))

    for i, line in enumerate(sandwich(A, gather(first, job.product_plane))):
        for j, value in enumerate(line):
            inside = (top + i < job.output_height) & (left + j < job.output_width)
            with v.builder().if_then(inside.only, likely=True):
                position = (image * job.output_height + top + i) * job.output_width + left + j
                write(position * job.filters + filter_, value + shift)


def convolver(step: int, width: int, short: int) -> Kernel:
    def kernel(call: Any, box: int) -> None:
        work = open_work(call)
        job = work.job
        part, share = divmod(box, -(-job.filters // job.box_filters))
        first, low = part * job.box_tiles, share * job.box_filters
        tiles = min(job.box_tiles, job.tiles - first)
        for slot in range((tiles + short - 1) & -short):  # spare slots repeat the last tile
            transform_input(work, first + min(slot, tiles - 1), slot, 0, job.channels)
        for start in range(low, min(low + job.box_filters, job.filters), width):
            for channel in range(0, job.channels, CHUNK):
                _multiply_chunk(work, start, channel, tiles)
            for slot in range(tiles):
                for filter_ in range(start, min(start + width, job.filters), step):
                    _finish(work, first + slot, slot, filter_)

    return kernel


@cache
def compiled() -> int:
    return native(convolver(lanes(), block(), heights()[1]))
