"""The kernel of the weights' gradient: ``G' (sum over tiles of (B x B') * (A' dy A)) G``.

A box is some tiles, channels and filters. Boxes with different tiles write to different copies of
the result, which are summed afterwards. The step's arrays are x, dy and those copies.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from ..cpu import vector as v
from ..cpu.compiler import native
from ..cpu.staging import staged
from ..cpu.vector import I64, Value
from .algebra import (
    MATRICES,
    OUTPUTS,
    TAPS,
    A,
    G,
    at,
    block,
    counting,
    in_strips,
    lanes,
    load,
    multiply,
    sandwich,
)
from .tiles import CHUNK, SPACING, Work, corner, gather, open_work, patch, scatter, transform_input

#: The tiles that are multiplied at a time.
BATCH = 64


@staged
def _transform_gradient(work: Work, tile: Value, slot: Value, low: Value, count: Value) -> None:
    """Some filters of dy, into (block, 36, slot, filter)."""
    job = work.job
    sizes = (job.output_height, job.output_width, job.filters)
    places = patch(work, work.arrays[1], corner(job, tile), sizes, OUTPUTS)
    with counting(0, (count + (block() - 1)) & -block(), lanes()) as index:
        filter_ = low + v.minimum(index, count - lanes())  # spare lanes repeat the last ones
        grid = sandwich(A.T, [[load(place, filter_) for place in line] for line in places])
        first = at(work.scratch, job.products, index // block() * MATRICES * job.product_plane)
        scatter(grid, at(first, slot * block(), index % block()), job.product_plane)


def sum_plane() -> int:
    return CHUNK * block() + SPACING


def _sums(work: Work, channel: Value, filter_: Value) -> Value:
    """The 36 matrices, (channel, filter), of one of the box's chunks and one of its blocks."""
    chunks = (work.job.box_channels + (CHUNK - 1)) // CHUNK
    pair = filter_ // block() * chunks + channel // CHUNK
    return at(work.scratch, work.job.weights, pair * (MATRICES * sum_plane()))


@staged
def _multiply(work: Work, tiles: Value, channels: Value, filters: Value, fresh: Value) -> None:
    job = work.job
    with (
        counting(0, MATRICES) as matrix,
        counting(0, filters, block()) as filter_,
        counting(0, channels, CHUNK) as channel,
    ):
        inputs = at(work.scratch, (channel // CHUNK * MATRICES + matrix) * job.input_plane)
        gradients = (filter_ // block() * MATRICES + matrix) * job.product_plane
        sums = at(_sums(work, channel, filter_), matrix * sum_plane())

        def strip(first: Value, height: int) -> None:
            multiply(
                lambda row, term: at(inputs, first, term * CHUNK, row),
                at(work.scratch, job.products, gradients),
                at(sums, first * block()),
                (height, tiles),
                fresh,
            )

        in_strips(v.minimum(channels - channel, CHUNK), strip)


@staged
def _finish(work: Work, part: Value, low: tuple[Value, ...], count: tuple[Value, ...]) -> None:
    """Into the packed form, (block, tap, channel, filter). The pairs are (channel, filter)."""
    job, tap_step = work.job, work.job.channels * block()
    padded = (job.filters + (block() - 1)) & -block()
    with counting(0, count[1], block()) as filter_, counting(0, count[0]) as channel:
        sums = at(_sums(work, channel, filter_), channel % CHUNK * block())
        start = (part * padded + low[1] + filter_) * job.channels * TAPS**2
        result = at(work.arrays[2], start, (low[0] + channel) * block())
        with counting(0, block(), lanes()) as lane:
            plane = v.constant(sum_plane(), I64)
            scatter(sandwich(G.T, gather(at(sums, lane), plane)), at(result, lane), tap_step)


def correlate(call: Any, box: int) -> None:
    work = open_work(call)
    job = work.job
    rest, filter_ = divmod(box, -(-job.filters // job.box_filters))
    part, channel = divmod(rest, -(-job.channels // job.box_channels))
    channel, filter_ = channel * job.box_channels, filter_ * job.box_filters
    channels = min(job.box_channels, job.channels - channel)
    filters = min(job.box_filters, job.filters - filter_)
    first, end = part * job.box_tiles, min((part + 1) * job.box_tiles, job.tiles)
    for start in range(first, end, BATCH):
        tiles = min(BATCH, end - start)
        for slot in range(tiles):
            transform_input(work, start + slot, slot, channel, channels)
            _transform_gradient(work, start + slot, slot, filter_, filters)
        _multiply(work, tiles, channels, filters, start == first)
    _finish(work, part, (channel, filter_), (channels, filters))


@cache
def compiled() -> int:
    return native(correlate)
