"""Max unpooling on a GPU."""

from __future__ import annotations

import math
import struct

from ..dtypes import DType
from ..launch import Launch
from ..program import field
from ..unpool import BAD_INDEX, UnpoolPlan
from ..windows import ceil_div
from .device import Gpu, Grid
from .recipe import KERNEL, MAX_THREADS, NUMBERS, template

#: As Column::kPerBlock.
_COLUMNS = MAX_THREADS // 32


def source(function: str, dtype: DType) -> str:
    body = template(function, dtype.name, NUMBERS[dtype.accumulator])
    return f"KERNEL void {KERNEL}(const Arrays a, const UnpoolJob job) {{ {body}(a, job); }}\n"


def launch(gpu: Gpu, plan: UnpoolPlan, backward: bool) -> Launch:
    layout, shape, result, dtype = plan
    columns = shape[0] * shape[layout.channel_axis]
    positions = (math.prod(layout.spatial(each)) for each in (shape, result))
    job = struct.pack("4q", columns, layout.inner(shape), *positions)
    grid = Grid(ceil_div(columns, _COLUMNS), 1, MAX_THREADS)
    program = gpu.program(f"{BAD_INDEX}, or CUDA could not launch the kernel")

    def enqueue(function: str) -> None:
        gpu.enqueue(program, gpu.kernel(source(function, dtype)), grid, job)

    if not backward:
        # The verdict on the indices passes through the result, which is about to be overwritten.
        # Fetching it is the one thing on a GPU that waits for the stream.
        stream = field("stream")
        program.call("cuMemsetD8Async", program.result, 0, 1, stream)
        enqueue("check_indices")
        program.call("cuMemcpyDtoHAsync_v2", field("status").address, program.result, 1, stream)
    enqueue("unpool_gradient" if backward else "unpool")
    return program.launch()._replace(can_add=backward)
