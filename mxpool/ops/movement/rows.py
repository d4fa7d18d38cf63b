"""The kernel that copies strided rows, for a concat."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba.core import cgutils

from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import unpack
from mxpool.jit.compiler import native
from mxpool.jit.staging import staged
from mxpool.jit.vector import I8, Value


class _CopyArguments(NamedTuple):
    rows: Any
    task_rows: Any
    # In bytes: what is copied of a row, and the distances from one row to the next.
    size: Any
    source_step: Any
    result_step: Any


@staged
def _copy(result: Value, to: Value, source: Value, start: Value, size: Value) -> None:
    places = memory.address(result, I8, to), memory.address(source, I8, start)
    cgutils.raw_memcpy(v.builder(), *(place.only for place in places), size.only, 1)


def _copy_rows(call: Any, task: int) -> None:
    """``result[row, :size] = source[row, :size]``"""
    (rows, task_rows, size, source_step, result_step), arrays = unpack(_CopyArguments, call)
    for row in range(task * task_rows, min((task + 1) * task_rows, rows)):
        _copy(arrays[1], row * result_step, arrays[0], row * source_step, size)


def copy_rows(rows: int, size: int, source_step: int, result_step: int) -> Launch:
    """Copies `size` bytes of each row. The steps are the bytes from one row to the next."""
    task_rows = ceil_div(team.TASK_BYTES // 4, size)
    args = _CopyArguments(rows, task_rows, size, source_step, result_step)
    microseconds = 2 * rows * size / team.BYTES_PER_US
    return team.launch(native(_copy_rows), ceil_div(rows, task_rows), microseconds, args)
