"""The gradient of a depthwise layer's weights::

    d_weight[tap, channel] = sum over positions of dy[position, channel] * x[source of tap, channel]

A task is some rows of dy, which stay in the cache while each tap passes over them. It writes sums
of its own, and those of all tasks are added afterwards, so no result depends on the thread count.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.layout import Shape, ceil_div
from mxpool.core.routine import Array, Routine
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of
from mxpool.jit.blocks import Block, for_each_block
from mxpool.jit.compiler import native
from mxpool.jit.control import counting, when
from mxpool.jit.isa import lanes
from mxpool.jit.staging import Static, staged
from mxpool.jit.sweep import Matrix
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, Value
from mxpool.ops.elementwise.sums import sum_rows

#: Enough positions that a task's sums are small beside its data.
_LEAST_POSITIONS = 48


class _Arguments(NamedTuple):
    lines: Any  # the rows of all images of dy
    task_lines: Any
    channels: Any
    height: Any
    width: Any
    output_height: Any
    output_width: Any
    tap_rows: Any
    stride_down: Any
    dilation_down: Any
    pad_top: Any
    tap_columns: Any
    stride_across: Any
    dilation_across: Any
    pad_left: Any


@dataclass(frozen=True)
class _KernelKey(Static):
    dtype: DType


@staged
def _sum_tap(key: _KernelKey, call: Value, task: Value, tap: Value) -> None:
    args, name = InMemory.of(_Arguments, call), key.dtype.name
    x, dy = (memory.address(each, memory.ELEMENTS[name]) for each in arrays_of(call, 2))
    taps = args.tap_rows * args.tap_columns
    sums = memory.address(arrays_of(call)[2], F32, (task * taps + tap) * args.channels)
    top = tap // args.tap_columns * args.dilation_down - args.pad_top
    left = tap % args.tap_columns * args.dilation_across - args.pad_left
    step = args.stride_across
    # The columns of dy at which this tap is inside the data.
    first, end = (v.maximum(edge - left + step - 1, 0) // step for edge in (0, args.width))
    end, start = v.minimum(end, args.output_width), task * args.task_lines

    def block_of(block: Block) -> None:
        total = block.filled(0, F32)
        with counting(start, v.minimum(start + args.task_lines, args.lines)) as line:
            row = line % args.output_height * args.stride_down + top
            source = (line // args.output_height * args.height + row) * args.width + left
            with when(row.below(args.height)), counting(first, end, unroll=False) as column:
                positions = ((x, source + column * step), (dy, line * args.output_width + column))
                a, b = (
                    memory.decode(block.load(memory.advanced(array, at * args.channels)), name, F32)
                    for array, at in positions
                )
                total.value = v.math("fmuladd", a, b, total.value)
        block.store(sums, total.value)

    for_each_block(args.channels, F32, block_of)


@staged
def _taps(call: Value) -> Value:
    args = InMemory.of(_Arguments, call)
    return args.tap_rows * args.tap_columns


def correlator(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        for tap in range(_taps(call)):
            _sum_tap(key, call, task, tap)

    return kernel


def weight_gradient(
    routine: Routine,
    shapes: tuple[Shape, ...],
    windows: tuple[Shape, ...],
    dtype: DType,
    *arrays: Array,
) -> Array:
    """Gives it in float32, as (tap, channel). `shapes` and `arrays` are x and dy, of 4 axes.

    `windows` are each spatial axis's taps, stride, dilation and pad.
    """
    (source, result), taps = shapes, windows[0][0] * windows[1][0]
    lines, channels = result[0] * result[1], result[-1]
    fitting = team.TASK_BYTES // (result[2] * channels * dtype.itemsize)
    task_lines = max(fitting, ceil_div(_LEAST_POSITIONS, result[2]))
    copies = Matrix(ceil_div(lines, task_lines), taps * channels, DTYPES["float32"])
    args = _Arguments(
        lines, task_lines, channels, *source[1:3], *result[1:3], *windows[0], *windows[1]
    )
    microseconds = 2 * taps * math.prod(result) / lanes() / team.VECTOR_OPS_PER_US
    launch = team.launch(native(correlator, _KernelKey(dtype)), copies.rows, microseconds, args)
    routine.run(launch, *arrays, sums := routine.allocate(copies.nbytes))
    if copies.rows > 1:
        sum_rows(routine, copies, sums, sums)
    return sums
