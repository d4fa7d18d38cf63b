"""The three transforms, and the matrix product between them, as staged vector code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numba.core import cgutils

from ..cpu import memory
from ..cpu import vector as v
from ..cpu.isa import target
from ..cpu.vector import F32, I8, I64, Operand, Value

TAPS, OUTPUTS = 3, 4
SIDE = OUTPUTS + TAPS - 1
MATRICES = SIDE * SIDE
#: Where the polynomials are evaluated, besides infinity. These round less than 0, ±1 and ±2 do.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)

Grid = Sequence[Sequence[Value]]


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_OTHERS = [[other for other in _POINTS if other != point] for point in _POINTS]
_WEIGHTS = [np.polyval(np.poly(rest), point) for point, rest in zip(_POINTS, _OTHERS, strict=True)]
A = _evaluation(OUTPUTS).T
G = _evaluation(TAPS) / np.array([*_WEIGHTS, 1])[:, None]
B = np.array([*([0, *np.poly(rest)] for rest in _OTHERS), np.poly(_POINTS)])[:, ::-1]


def lanes() -> int:
    return target().vector_bytes // 4


def block() -> int:
    """The columns of a product that are worked on together."""
    return 2 * lanes()


def heights() -> tuple[int, int]:
    """The rows that are: as many as the registers hold, and then the step of a remainder."""
    return (12, 4) if target().name == "AVX-512" else (6, 2)


def combination(factors: Sequence[float], items: Sequence[Value]) -> Value:
    terms = [(float(f), x) for f, x in zip(factors, items, strict=True) if f]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, item in rest:
        total = v.math("fmuladd", item, factor, total)
    return total


def sandwich(matrix: np.ndarray, grid: Grid) -> list[list[Value]]:
    """``matrix @ grid @ matrix.T``."""
    half = [[combination(row, line) for line in grid] for row in matrix]
    return [[combination(row, line) for line in half] for row in matrix]


@contextmanager
def counting(start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
    """Emit a loop."""
    bounds = (x.only if isinstance(x, Value) else I64(x) for x in (start, stop, step))
    with cgutils.for_range_slice(v.builder(), *bounds) as (index, _):
        yield Value(index)


def at(base: Value, *offsets: Operand) -> Value:
    return memory.address(base, F32, *offsets)


def load(base: Value, *offsets: Operand) -> Value:
    return memory.load(at(base, *offsets), lanes())


def multiply(
    left: Callable[[int, Value], Value],
    right: Value,
    result: Value,
    sizes: tuple[int, Value],
    fresh: Value,
    ahead: Callable[[Value], Value] | None = None,
) -> None:
    """``result += left @ right``, or ``=`` if `fresh`, for these numbers of rows and of terms.

    `left` gives the address of an element. The others are dense, with `block` columns. `ahead`
    gives an address to prefetch with each term.
    """
    (rows, terms), width = sizes, block() // lanes()
    places = v.pack([at(result, index * lanes()) for index in range(rows * width)])
    zero = v.constant(0, F32, lanes()).only
    totals = [cgutils.alloca_once_value(v.builder(), zero) for _ in places.members]
    with counting(0, terms) as term:
        line = [load(right, term * block(), column * lanes()) for column in range(width)]
        if ahead:
            memory.prefetch(memory.address(ahead(term), I8))
        for row in range(rows):
            factor = memory.load(left(row, term))
            for column, total in enumerate(totals[row * width : (row + 1) * width]):
                updated = v.math("fmuladd", line[column], factor, memory.load(Value(total)))
                v.builder().store(updated.only, total)
    product = memory.load(Value(*totals))
    v.either(
        fresh,
        lambda: memory.store(places, product),
        lambda: memory.store(places, product + memory.load(places, lanes())),
    )


def in_strips(rows: Value, emit: Callable[[Value, int], None]) -> None:
    """Cover `rows`, rounded up to the smaller height, by calls of (first row, height)."""
    tall, short = heights()
    padded = (rows + (short - 1)) & -short
    rest = padded - padded % tall
    for start, stop, height in ((0, rest, tall), (rest, padded, short)):
        with counting(start, stop, height) as row:
            emit(row, height)
