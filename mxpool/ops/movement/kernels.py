"""Kernels that only move elements: strided rows for a concat, and tiles for a transpose."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import unpack
from mxpool.jit.compiler import native
from mxpool.jit.control import either, when
from mxpool.jit.isa import lanes
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I8, Value


class _CopyArguments(NamedTuple):
    rows: Any
    task_rows: Any
    # In bytes: what is copied of a row, and the distances from one row to the next.
    size: Any
    source_step: Any
    result_step: Any


class _TransposeArguments(NamedTuple):
    rows: Any
    columns: Any
    task_rows: Any
    task_columns: Any
    tasks_per_plane: Any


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


@dataclass(frozen=True)
class _Tile(Static):
    """A square that is transposed in registers, with a vector for each of its lines."""

    itemsize: int

    @property
    def side(self) -> int:
        return lanes(max(self.itemsize, 4))

    def lines(self, array: Value, start: Value, step: Value) -> list[Value]:
        element = ir.IntType(8 * self.itemsize)
        return [memory.address(array, element, start, step * line) for line in range(self.side)]

    def transposed(self, lines: list[Value]) -> list[Value]:
        """Each round of interleaving moves one bit of an index from the line to the lane."""
        half = self.side // 2
        low = [lane + side for lane in range(half) for side in (0, self.side)]
        orders = (low, [lane + half for lane in low])
        for _ in range(half.bit_length()):
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [a.shuffle(order, b) for a, b in pairs for order in orders]
        return lines


@staged
def _transpose_tile(
    tile: _Tile, arrays: Any, plane: Value, shape: Any, row: Value, column: Value
) -> None:
    rows, columns = shape
    sources = tile.lines(arrays[0], plane + row * columns + column, columns)
    results = tile.lines(arrays[1], plane + column * rows + row, rows)
    height, width = v.minimum(rows - row, tile.side), v.minimum(columns - column, tile.side)

    def whole() -> None:
        lines = tile.transposed([memory.load(place, tile.side) for place in sources])
        for place, line in zip(results, lines, strict=True):
            memory.store(place, line)

    def ragged() -> None:
        last = v.minimum(height - 1, tile.side)  # lines past the matrix repeat its last one
        lines = [
            memory.load_lanes(
                memory.address(sources[0], place.type.pointee, v.minimum(last, i) * columns),
                tile.side,
                width,
            )
            for i, place in enumerate(sources)
        ]
        for index, (place, line) in enumerate(zip(results, tile.transposed(lines), strict=True)):
            with when(width > index):
                memory.store_lanes(place, line, height)

    either((height == tile.side) & (width == tile.side), whole, ragged)


def transposer(tile: _Tile) -> Kernel:
    """``result[plane, column, row] = source[plane, row, column]``"""
    side = tile.side

    def kernel(call: Any, task: int) -> None:
        args, arrays = unpack(_TransposeArguments, call)
        rows, columns, task_rows, task_columns, per_plane = args
        plane, place = divmod(task, per_plane)
        top, left = divmod(place, -(-columns // task_columns))
        top, left, start = top * task_rows, left * task_columns, plane * rows * columns
        for column in range(left, min(left + task_columns, columns), side):
            for row in range(top, min(top + task_rows, rows), side):
                _transpose_tile(tile, arrays, start, (rows, columns), row, column)

    return kernel


def transpose(planes: int, rows: int, columns: int, itemsize: int) -> Launch:
    """Of each of `planes` matrices. A task is as square as they allow, and fits the L1 cache."""
    tile = _Tile(itemsize)
    tiles = team.TASK_BYTES // 4 // (tile.side**2 * itemsize)
    across = min(ceil_div(columns, tile.side), max(4, tiles // ceil_div(rows, tile.side)))
    task_rows, task_columns = max(tiles // across, 1) * tile.side, across * tile.side
    per_plane = ceil_div(rows, task_rows) * ceil_div(columns, task_columns)
    args = _TransposeArguments(rows, columns, task_rows, task_columns, per_plane)
    microseconds = 2 * planes * rows * columns * itemsize / team.BYTES_PER_US
    return team.launch(native(transposer, tile), planes * per_plane, microseconds, args)
