"""The kernel of the weights' gradient: ``G' (sum over tiles of (B x B') * (A' dy A)) G``.

A task is some tiles, channels and filters. Tasks with different tiles write to different copies of
the result, which are summed afterwards. The step's arrays are x, dy and those copies.
"""

from __future__ import annotations

from typing import Any

from mxpool.jit import vector as v
from mxpool.jit.control import Variable, counting
from mxpool.jit.isa import lanes
from mxpool.jit.staging import staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I32, I64, Value

from . import direct_taps
from .accuracy import ErrorFlags
from .algebra import (
    MATRICES,
    OUTPUTS,
    A,
    G,
    at,
    block,
    in_register_blocks,
    load,
    multiply,
    sandwich,
)
from .direct_taps import Task, result_at, sum_plane, sums_at
from .tiles import (
    CHUNK,
    Frame,
    corner,
    gather,
    gradient_at,
    open_frame,
    patch,
    scatter,
    transform_input,
)

#: The tiles that are multiplied at a time.
BATCH = 64
#: The data counts as sparse if more than one vector of taps in this many is flagged as noise. Then
#: it pays to look for taps whose terms are all zero, before any is computed directly.
_SPARSE = 16


@staged
def _transform_gradient(frame: Frame, tile: Value, slot: Value, low: Value, count: Value) -> None:
    """Some filters of dy, into (block, 36, slot, filter)."""
    args = frame.args
    outputs = patch(args, corner(args, tile), OUTPUTS)
    places = [[gradient_at(frame, place)[0] for place in line] for line in outputs]
    with counting(0, v.round_up(count, block()), lanes()) as index:
        filter_ = low + v.minimum(index, count - lanes())  # spare lanes repeat the last ones
        grid = sandwich(A.T, [[load(place, filter_) for place in line] for line in places])
        first = at(frame.scratch, args.products, index // block() * MATRICES * args.product_plane)
        scatter(grid, at(first, slot * block(), index % block()), args.product_plane)


@staged
def _multiply(frame: Frame, tiles: Value, channels: Value, filters: Value, fresh: Value) -> None:
    args = frame.args
    with (
        counting(0, MATRICES) as matrix,
        counting(0, filters, block()) as filter_,
        counting(0, channels, CHUNK) as channel,
    ):
        inputs = at(frame.scratch, (channel // CHUNK * MATRICES + matrix) * args.input_plane)
        plane = (filter_ // block() * MATRICES + matrix) * args.product_plane
        gradients = at(frame.scratch, args.products, plane)
        sums = at(sums_at(frame, channel, filter_), matrix * sum_plane())

        def register_block(first: Value, height: int) -> None:
            multiply(
                lambda row, term: at(inputs, first, term * CHUNK, row),
                lambda term, column: at(gradients, term * block(), column),
                lambda row: at(sums, first * block(), row * block()),
                (height, counting(0, tiles)),
                fresh,
            )

        in_register_blocks(v.minimum(channels - channel, CHUNK), register_block)


@staged
def _finish(frame: Frame, task: Task) -> Value:
    """Write every tap and its flags. Gives whether the data seems sparse."""
    noisy = Variable(v.constant(0, I32, lanes()))
    with (
        counting(0, task.filters, block()) as start,
        counting(0, task.channels) as channel,
        counting(start, start + block(), lanes()) as filter_,
    ):
        products = gather(sums_at(frame, channel, filter_), v.constant(sum_plane(), I64))
        results = sandwich(G.T, products)
        scatter(results, result_at(frame, task, channel, filter_), frame.args.channels * block())
        flags = ErrorFlags.of(G.T, products, results)
        direct_taps.store_mark(frame, channel, filter_, flags)
        noisy.value += v.minimum(flags.noise, 1)
    vectors = task.channels * task.filters // lanes()
    sparse: Value = v.across_lanes("add", noisy.value) * _SPARSE > vectors
    return sparse


def correlator(width: int) -> Kernel:
    def kernel(call: Any, index: int) -> None:
        frame = open_frame(call)
        args = frame.args
        rest, filter_ = divmod(index, -(-args.filters // args.task_filters))
        part, channel = divmod(rest, -(-args.channels // args.task_channels))
        channel, filter_ = channel * args.task_channels, filter_ * args.task_filters
        channels = min(args.task_channels, args.channels - channel)
        filters = min(args.task_filters, args.filters - filter_)
        first, end = part * args.task_tiles, min((part + 1) * args.task_tiles, args.tiles)
        for start in range(first, end, BATCH):
            tiles = min(BATCH, end - start)
            for slot in range(tiles):
                transform_input(frame, start + slot, slot, channel, channels)
                _transform_gradient(frame, start + slot, slot, filter_, filters)
            _multiply(frame, tiles, channels, filters, start == first)
        task = Task(part, channel, channels, filter_, filters)
        if _finish(frame, task):
            for start in range(first, end, direct_taps.GROUP):
                direct_taps.find_terms(frame, task, start, min(direct_taps.GROUP, end - start))
            direct_taps.clear_empty(frame, task)
        for offset in range(0, filters, width):
            tile = first if direct_taps.list_inaccurate(frame, task, offset) else end
            while tile < end:
                tiles = min(args.tile_columns - tile % args.tile_columns, end - tile)
                direct_taps.add_directly(frame, task, offset, tile, tiles)
                tile += tiles

    return kernel
