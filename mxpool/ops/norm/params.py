"""The parameters of an epilogue, ``activation(batch_norm(x) + residual)``, and of a softmax."""

from __future__ import annotations

from dataclasses import dataclass

from mxpool.core.layout import Shape, filled_in
from mxpool.core.operator import Shapes
from mxpool.core.parameters import Parameters, count, flag, real
from mxpool.ops.elementwise.params import ActivationParams

#: The rows of `moments`, the hidden output that holds a normalization's per-channel values.
MOMENTS = 5
MOVING = ("moving_mean", "moving_var")
STATISTICS = ("gamma", "beta", *MOVING)
STATISTIC_DTYPES = dict.fromkeys((*STATISTICS, "moments"), "float32")
INPUTS = dict.fromkeys(STATISTICS, "As in BatchNorm.") | {
    "residual": "With add_residual, an array of the output's shape."
}


@dataclass(frozen=True)
class EpilogueParams(ActivationParams):
    """With the names and defaults of stock's BatchNorm."""

    eps: float = real(1e-3, "Added to the variance.")
    momentum: float = real(0.9, "The share of a moving statistic that a training step keeps.")
    fix_gamma: bool = flag(True, "Take gamma to be 1.")
    use_global_stats: bool = flag(False, "Normalize by the moving statistics in training too.")
    add_residual: bool = flag(False, "Add the last input, of the output's shape.")

    def checked(self) -> EpilogueParams:
        ActivationParams.checked(self)
        if self.eps < 0:
            raise self.refuse("eps", "must not be negative")
        return self


@dataclass(frozen=True)
class SoftmaxParams(Parameters):
    axis: int = count(-1, "Along which the results sum to 1.")


def epilogue_shapes(x: Shape, known: Shapes) -> dict[str, Shape]:
    output = filled_in(x, known.get("output"), known.get("residual"))
    shapes = dict.fromkeys(("output", "residual"), output) | {"moments": (MOMENTS, output[-1])}
    return shapes | dict.fromkeys(STATISTICS, output[-1:])
