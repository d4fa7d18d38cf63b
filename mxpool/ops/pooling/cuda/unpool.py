"""Max unpooling on a GPU."""

from __future__ import annotations

import math
import struct

from mxpool.backends.cuda import KERNEL, Gpu, Grid
from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div
from mxpool.jit.program import array, field

from ..problem import ARRAYS
from ..unpool import BAD_INDEX, UnpoolProblem
from .recipe import MAX_THREADS, NUMBERS, template, templates

#: As Column::kPerBlock.
_COLUMNS = MAX_THREADS // 32


def source(function: str, dtype: DType) -> str:
    body = template(function, dtype.name, NUMBERS[dtype.accumulator])
    return f"KERNEL void {KERNEL}(const Arrays a, const UnpoolJob job) {{ {body}(a, job); }}\n"


def launch(gpu: Gpu, problem: UnpoolProblem, backward: bool) -> Launch:
    layout, shape, result, dtype = problem
    columns = shape[0] * shape[layout.channel_axis]
    positions = (math.prod(layout.spatial(each)) for each in (shape, result))
    job = struct.pack("4q", columns, layout.inner(shape), *positions)
    grid = Grid(ceil_div(columns, _COLUMNS), 1, MAX_THREADS)
    program = gpu.program(f"{BAD_INDEX}, or CUDA could not launch the kernel")

    def enqueue(function: str) -> None:
        gpu.enqueue(
            program, gpu.kernel(templates() + source(function, dtype)), grid, len(ARRAYS), job
        )

    if not backward:
        # The verdict on the indices passes through the result, which is about to be overwritten.
        # Fetching it is the one thing on a GPU that waits for the stream.
        stream, verdict = field("stream"), array(ARRAYS.index("result"))
        program.call("cuMemsetD8Async", verdict, 0, 1, stream)
        enqueue("check_indices")
        program.call("cuMemcpyDtoHAsync_v2", field("status").address, verdict, 1, stream)
    enqueue("unpool_gradient" if backward else "unpool")
    return program.launch()
