"""Register blocks, for staged code: vectors side by side, and transposed tiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from . import memory
from . import vector as v
from .control import Variable, counting, either, when
from .isa import lanes, target
from .vector import Operand, Value


def lanes_of(element: ir.Type) -> int:
    return lanes(v.bits(element) // 8)


class Block(NamedTuple):
    """`vectors` vectors from element `start` on, or only the first `used` of their lanes."""

    start: Value
    lanes: int
    vectors: int = 1
    used: Value | None = None

    def filled(self, number: float, element: ir.Type) -> Variable:
        return Variable(v.joined([v.constant(number, element, self.lanes)] * self.vectors))

    def load(self, row: Value) -> Value:
        if self.used is None:
            return memory.load(self._places(row), self.lanes)
        return memory.load_lanes(self._places(row), self.lanes, self._each(self.used, -1))

    def store(self, row: Value, value: Value) -> None:
        if self.used is None:
            memory.store(self._places(row), value)
        else:
            memory.store_lanes(self._places(row), value, self._each(self.used, -1))

    def _places(self, row: Value) -> Value:
        return memory.advanced(row, self._each(self.start, 1))

    def _each(self, first: Value, sign: int) -> Value:
        return v.joined([first + sign * index * self.lanes for index in range(self.vectors)])


def for_each_block(length: Value, element: ir.Type, body: Callable[[Block], None]) -> None:
    """Covers `length` elements with whole blocks, and what is left with a block or half of one."""
    width, vectors = lanes_of(element), target().unroll
    whole = length - length % (width * vectors)
    with counting(0, whole, width * vectors) as start:
        body(Block(start, width, vectors))
    with when((left := length - whole) > 0):
        either(
            left > width * vectors // 2,
            lambda: body(Block(whole, width, vectors, left)),
            lambda: body(Block(whole, width, vectors // 2, left)),
            likely=None,
        )


def for_each_vector(length: Value, width: int, body: Callable[[Block], None]) -> None:
    """As `for_each_block`, for a body that is too large to repeat for several vectors."""
    left = length % width
    with counting(0, length - left, width) as start:
        body(Block(start, width))
    with when(left > 0):
        body(Block(length - left, width, used=left))


def tile_side(element: ir.Type) -> int:
    """Narrow elements do not fill their vectors, or a tile would not fit in the registers."""
    return min(lanes_of(element), lanes())


class Lines(NamedTuple):
    """A matrix whose rows lie `step` elements apart."""

    start: Value
    step: Operand

    def at(self, row: Operand, column: Operand = 0) -> Value:
        return memory.advanced(self.start, self.step * row, column)


def transpose(result: Lines, source: Lines, rows: Value, columns: Value) -> None:
    """``result[column, row] = source[row, column]``, in tiles with a vector for each line."""
    side = tile_side(source.start.type.pointee)
    with counting(0, rows, side) as row, counting(0, columns, side) as column:
        tiles = (
            Lines(result.at(column, row), result.step),
            Lines(source.at(row, column), source.step),
        )
        _transpose_tile(*tiles, v.minimum(rows - row, side), v.minimum(columns - column, side))


def _transpose_tile(result: Lines, source: Lines, rows: Value, columns: Value) -> None:
    side = tile_side(source.start.type.pointee)

    def whole() -> None:
        lines = [memory.load(source.at(row), side) for row in range(side)]
        for column, line in enumerate(transposed(lines)):
            memory.store(result.at(column), line)

    def ragged() -> None:
        places = (source.at(v.minimum(rows - 1, row)) for row in range(side))  # repeats the last
        lines = [memory.load_lanes(place, side, columns) for place in places]
        for column, line in enumerate(transposed(lines)):
            with when(columns > column):
                memory.store_lanes(result.at(column), line, rows)

    either((rows == side) & (columns == side), whole, ragged)


def transposed(lines: list[Value]) -> list[Value]:
    """Each round of interleaving moves one bit of an index from the line to the lane.

    The first rounds stay within each 128 bits, and the others move those whole. Both kinds of
    shuffle are quicker than one that takes any lane.
    """
    side, inner = len(lines), min(len(lines), 128 // v.bits(lines[0].element))
    parts = [_interleaved(lines[start : start + inner], 1) for start in range(0, side, inner)]
    columns = [_interleaved(list(column), inner) for column in zip(*parts, strict=True)]
    return [line for lines in zip(*columns, strict=True) for line in lines]


def _interleaved(lines: list[Value], unit: int) -> list[Value]:
    """Transposes each square of units, of that many lanes, which has one row in every line."""
    count, side = len(lines), lines[0].lanes
    for _ in range(count.bit_length() - 1):
        # Units alternate between two lines, or come from the even or the odd places of both.
        if unit == 1:
            half = count // 2
            low = [n // count * count + n % count // 2 + n % 2 * side for n in range(side)]
            pairs = list(zip(lines[:half], lines[half:], strict=True))
            lines = [a.shuffle([n + k for n in low], b) for a, b in pairs for k in (0, half)]
        else:
            even = [n // unit * 2 * unit + n % unit for n in range(side)]
            pairs = list(zip(lines[::2], lines[1::2], strict=True))
            lines = [a.shuffle([n + k for n in even], b) for k in (0, unit) for a, b in pairs]
    return lines
