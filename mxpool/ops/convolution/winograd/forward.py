"""The kernel of a forward pass, which is also that of the data's gradient::

    y[tile, filter] = A (sum over channels of (G w G') * (B x B')) A'

Its arrays are x, the packed weights, the bias, the residual and y. A task is some tiles and some
blocks of filters; a tile's *slot* is its number in the task. See `products` for the sum.

A 4x4 deconvolution with a stride of 2 is four such convolutions of the same tiles, one per phase.
"""

from __future__ import annotations

from typing import Any

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import counting, when
from mxpool.jit.isa import lanes
from mxpool.jit.staging import staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, Value

from . import direct_outputs
from .accuracy import ErrorFlags, contains, inaccurate
from .algebra import OUTPUTS, A, at, block, sandwich
from .direct_outputs import WINDOWS, Outputs
from .products import INPUTS, KernelKey, multiply_chunk, products, slots
from .tiles import CHUNK, Frame, corner, gather, in_phase, open_frame, transform_input


@staged
def _start(frame: Frame, first: Value, tiles: Value) -> None:
    """Transforms the tiles. Spare slots get zeros, since what they held may be slow to multiply."""
    args = frame.args
    with counting(0, tiles) as slot:
        place = corner(args, first + slot)
        addresses = transform_input(frame, INPUTS, place, slot, 0, args.channels)
        direct_outputs.outputs_of(frame, place, addresses).store(frame, slot)
    spare_floats = (slots(tiles) - tiles) * INPUTS.slot
    with counting(0, args.channels, CHUNK) as channel:
        spare = at(frame.scratch, channel // CHUNK * args.input_chunk, tiles * INPUTS.slot)
        memory.clear(spare, spare_floats * 4)


@staged
def _finish(frame: Frame, slot: Value, filter_: Value) -> Value:
    """Write one vector of filters of a tile. Gives the set of outputs that are left to compute."""
    position, inside, zeros = Outputs.of(frame, slot)
    start = at(frame.scratch, frame.args.products, slot * products().slot, filter_ % block())
    sums = gather(start, products().matrix)
    results = sandwich(A, sums)
    inexact = inaccurate(ErrorFlags.of(A, sums, results).among(inside & ~zeros)) & inside
    trusted, write = inside & ~inexact, direct_outputs.writer(frame, position, filter_)
    for window in range(WINDOWS):
        i, j = divmod(window, OUTPUTS)
        with when(contains(trusted & ~zeros, window), likely=True):
            write(i, j, results[i][j])
    with (
        when((trusted & zeros) > 0, likely=False),
        counting(0, WINDOWS, unroll=False) as empty,
        when(contains(trusted & zeros, empty)),
    ):
        write(empty // OUTPUTS, empty % OUTPUTS, v.constant(0, F32, lanes()))
    return inexact


def convolver(key: KernelKey) -> Kernel:
    step, width, phases = lanes(), block(), key.stride**2

    def kernel(call: Any, task: int) -> None:
        frame = open_frame(call)
        args = frame.args
        part, share = divmod(task, -(-args.filters // args.task_filters))
        first, low = part * args.task_tiles, share * args.task_filters
        tiles = min(args.task_tiles, args.tiles - first)
        high = min(low + args.task_filters, args.filters)
        _start(frame, first, tiles)
        for turn in range(-((low - high) // width) * phases):
            start, frame = low + turn // phases * width, in_phase(frame, turn % phases)
            for channel in range(0, args.channels, CHUNK):
                multiply_chunk(key, frame, start, channel, tiles)
            listed = 0
            for slot in range(tiles):
                inexact = 0
                for filter_ in range(start, min(start + width, args.filters), step):
                    inexact |= _finish(frame, slot, filter_) << (filter_ - start) // step * WINDOWS
                if inexact:
                    listed = direct_outputs.list_outputs(frame, listed, first + slot, inexact)
            direct_outputs.compute_outputs(frame, listed, start)

    return kernel
