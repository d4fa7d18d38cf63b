"""The parameters of a formula, and of an activation that is fused with another operator."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mxpool.core import parsing
from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.errors import OperatorError
from mxpool.core.layout import Shape
from mxpool.core.operator import MOST_OUTPUTS, Shapes
from mxpool.core.parameters import Parameters, count, flag, one_of, parameter, real

from . import formula as f

#: The dtypes that fused operators take: those of oneDNN's convolution.
FLOAT_DTYPES = ("float32", "bfloat16")


def fused_dtype(name: str) -> DType:
    if name not in FLOAT_DTYPES:
        raise OperatorError(
            f"data has dtype {name}, but on the CPU channels-last data must be "
            f"{' or '.join(FLOAT_DTYPES)}"
        )
    return DTYPES[name]


@dataclass(frozen=True)
class ActivationParams(Parameters):
    """With the names and defaults of stock's Activation, clip and LeakyReLU."""

    act_type: str | None = one_of(("relu", "clip", "leaky"), "The activation, which comes last.")
    a_min: float = real(-math.inf, "The lower bound of clip.")
    a_max: float = real(math.inf, "The upper bound of clip.")
    slope: float = real(0.25, "The slope of leaky below 0.")
    propagate_nan: bool = flag(
        False, "Have relu keep NaN, as stock's relu does. Activation's is 0."
    )

    @property
    def keeps_nan(self) -> bool:
        """Whether it clamps but must pass NaN on. oneDNN's relu and clip do not."""
        return self.act_type == "clip" or (self.act_type == "relu" and self.propagate_nan)

    @property
    def activation(self) -> f.Formula:
        """Of x0."""
        if self.act_type == "relu" or (self.act_type, self.slope) == ("leaky", 0):
            return f.parse("relu(x0)" if self.keeps_nan else "rectify(x0)")
        others = {
            "clip": f"clip(x0, {self.a_min}, {self.a_max})",
            "leaky": f"prelu(x0, {self.slope})",
        }
        return f.parse(others.get(self.act_type or "", "x0"))

    def checked(self) -> ActivationParams:
        if self.slope < 0:
            raise self.refuse("slope", "must not be negative")
        if self.a_min > self.a_max:
            raise self.refuse("a_min", f"must not exceed a_max={self.a_max}")
        return self


def _dtypes(value: Any) -> tuple[str, ...]:
    return tuple(map(parsing.choice(FLOAT_DTYPES), re.findall(r"\w+", str(value))))


@dataclass(frozen=True)
class FormulaParams(Parameters):
    formula: f.Formula | None = parameter(None, f.parse, "string", "What to compute.")
    dtypes: tuple[str, ...] = parameter(
        (), _dtypes, "string", "Of each operand and then of the output, if they are not all alike."
    )

    @cached_property
    def operands(self) -> tuple[str, ...]:
        return () if self.formula is None else f.NAMES[: len(f.operands(self.formula))]

    @property
    def fixed_dtypes(self) -> dict[str, str]:
        return dict(zip((*self.operands, "output"), self.dtypes, strict=False))

    def checked(self) -> FormulaParams:
        if self.dtypes and len(self.dtypes) != len(self.operands) + 1:
            raise self.refuse("dtypes", "must name one for each operand, and one for the output")
        return self

    def formula_shapes(self, known: Shapes) -> dict[str, Shape]:
        """Of the operands and the output."""
        assert self.formula is not None
        found = {number: known[name] for number, name in enumerate(self.operands) if name in known}
        output = f.shape_of(self.formula, found, known.get("output"))
        shapes = {f.NAMES[number]: shape for number, shape in found.items()}
        return shapes if output is None else shapes | {"output": output}


@dataclass(frozen=True)
class ForkParams(Parameters):
    num_outputs: int = count(2, "How many copies there are.")

    def checked(self) -> ForkParams:
        if not 2 <= self.num_outputs <= MOST_OUTPUTS:
            raise self.refuse("num_outputs", f"must be from 2 to {MOST_OUTPUTS}")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return ("output", *(f"output{number}" for number in range(1, self.num_outputs)))
