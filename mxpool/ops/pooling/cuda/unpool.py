"""Max unpooling on a GPU."""

from __future__ import annotations

import math

from mxpool.backends.cuda import Gpu, Grid
from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div
from mxpool.jit.program import array, field

from ..problem import ARRAYS
from ..unpool import BAD_INDEX, UnpoolProblem
from .arguments import UnpoolArguments
from .source import MAX_THREADS, NUMBERS, entry, template, templates

#: As Column::kPerBlock.
_COLUMNS = MAX_THREADS // 32


def source(function: str, dtype: DType) -> str:
    return entry(template(function, dtype.name, NUMBERS[dtype.accumulator]), UnpoolArguments)


def launch(gpu: Gpu, problem: UnpoolProblem, backward: bool) -> Launch:
    layout, shape, result, dtype = problem
    columns = shape[0] * shape[layout.channel_axis]
    positions = (math.prod(layout.spatial(each)) for each in (shape, result))
    arguments = bytes(UnpoolArguments(columns, layout.inner(shape), *positions))
    grid = Grid(ceil_div(columns, _COLUMNS), 1, MAX_THREADS)
    program = gpu.program(f"{BAD_INDEX}, or CUDA could not launch the kernel")

    def enqueue(function: str) -> None:
        kernel = gpu.kernel(templates() + source(function, dtype))
        gpu.enqueue(program, kernel, grid, len(ARRAYS), arguments)

    if not backward:
        # A bad index sets the first byte of the result, which unpooling then overwrites. Copying
        # that byte into the status is the only place where a GPU pass waits for the stream.
        stream, flag = field("stream"), array(ARRAYS.index("result"))
        program.call("cuMemsetD8Async", flag, 0, 1, stream)
        enqueue("check_indices")
        program.call("cuMemcpyDtoHAsync_v2", field("status").address, flag, 1, stream)
    enqueue("unpool_gradient" if backward else "unpool")
    return program.launch()
