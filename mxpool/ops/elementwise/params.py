"""The parameters of an activation that is fused with another operator."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mxpool.core.parameters import Parameters, flag, one_of, real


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

    def checked(self) -> ActivationParams:
        if self.slope < 0:
            raise self.refuse("slope", "must not be negative")
        if self.a_min > self.a_max:
            raise self.refuse("a_min", f"must not exceed a_max={self.a_max}")
        return self
