"""What both kernels share: the list of a rectangle's positions, and the multiplication."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import Variable, counting
from mxpool.jit.isa import lanes
from mxpool.jit.vector import I64, Operand, Value

#: The entries that a table needs after its last position.
SPARE = 8


class Offsets(NamedTuple):
    """A table of where some positions lie in one array."""

    table: Value
    # Of the rectangle's first position, and then from one image, row and column to the next.
    start: Value
    image: Value
    row: Value
    column: Value

    def __getitem__(self, index: Operand) -> Value:  # type: ignore[override]
        return memory.load(memory.address(self.table, I64, index))


def list_positions(
    arrays: Sequence[Offsets], sides: tuple[Value, Value], first: Value, count: Value
) -> None:
    """Some of those of a rectangle in each image. Then the last is repeated `SPARE` times."""
    rows, columns = sides
    with counting(first // columns, (first + count + columns - 1) // columns) as line:
        image, row, start = line // rows, line % rows, line * columns - first
        origins = [each.start + image * each.image + row * each.row for each in arrays]
        end = v.minimum(start + columns, count)
        with counting(v.maximum(start, 0), end, SPARE, unroll=False) as index:  # it may overshoot
            for each, origin in zip(arrays, origins, strict=True):
                offsets = v.iota(I64, SPARE) * each.column + (
                    origin + (index - start) * each.column
                )
                memory.store(memory.address(each.table, I64, index), offsets)
    for each in arrays:
        last = each[v.maximum(count - 1, 0)]
        memory.store(memory.address(each.table, I64, count), last.splat(SPARE))


def add_term(totals: list[list[Variable]], rows: Sequence[Value], columns: Sequence[Value]) -> None:
    """An outer product, given the addresses of its numbers and of its vectors.

    Those are float32, or else int32 that each hold a pair of bfloat16.
    """
    vectors = [memory.load(place, lanes()) for place in columns]
    for line, place in zip(totals, rows, strict=True):
        x = memory.load(place).splat(lanes())
        for total, vector in zip(line, vectors, strict=True):
            terms = x, vector, total.value
            total.value = v.math("fmuladd", *terms) if x.is_float else v.dot_pairs(*terms)
