"""``y = (x - mean) / std`` for each of an image's three colours."""

from __future__ import annotations

import math

from mxpool.core.dtypes import DTYPES
from mxpool.core.layout import Shape
from mxpool.core.operator import Plan
from mxpool.core.routine import Routine
from mxpool.jit import vector as v
from mxpool.jit.isa import lanes
from mxpool.jit.sweep import Cell, Matrix
from mxpool.jit.vector import I32, Value


def _standardize(cell: Cell, x: Value, y: Value) -> None:
    """A row is some whole pixels. The numbers are the three means, and the three deviations."""
    colour, numbers = (v.iota(I32, lanes()) + cell.column.to(I32)) % 3, cell.numbers(6)
    mean, std = (
        v.where(colour == 0, red, v.where(colour == 1, green, blue))
        for red, green, blue in (numbers[:3], numbers[3:])
    )
    cell.store(y, (cell.load(x) - mean) / std)


class ColourPlan(Plan):
    batched = ("data",)

    def __init__(self, shape: Shape, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        """One mean, or one deviation, serves every channel."""
        pixels = math.prod(shape[:-1])
        in_a_row = math.gcd(pixels, 64)
        self._matrix = Matrix(pixels // in_a_row, in_a_row * shape[-1], DTYPES["float32"])
        self._mean, self._std = (each * (3 // len(each)) for each in (mean, std))

    def forward(self, routine: Routine) -> None:
        launch = self._matrix.per_element(_standardize, self._mean + self._std)
        routine.run(launch, routine["data"], routine["output"])

    def backward(self, routine: Routine) -> None:
        launch = self._matrix.per_element(_standardize, (0, 0, 0, *self._std))
        routine.run(launch, routine["dy"], routine["d_data"])
