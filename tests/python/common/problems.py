"""Random poolings, drawn from a `random.Random`."""

from typing import NamedTuple

import numpy as np
from arrays import FLOATS, INTEGERS, LAYOUTS, sample, shape_in
from reference import windows

#: On either side of a vector and of a register block, for every vector width.
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130)
CONVENTIONS = ("valid", "full", "ceil", "same", "same_upper", "same_lower")


class Problem(NamedTuple):
    shape: tuple
    dtype: str
    params: dict
    seed: int

    def data(self):
        x = sample(self.shape, self.dtype, self.seed)
        if self.params["pool_type"] == "lp":  # whose gradient is ill-conditioned where terms cancel
            return np.abs(x) * (-1 if self.seed % 2 else 1)
        if self.params["pool_type"] == "max" and self.dtype in FLOATS and self.seed % 3 == 0:
            chance = np.random.default_rng(self.seed).random(self.shape)
            x = np.where(chance < 0.03, np.nan, np.where(chance < 0.6, -np.inf, x))
        return x


def _window(draw, spatial):
    def per_axis(low, high):
        return tuple(draw.randint(low, high) for _ in spatial)

    kind = draw.choice(["fixed"] * 6 + ["adaptive"] * 2 + ["global"])
    if kind == "global":
        return {"global_pool": True}
    if kind == "adaptive":
        return {"output_size": tuple(draw.choice([None, draw.randint(1, n + 3)]) for n in spatial)}
    params = {
        "kernel": per_axis(1, draw.choice([3, 3, max(spatial)])),
        "stride": per_axis(1, draw.choice([1, 2, 5])),
        "pooling_convention": draw.choice(CONVENTIONS),
    }
    optional = {"dilate": (1, 4)}
    if not params["pooling_convention"].startswith("same"):
        optional.update(pad=(0, 3), pad_end=(0, 3))
    for name, bounds in optional.items():
        if draw.choice([False, True]):
            params[name] = per_axis(*bounds)
    if "same" not in params["pooling_convention"]:
        pad = params.get("pad", (0,) * len(spatial))
        room = np.add(spatial, pad) + params.get("pad_end", pad)
        if (np.subtract(params["kernel"], 1) * params.get("dilate", 1) >= room).any():
            return None
    return params if all(windows(spatial, params)) else None


def problem(
    draw,
    dtypes=FLOATS + INTEGERS,
    pool_types=("max", "avg", "sum", "lp"),
    longest=(100, 20, 7),
    channels=CHANNELS,
):
    """None if the window that was drawn does not fit. `longest` is an axis's limit, by rank."""
    layout, dtype = draw.choice(LAYOUTS), draw.choice(dtypes)
    rank = len(layout) - 2
    spatial = tuple(draw.randint(1, longest[rank - 1]) for _ in range(rank))
    if (window := _window(draw, spatial)) is None:
        return None
    params = {**window, "layout": layout}
    kinds = [kind for kind in pool_types if dtype in FLOATS or kind in ("max", "avg")]
    params["pool_type"] = draw.choice(kinds)
    if params["pool_type"] == "lp":
        params["p_value"] = draw.randint(1, 3)
    elif params["pool_type"] == "avg":
        params["count_include_pad"] = draw.choice([False, True])
        if draw.randint(0, 5) == 5:
            params["divisor"] = 200 if dtype in INTEGERS else draw.randint(1, 9)
    elif params["pool_type"] == "max" and draw.randint(0, 3) == 3:
        params["return_indices"] = True
    shape = shape_in(layout, draw.randint(1, 3), draw.choice(channels), spatial)
    return Problem(shape, dtype, params, draw.randint(0, 999))
