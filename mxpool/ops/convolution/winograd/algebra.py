"""The three transforms, and the matrix product between them, as staged vector code."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import Variable, counting, either
from mxpool.jit.isa import lanes, target
from mxpool.jit.vector import F32, Integer, Operand, Value

TAPS, OUTPUTS = 3, 4
SIDE = OUTPUTS + TAPS - 1
MATRICES = SIDE * SIDE
#: Where the polynomials are evaluated, besides infinity. These round less than 0, ±1 and ±2 do.
POINTS = (0, 0.625, -0.625, 1.5, -1.5)

Grid = Sequence[Sequence[Value]]
Term = TypeVar("Term")


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


_OTHERS = [[other for other in POINTS if other != point] for point in POINTS]
_WEIGHTS = [np.polyval(np.poly(rest), point) for point, rest in zip(POINTS, _OTHERS, strict=True)]
A = _evaluation(OUTPUTS).T / np.array([*_WEIGHTS, 1])
G = _evaluation(TAPS)
B = np.array([*([0, *np.poly(rest)] for rest in _OTHERS), np.poly(POINTS)])[:, ::-1]


def block() -> int:
    """The columns of a register block of a product, which are filters."""
    return 2 * lanes()


def heights() -> tuple[int, int, int]:
    """The rows of a register block: as many as the registers hold, and fewer for a remainder."""
    return (12, 7, 4) if target().name == "AVX-512" else (6, 4, 2)


def combination(factors: Iterable[float], items: Sequence[Value]) -> Value:
    """``sum(factor * item)``, with no instruction for a factor of 0 or a first factor of 1."""
    terms = [(float(f), x) for f, x in zip(factors, items, strict=True) if f]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, item in rest:
        total = v.math("fmuladd", item, factor, total)
    return total


def _mirrored(matrix: np.ndarray) -> list[int]:
    """Each i where rows i and i + 1 are of points ±p: equal, but for every other entry's sign."""
    signs = (-1) ** np.arange(matrix.shape[1])
    return [i for i in range(len(matrix) - 1) if np.allclose(matrix[i] * signs, matrix[i + 1])]


def transformed(matrix: np.ndarray, items: Sequence[Value]) -> list[Value]:
    """``matrix @ items``. Points ±p share the even and the odd part of a polynomial."""
    paired, matrix, items = _mirrored(matrix), matrix.copy(), list(items)
    for j in _mirrored(matrix.T):
        items[j : j + 2] = items[j] + items[j + 1], items[j] - items[j + 1]
        matrix[::2, j + 1], matrix[1::2, j + 1], matrix[1::2, j] = 0, matrix[1::2, j], 0
    results = [combination(row, items) for row in matrix]
    for i in paired:
        factor = next(each for each in matrix[i, 1::2][::-1] if each)
        even = combination(matrix[i, ::2], items[::2])
        odd = combination(matrix[i, 1::2] / factor, items[1::2])
        results[i : i + 2] = (combination((1, f), (even, odd)) for f in (factor, -factor))
    return results


def sandwich(matrix: np.ndarray, grid: Grid) -> list[list[Value]]:
    """``matrix @ grid @ matrix.T``."""
    half = zip(*(transformed(matrix, line) for line in grid), strict=True)
    whole = zip(*(transformed(matrix, column) for column in half), strict=True)
    return list(map(list, whole))


def at(base: Value, *offsets: Operand) -> Value:
    return memory.address(base, F32, *offsets)


def load(base: Value, *offsets: Operand) -> Value:
    return memory.load(at(base, *offsets), lanes())


def multiply(
    left: Callable[[int, Term], Value],
    right: Callable[[Term, int], Value],
    result: Callable[[int], Value],
    extent: tuple[int, AbstractContextManager[Term]],
    fresh: Value | None = None,
    meanwhile: Callable[[Term], None] = lambda _: None,
) -> None:
    """``result += left @ right``, or ``=`` if `fresh`, in one register block.

    `extent` is its rows and the loop over the inner dimension; it has `block` columns. `left` gives
    the address of an element, `right` a vector, and `result` the address of a row, which may
    repeat. `meanwhile` emits other work to go with each term.
    """
    (rows, terms), columns = extent, range(0, block(), lanes())
    zero, width = v.constant(0, F32, lanes()), len(columns)
    totals = [Variable(zero) for _ in range(rows * width)]
    with terms as term:
        meanwhile(term)
        line = [right(term, column) for column in columns]
        for row in range(rows):
            factor = memory.load(left(row, term))
            for column, total in enumerate(totals[row * width : (row + 1) * width]):
                total.value = v.math("fmuladd", line[column], factor, total.value)
    places = [at(start, each) for start in map(result, range(rows)) for each in columns]
    accumulate(places, totals, fresh)


def accumulate(places: Sequence[Value], totals: Sequence[Variable], fresh: Value | None) -> None:
    """Adds vectors to memory, or if `fresh` stores them."""
    where, product = v.joined(places), v.joined([total.value for total in totals])

    def add() -> None:
        memory.store(where, product + memory.load(where, lanes()))

    if fresh is None:
        add()
    else:
        either(fresh, lambda: memory.store(where, product), add)


def in_register_blocks(
    first: Operand, end: Value, emit: Callable[[Value, int], None], sizes: Sequence[int]
) -> None:
    """Covers some rows by calls of (first row, height), for heights of these falling `sizes`.

    The last block is the lowest that reaches the end, which it may overhang.
    """
    row = Variable(end * 0 + first)
    for height, lower in itertools.pairwise([*sizes, 0]):
        with counting(row.value, end - lower, height) as start:
            emit(start, height)
            row.value = start + height


def covered(rows: Integer, sizes: Sequence[int]) -> Integer:
    """By `in_register_blocks`, with what overhangs."""
    done, most = rows * 0, max if isinstance(rows, int) else v.maximum
    for height, lower in itertools.pairwise([*sizes, 0]):
        done += v.round_up(most(rows - lower - done, 0), height)
    return done
