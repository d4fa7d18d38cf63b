"""The activations that fuse with another operator, as one formula."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mxpool.jit import vector as v
from mxpool.jit.vector import Value

from .params import ActivationParams


class Activation(NamedTuple):
    """Every activation is a slope below 0, and then a clip. The default changes nothing."""

    slope: float = 1
    low: float = -math.inf
    high: float = math.inf
    #: What takes the place of an input that is NaN.
    nan: float = math.nan
    #: Inputs up to and including this get no gradient. NaN stands for no such bound.
    flat_up_to: float = math.nan

    @classmethod
    def of(cls, params: ActivationParams) -> Activation:
        if params.act_type == "relu" or (params.act_type, params.slope) == ("leaky", 0):
            return cls(low=0, nan=math.nan if params.keeps_nan else 0, flat_up_to=0)
        if params.act_type == "clip":  # unlike relu, it passes a gradient at its bounds
            below = float(np.nextafter(np.float32(params.a_min), np.float32(-math.inf)))
            return cls(low=params.a_min, high=params.a_max, flat_up_to=below)
        return cls(slope=params.slope) if params.act_type == "leaky" else cls()


def activated(t: Value, slope: Value, low: Value, high: Value, nan: Value) -> Value:
    """``clip(t * slope if t < 0 else t, low, high)``"""
    t = v.where(t < 0, t * slope, v.where(t.is_number(), t, nan))
    return v.minimum(high, v.maximum(low, t))  # in this order NaN stays NaN
