"""The kernel of the weights' gradient: ``G' (sum over tiles of (B x B') * (A' dy A)) G``.

A box is some tiles, channels and filters. Boxes with different tiles write to different copies of
the result, which are summed afterwards. The step's arrays are x, dy and those copies.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from mxpool.jit import vector as v
from mxpool.jit.compiler import native
from mxpool.jit.staging import staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I32, I64, Value

from . import taps
from .algebra import (
    MATRICES,
    OUTPUTS,
    A,
    G,
    Variable,
    at,
    block,
    counting,
    in_strips,
    lanes,
    load,
    multiply,
    sandwich,
)
from .doubts import Signs
from .taps import Box, result_at, sum_plane, sums_at
from .tiles import (
    CHUNK,
    Work,
    corner,
    gather,
    gradient_at,
    open_work,
    patch,
    scatter,
    transform_input,
)

#: The tiles that are multiplied at a time.
BATCH = 64
#: Where one vector of taps in so many has noise, as sparse data gives, it pays to look for those
#: that have no terms before any is computed directly.
_SPARSE = 16


@staged
def _transform_gradient(work: Work, tile: Value, slot: Value, low: Value, count: Value) -> None:
    """Some filters of dy, into (block, 36, slot, filter)."""
    job = work.job
    outputs = patch(corner(job, tile), OUTPUTS)
    places = [[gradient_at(work, place)[0] for place in line] for line in outputs]
    with counting(0, (count + (block() - 1)) & -block(), lanes()) as index:
        filter_ = low + v.minimum(index, count - lanes())  # spare lanes repeat the last ones
        grid = sandwich(A.T, [[load(place, filter_) for place in line] for line in places])
        first = at(work.scratch, job.products, index // block() * MATRICES * job.product_plane)
        scatter(grid, at(first, slot * block(), index % block()), job.product_plane)


@staged
def _multiply(work: Work, tiles: Value, channels: Value, filters: Value, fresh: Value) -> None:
    job = work.job
    with (
        counting(0, MATRICES) as matrix,
        counting(0, filters, block()) as filter_,
        counting(0, channels, CHUNK) as channel,
    ):
        inputs = at(work.scratch, (channel // CHUNK * MATRICES + matrix) * job.input_plane)
        plane = (filter_ // block() * MATRICES + matrix) * job.product_plane
        gradients = at(work.scratch, job.products, plane)
        sums = at(sums_at(work, channel, filter_), matrix * sum_plane())

        def strip(first: Value, height: int) -> None:
            multiply(
                lambda row, term: at(inputs, first, term * CHUNK, row),
                lambda term, column: at(gradients, term * block(), column),
                lambda row: at(sums, first * block(), row * block()),
                (height, counting(0, tiles)),
                fresh,
            )

        in_strips(v.minimum(channels - channel, CHUNK), strip)


@staged
def _finish(work: Work, box: Box) -> Value:
    """Write and mark every tap. Gives whether the data seems sparse."""
    noisy = Variable(v.constant(0, I32, lanes()))
    with (
        counting(0, box.filters, block()) as start,
        counting(0, box.channels) as channel,
        counting(start, start + block(), lanes()) as filter_,
    ):
        products = gather(sums_at(work, channel, filter_), v.constant(sum_plane(), I64))
        results = sandwich(G.T, products)
        scatter(results, result_at(work, box, channel, filter_), work.job.channels * block())
        signs = Signs.of(G.T, products, results)
        taps.leave_mark(work, channel, filter_, signs)
        noisy.value += v.minimum(signs.noise, 1)
    vectors = box.channels * box.filters // lanes()
    sparse: Value = v.across_lanes("add", noisy.value) * _SPARSE > vectors
    return sparse


def correlator(width: int) -> Kernel:
    def kernel(call: Any, index: int) -> None:
        work = open_work(call)
        job = work.job
        rest, filter_ = divmod(index, -(-job.filters // job.box_filters))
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
        box = Box(part, channel, channels, filter_, filters)
        if _finish(work, box):
            for start in range(first, end, taps.GROUP):
                taps.find_terms(work, box, start, min(taps.GROUP, end - start))
            taps.clear_empty(work, box)
        for offset in range(0, filters, width):
            tile = first if taps.list_doubts(work, box, offset) else end
            while tile < end:
                tiles = min(job.tile_columns - tile % job.tile_columns, end - tile)
                taps.add_directly(work, box, offset, tile, tiles)
                tile += tiles

    return kernel


@cache
def compiled() -> int:
    return native(correlator(block()))
