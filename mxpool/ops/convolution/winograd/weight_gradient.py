"""The kernel of the weights' gradient: ``G' (sum over tiles of (B x B') * (A' dy A)) G``.

A task is some tiles, channels and filters. Tasks with different tiles write to different copies of
the result, which are summed afterwards. The step's arrays are x, dy and those copies.
"""

from __future__ import annotations

from typing import Any

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import Variable, counting
from mxpool.jit.isa import lanes
from mxpool.jit.staging import staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I32, Value

from . import direct_taps
from .accuracy import ErrorFlags
from .algebra import (
    MATRICES,
    OUTPUTS,
    A,
    G,
    at,
    block,
    heights,
    in_register_blocks,
    load,
    multiply,
    sandwich,
)
from .direct_taps import Task, result_at, sum_plane, sums_at
from .tiles import (
    CHUNK,
    Frame,
    Stack,
    corner,
    gather,
    gradient_of,
    open_frame,
    scatter,
    transform_input,
)

#: The tiles that are multiplied at a time.
BATCH = 64
#: The data counts as sparse if more than one vector of taps in this many is flagged as noise. Then
#: it pays to look for taps whose terms are all zero, before any is computed directly.
_SPARSE = 16
INPUTS = Stack.by_matrix(CHUNK, BATCH)


def gradients() -> Stack:
    return Stack.by_matrix(block(), BATCH)


@staged
def _transform(frame: Frame, task: Task, tile: Value, slot: Value) -> None:
    """The task's channels of x, and its filters of dy into a stack for each block."""
    args, stack = frame.args, gradients()
    transform_input(frame, INPUTS, first := corner(args, tile), slot, task.channel, task.channels)
    place = gradient_of(frame).patch(first, OUTPUTS, args.dilation)
    with counting(0, v.round_up(task.filters, block()), lanes()) as index:
        filter_ = task.filter + v.minimum(index, task.filters - lanes())  # spare lanes repeat
        places = [[at(place(i, j), filter_) for j in range(OUTPUTS)] for i in range(OUTPUTS)]
        memory.prefetch(
            at(v.joined([x for line in places for x in line]), args.result_pitch * OUTPUTS)
        )
        grid = sandwich(A.T, [list(map(load, line)) for line in places])
        start = at(frame.scratch, args.products, index // block() * (MATRICES * stack.matrix))
        scatter(grid, at(start, slot * stack.slot, index % block()), stack.matrix)


@staged
def _multiply(frame: Frame, tiles: Value, channels: Value, filters: Value, fresh: Value) -> None:
    args, stack = frame.args, gradients()
    with (
        counting(0, MATRICES) as matrix,
        counting(0, filters, block()) as filter_,
        counting(0, channels, CHUNK) as channel,
    ):
        inputs = at(frame.scratch, channel // CHUNK * args.input_chunk, matrix * INPUTS.matrix)
        right = at(
            frame.scratch, args.products, (filter_ // block() * MATRICES + matrix) * stack.matrix
        )
        sums = at(sums_at(frame, channel, filter_), matrix * sum_plane())

        def register_block(first: Value, height: int) -> None:
            def meanwhile(term: Value) -> None:
                """It fetches its own sums, and its share of both operands of the next product."""
                memory.prefetch(at(sums, first * block(), term * (block() // 4)), writing=True)
                memory.prefetch(at(inputs, INPUTS.matrix, first * tiles, term * height), level=2)
                memory.prefetch(
                    at(right, stack.matrix, first * tiles // 2, term * (height // 2)), level=2
                )

            multiply(
                lambda row, term: at(inputs, first, term * CHUNK, row),
                lambda term, column: load(right, term * block(), column),
                lambda row: at(sums, first * block(), row * block()),
                (height, counting(0, tiles, unroll=False)),
                fresh,
                meanwhile,
            )

        # The channels are whole vectors, so no block overhangs.
        count, (tall, _, short) = v.minimum(channels - channel, CHUNK), heights()
        in_register_blocks(0, count, register_block, (tall, 2 * short, short))


@staged
def _finish(frame: Frame, task: Task) -> Value:
    """Write every tap and its flags. Gives whether the data seems sparse."""
    noisy = Variable(v.constant(0, I32, lanes()))
    with (
        counting(0, task.filters, block()) as start,
        counting(0, task.channels) as channel,
        counting(start, start + block(), lanes()) as filter_,
    ):
        products = gather(sums_at(frame, channel, filter_), sum_plane())
        results = sandwich(G.T, products)
        scatter(results, result_at(frame, task, channel, filter_), block())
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
        task = Task(part, channel, channels, filter_, filters)
        for start in range(first, end, BATCH):
            tiles = min(BATCH, end - start)
            for slot in range(tiles):
                _transform(frame, task, start + slot, slot)
            _multiply(frame, tiles, channels, filters, start == first)
        if _finish(frame, task):
            for start in range(first, end, direct_taps.GROUP):
                direct_taps.find_terms(frame, task, start, min(direct_taps.GROUP, end - start))
            direct_taps.clear_empty(frame, task)
        for offset in range(0, filters, width):
            if direct_taps.list_inaccurate(frame, task, offset):
                direct_taps.add_directly(frame, task, offset, first, end)

    return kernel
