"""Kernels exist for float32 and float64. A 16-bit array is converted before them, or after."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.operator import Plan, Shapes
from mxpool.core.routine import Array, Pass, Routine
from mxpool.jit.sweep import Cell, Formula
from mxpool.jit.vector import Value
from mxpool.ops.elementwise.sums import flat


def _widen(cell: Cell, stored: Value, wide: Value) -> None:
    cell.put(wide, cell.load(stored), cell.row)


def _narrow(cell: Cell, wide: Value, stored: Value) -> None:
    cell.store(stored, cell.get(wide, cell.row))


class FloatPlan(Plan):
    """Its steps see every array as `real`. They name an array, or its gradient, by the array."""

    def __init__(self, shapes: Shapes, dtype: DType) -> None:
        self.dtype, self.real = dtype, DTYPES[dtype.accumulator]
        self.sizes = {name: math.prod(shape) for name, shape in shapes.items()}

    def temporary(self, routine: Routine, name: str) -> Array:
        return routine.allocate(self.sizes[name] * self.real.itemsize)

    def read(self, routine: Routine, name: str, gradient: bool = False) -> Array:
        array = _named(routine, name, gradient)
        if self.dtype == self.real:
            return array
        self._convert(routine, _widen, name, array, wide := self.temporary(routine, name))
        return wide

    @contextmanager
    def writing(self, routine: Routine, name: str) -> Iterator[Array]:
        """The steps inside write this result of the pass, if it is wanted."""
        array = _named(routine, name, routine.pass_ >= Pass.BACKWARD)
        with routine.only_for(array):
            yield (wide := array if self.dtype == self.real else self.temporary(routine, name))
            if wide != array:
                self._convert(routine, _narrow, name, wide, array)

    def _convert(self, routine: Routine, formula: Formula, name: str, *arrays: Array) -> None:
        routine.run(flat(self.sizes[name], self.dtype).per_element(formula), *arrays)


def _named(routine: Routine, name: str, gradient: bool) -> Array:
    return routine[("dy" if name == "output" else f"d_{name}") if gradient else name]
