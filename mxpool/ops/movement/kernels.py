"""Kernels that only move elements: strided rows for a concat, and tiles for a transpose."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from mxpool.core.launch import WORD, Launch
from mxpool.core.layout import ceil_div
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.compiler import native
from mxpool.jit.isa import target
from mxpool.jit.memory import word
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I8, Value

_SIZES = 5


@staged
def _open(call: Value) -> tuple[Any, ...]:
    """The source, the result, and the sizes that follow the job's kernel and boxes."""
    job = word(call, WORD["arguments"], I8.as_pointer())
    arrays = (word(call, WORD["arrays"] + index, I8.as_pointer()) for index in range(2))
    return (*arrays, tuple(word(job, 2 + index) for index in range(_SIZES)))


def _launch(kernel: int, boxes: int, nbytes: int, *sizes: int) -> Launch:
    job = struct.pack(f"{2 + _SIZES}q", kernel, boxes, *sizes)
    return team.launch(job, boxes, 2 * nbytes / team.BYTES_PER_US)


@staged
def _copy(result: Value, to: Value, source: Value, start: Value, size: Value) -> None:
    places = memory.address(result, I8, to), memory.address(source, I8, start)
    cgutils.raw_memcpy(v.builder(), *(place.only for place in places), size.only, 1)


def _copy_rows(call: Any, box: int) -> None:
    source, result, (rows, box_rows, size, source_step, result_step) = _open(call)
    for row in range(box * box_rows, min((box + 1) * box_rows, rows)):
        _copy(result, row * result_step, source, row * source_step, size)


@cache
def _row_kernel() -> int:
    return native(_copy_rows)


def copy_rows(rows: int, size: int, source_step: int, result_step: int) -> Launch:
    """Copies `size` bytes of each row. The steps are the bytes from one row to the next."""
    box_rows = ceil_div(team.BOX_BYTES // 4, size)
    sizes = (rows, box_rows, size, source_step, result_step)
    return _launch(_row_kernel(), ceil_div(rows, box_rows), rows * size, *sizes)


@dataclass(frozen=True)
class _Tile(Static):
    """A square of vectors."""

    itemsize: int

    @property
    def side(self) -> int:
        return target().vector_bytes // max(self.itemsize, 4)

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
def _turn(tile: _Tile, arrays: Any, plane: Value, shape: Any, row: Value, column: Value) -> None:
    rows, columns = shape
    sources = tile.lines(arrays[0], plane + row * columns + column, columns)
    results = tile.lines(arrays[1], plane + column * rows + row, rows)
    height, width = v.minimum(rows - row, tile.side), v.minimum(columns - column, tile.side)

    def whole() -> None:
        lines = tile.transposed([memory.load(place, tile.side) for place in sources])
        for place, line in zip(results, lines, strict=True):
            memory.store(place, line)

    def ragged() -> None:
        last = v.minimum(height - 1, tile.side)
        lines = [
            memory.load_lanes(
                memory.address(sources[0], place.type.pointee, v.minimum(last, i) * columns),
                tile.side,
                width,
            )
            for i, place in enumerate(sources)
        ]
        for index, (place, line) in enumerate(zip(results, tile.transposed(lines), strict=True)):
            with v.builder().if_then((width > index).only):
                memory.store_lanes(place, line, height)

    v.either((height == tile.side) & (width == tile.side), whole, ragged)


def transposer(tile: _Tile) -> Kernel:
    side = tile.side

    def kernel(call: Any, box: int) -> None:
        source, result, (rows, columns, box_rows, box_columns, per_plane) = _open(call)
        plane, place = divmod(box, per_plane)
        top, left = divmod(place, -(-columns // box_columns))
        top, left, start = top * box_rows, left * box_columns, plane * rows * columns
        for column in range(left, min(left + box_columns, columns), side):
            for row in range(top, min(top + box_rows, rows), side):
                _turn(tile, (source, result), start, (rows, columns), row, column)

    return kernel


@cache
def _transpose_kernel(tile: _Tile) -> int:
    return native(transposer(tile), tile)


def transpose(planes: int, rows: int, columns: int, itemsize: int) -> Launch:
    """Turns each of `planes` matrices. A box is as square as they allow, and fits the L1 cache."""
    tile = _Tile(itemsize)
    tiles = team.BOX_BYTES // 4 // (tile.side**2 * itemsize)
    across = min(ceil_div(columns, tile.side), max(4, tiles // ceil_div(rows, tile.side)))
    box_rows, box_columns = max(tiles // across, 1) * tile.side, across * tile.side
    per_plane = ceil_div(rows, box_rows) * ceil_div(columns, box_columns)
    sizes = (rows, columns, box_rows, box_columns, per_plane)
    nbytes = planes * rows * columns * itemsize
    return _launch(_transpose_kernel(tile), planes * per_plane, nbytes, *sizes)
