"""A formula over arrays, such as ``x0 * clip(x0 + 3, 0, 6) / 6``.

It is written as in Python. Its *operands* are ``x0``, ``x1`` and ``x2``, and its functions are
those in `functions.py`. A function's arguments must have one shape, but for numbers, for those
inside ``broadcast()``, and for the slopes of ``prelu``, which lie along the last axis.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Shape, filled_in
from mxpool.core.parsing import Expected

#: The most operands, whose gradients fill a step's arrays; and the most numbers and terms.
OPERANDS, NUMBERS, TERMS = 3, 8, 100
NAMES = tuple(f"x{number}" for number in range(OPERANDS))

_SYMBOLS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.USub: "negative",
}


@dataclass(frozen=True)
class Operand:
    number: int

    def __repr__(self) -> str:
        return f"x{self.number}"


@dataclass(frozen=True)
class Apply:
    function: str
    arguments: tuple[Formula, ...]

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.arguments))})"


Formula = Apply | Operand | float


def terms(formula: Formula) -> Iterator[Formula]:
    """Each after its arguments, with repeats."""
    for argument in formula.arguments if isinstance(formula, Apply) else ():
        yield from terms(argument)
    yield formula


def operands(formula: Formula) -> list[int]:
    """In the order that they first appear."""
    return list(dict.fromkeys(t.number for t in terms(formula) if isinstance(t, Operand)))


def numbers(formula: Formula) -> list[float]:
    return list(dict.fromkeys(t for t in terms(formula) if isinstance(t, float)))


def with_leaves(formula: Formula, leaf: Callable[[Operand | float], Formula]) -> Formula:
    if not isinstance(formula, Apply):
        return leaf(formula)
    return Apply(formula.function, tuple(with_leaves(each, leaf) for each in formula.arguments))


def applied(formula: Formula, arguments: Sequence[Formula]) -> Formula:
    """With these in the place of its operands."""
    return with_leaves(formula, lambda x: arguments[x.number] if isinstance(x, Operand) else x)


def without_broadcast(term: Formula) -> Formula:
    return term.arguments[0] if isinstance(term, Apply) and term.function == "broadcast" else term


def is_small(formula: Formula) -> bool:
    """Whether it is within the limits."""
    few = len(operands(formula)) <= OPERANDS and len(numbers(formula)) <= NUMBERS
    return few and sum(1 for _ in terms(formula)) <= TERMS


def parse(given: Any) -> Formula:
    return _parsed(str(given))


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Formula:
    try:
        formula = _term(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError):
        raise Expected("a formula as in Python, such as x0 * sigmoid(x0)") from None
    if not (found := operands(formula)) or max(found) != len(found) - 1:
        raise Expected("a formula whose operands are numbered from x0 up, with none left out")
    if not is_small(formula):
        raise Expected(f"a formula of at most {NUMBERS} different numbers and {TERMS} terms")
    return formula


def _term(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.Name("inf"):
            return math.inf
        case ast.Name(name) if name in NAMES:
            return Operand(NAMES.index(name))
        case ast.UnaryOp(ast.USub(), inner) if isinstance(negated := _term(inner), float):
            return -negated
        case ast.UnaryOp(symbol, inner) if type(symbol) in _SYMBOLS:
            return _call(_SYMBOLS[type(symbol)], [inner])
        case ast.BinOp(left, symbol, right) if type(symbol) in _SYMBOLS:
            return _call(_SYMBOLS[type(symbol)], [left, right])
        case ast.Call(ast.Name(name), arguments, []):
            return _call(name, arguments)
    raise Expected(
        f"made of {', '.join(NAMES)}, numbers, + - * / and functions, not of {ast.unparse(node)}"
    )


def _call(name: str, given: Sequence[ast.expr]) -> Apply:
    from .functions import FUNCTIONS  # Numba is slow to import, so not before it is needed

    if name not in FUNCTIONS:
        raise Expected(f"a formula that calls only {', '.join(FUNCTIONS)}")
    arguments, gradients = tuple(map(_term, given)), FUNCTIONS[name].gradients
    if len(arguments) != len(gradients) or not any(map(operands, arguments)):
        raise Expected(f"a formula that gives {name} {len(gradients)} arguments, with an operand")
    if any(operands(each) for each, rule in zip(arguments, gradients, strict=True) if not rule):
        raise Expected(f"a formula that gives {name} numbers after its first argument")
    return Apply(name, arguments)


def needed_by_gradient(formula: Formula) -> set[int]:
    """The operands whose values the gradient reads."""
    if not isinstance(formula, Apply):
        return set()
    constant = [isinstance(each, float) for each in formula.arguments]
    scales = {"multiply": any(constant), "divide": constant[-1]}.get(formula.function)
    if scales or formula.function in ("broadcast", "negative", "add", "subtract"):
        return set().union(*map(needed_by_gradient, formula.arguments))
    return set(operands(formula))


def broadcast_shape(a: Shape, b: Shape) -> Shape:
    lengths = []
    for m, n in zip_longest(reversed(a), reversed(b), fillvalue=1):
        if len(known := {m, n} - {1, UNKNOWN}) > 1:
            raise OperatorError(f"shapes {a} and {b} cannot be broadcast together")
        lengths.append(known.pop() if known else min(m, n))
    return tuple(reversed(lengths))


def _same(a: Shape | None, b: Shape | None) -> Shape | None:
    if a is None or b is None:
        return b if a is None else a
    if filled_in(a, b) != filled_in(b, a):
        raise OperatorError(f"shapes {a} and {b} must be the same")
    return filled_in(a, b)


def shape_of(formula: Formula, shapes: dict[int, Shape], wanted: Shape | None) -> Shape | None:
    """`wanted` is what is known of it already. What follows for its operands goes into `shapes`."""
    if isinstance(formula, Operand):
        if (wanted := _same(shapes.get(formula.number), wanted)) is not None:
            shapes[formula.number] = wanted
        return wanted
    assert isinstance(formula, Apply)
    arrays = [each for each in formula.arguments if not isinstance(each, float)]
    loose = [x for x in arrays if without_broadcast(x) is not x]
    slopes = arrays.pop() if formula.function == "prelu" and len(arrays) > 1 else None
    strict, found = [x for x in arrays if x not in loose], []
    for each in strict:
        found.append(wanted := shape_of(each, shapes, wanted))
    others = [shape_of(without_broadcast(each), shapes, None) for each in loose]
    if slopes is not None:
        default = wanted[-1:] if wanted else None
        others.append(shape_of(slopes, shapes, None) or shape_of(slopes, shapes, default))
    if others and None not in others and not (strict and wanted is None):
        whole = wanted if strict else ()
        for shape in others:
            whole = broadcast_shape(whole or (), shape or ())
        wanted = _same(wanted, whole)
    for each, shape in zip(strict, found, strict=True):
        if shape != wanted:
            shape_of(each, shapes, wanted)
    return wanted
