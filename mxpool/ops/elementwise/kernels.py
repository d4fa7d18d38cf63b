"""A formula's value and gradients as vector code, and as formulas for `sweep`."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from mxpool.core.dtypes import DType
from mxpool.jit import vector as v
from mxpool.jit.isa import lanes
from mxpool.jit.sweep import Cell
from mxpool.jit.vector import F32, Value

from . import formula as f
from .formula import Apply, Formula, Operand
from .functions import FUNCTIONS


def without_numbers(formula: Formula) -> Formula:
    """With each number's position among `formula.numbers` in its place, for a kernel key."""
    found = f.numbers(formula)
    return f.with_leaves(formula, lambda x: float(found.index(x)) if isinstance(x, float) else x)


def evaluated(
    formula: Formula, operands: Sequence[Value], numbers: Sequence[Value]
) -> dict[Formula, Value]:
    """Each term of a formula `without_numbers`, after its arguments."""
    values: dict[Formula, Value] = {}
    for term in dict.fromkeys(f.terms(formula)):
        if isinstance(term, Apply):
            values[term] = FUNCTIONS[term.function].value(*(values[x] for x in term.arguments))
        elif isinstance(term, Operand):
            values[term] = operands[term.number]
        else:
            values[term] = numbers[int(term)].splat(lanes())
    return values


def _gradients(values: dict[Formula, Value], dy: Value) -> dict[Formula, Value]:
    """Of each term that has an operand, by the chain rule from the last one back."""
    found = {next(reversed(values)): dy}
    for term in reversed(values):
        if isinstance(term, Apply):
            known = (found[term], values[term], *(values[x] for x in term.arguments))
            for argument, rule in zip(
                term.arguments, FUNCTIONS[term.function].gradients, strict=True
            ):
                if rule and not isinstance(argument, float):
                    share = rule(*known)
                    found[argument] = found[argument] + share if argument in found else share
    return found


class Varies(enum.Enum):
    """Along what an operand varies in a plane of the result."""

    BOTH, ROWS, CHANNELS = range(3)


@dataclass(frozen=True)
class _Key:
    formula: Formula
    #: Of each operand, and then of the result.
    dtypes: tuple[DType, ...]
    varies: tuple[Varies, ...]

    def _load(self, cell: Cell, number: int, array: Value) -> Value:
        load = cell.load_one if self.varies[number] is Varies.ROWS else cell.load
        return load(array, self.dtypes[number])


class FormulaValue(_Key):
    """y = formula(operands)"""

    @property
    def arrays(self) -> tuple[str, ...]:
        return (*f.NAMES[: len(self.varies)], "y")

    def __call__(self, cell: Cell, *arrays: Value) -> None:
        operands = [self._load(cell, *each) for each in enumerate(arrays[:-1])]
        values = evaluated(self.formula, operands, cell.numbers(f.NUMBERS))
        cell.store(arrays[-1], values[self.formula], self.dtypes[-1])


@dataclass(frozen=True)
class FormulaGradients(_Key):
    """Each operand's gradient, summed over whichever of a plane's axes it does not vary along."""

    #: What each is stored as. Those that are summed over the rows go into `sums` instead, in order.
    stored: tuple[DType, ...]

    @property
    def arrays(self) -> tuple[str, ...]:
        names = f.NAMES[: len(self.varies)]
        sums = ("sums",) * (Varies.CHANNELS in self.varies)
        return (*names, "dy", *(f"d_{name}" for name in names), *sums)

    def __call__(self, cell: Cell, *arrays: Value) -> None:
        count, needed = len(self.varies), f.needed_by_gradient(self.formula)
        operands = [
            self._load(cell, number, array) if number in needed else v.constant(0, F32, lanes())
            for number, array in enumerate(arrays[:count])
        ]
        values = evaluated(self.formula, operands, cell.numbers(f.NUMBERS))
        gradients, summed = _gradients(values, cell.load(arrays[count], self.dtypes[-1])), []
        for number, varies in enumerate(self.varies):
            array, gradient = arrays[count + 1 + number], gradients[Operand(number)]
            if varies is Varies.CHANNELS:
                summed.append(gradient)
            elif varies is Varies.ROWS:
                cell.add_across(array, gradient)
            else:
                cell.store(array, gradient, self.stored[number])
        cell.add_to(arrays[-1], *summed)
