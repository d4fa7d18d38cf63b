"""What becomes of a convolution's sums: ``y = formula(activation(sums + residual), operands)``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mxpool.core.dtypes import DType
from mxpool.core.layout import Shape
from mxpool.core.routine import NOTHING, Array, Routine
from mxpool.ops.elementwise import formula as f
from mxpool.ops.elementwise.params import ActivationParams
from mxpool.ops.elementwise.plans import ArrayType, FormulaPlan

_SUMS = f.Operand(0)


class Map(NamedTuple):
    """A feature map in memory, or with `per_filter` a vector that is the same at each position."""

    array: Array
    dtype: DType
    #: If it is some channels of a wider array, the channels of that.
    pitch: int = 0
    per_filter: bool = False


class Tail(NamedTuple):
    y: Map
    #: Of the data's dtype.
    residual: Array = NOTHING
    activation: ActivationParams = ActivationParams()
    #: Its operand x0 is the activation's result.
    formula: f.Formula = _SUMS
    operands: tuple[Map, ...] = ()

    @property
    def maps(self) -> tuple[Map, ...]:
        return (self.y, *self.operands)

    def as_formula(self, dtype: DType) -> Tail:
        """With its residual, of this dtype, and its activation as parts of the formula."""
        sums: f.Formula = _SUMS
        operands = self.operands
        if self.residual != NOTHING:
            operands += (Map(self.residual, dtype),)
            sums = f.Apply("add", (sums, f.Operand(len(operands))))
        first = f.applied(self.activation.activation, [sums])
        others = map(f.Operand, range(1, len(operands) + 1))
        return Tail(self.y, formula=f.applied(self.formula, [first, *others]), operands=operands)

    @contextmanager
    def finished_apart(
        self, routine: Routine, sums: ArrayType, activates: bool, slices: bool
    ) -> Iterator[Map]:
        """For a method that adds the residual, perhaps `activates`, and applies no formula.

        Gives where it should write, with a pitch only if it `slices`. Another step does the rest.
        """
        first = self.y
        if first.dtype != sums.dtype or (first.pitch and not slices):
            first = Map(routine.allocate(sums.nbytes), sums.dtype)
        yield first
        activation = ActivationParams() if activates else self.activation
        formula = (
            self._replace(residual=NOTHING, activation=activation).as_formula(sums.dtype).formula
        )
        if formula != _SUMS or first != self.y:
            maps = (first, *self.operands, self.y)
            *operands, result = (ArrayType(_shape(sums.shape, each), each.dtype) for each in maps)
            arrays, pitches = [each.array for each in maps], [each.pitch for each in maps]
            FormulaPlan(formula, operands, result).run(routine, arrays, pitches)


def _shape(result: Shape, operand: Map) -> Shape:
    return result[-1:] if operand.per_filter else result
