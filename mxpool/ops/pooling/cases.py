"""The poolings that the self-check and `mxpool check` run, with their right results."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mxpool.core.layout import Shape

from .reference import Reference

_TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}


def difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest, as a fraction of the largest expected value. It is NaN if any result is."""
    if actual.shape != expected.shape:
        return math.inf
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


@dataclass(frozen=True, eq=False)
class Case:
    window: str
    shape: Shape
    dtype: str
    params: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.params['pool_type']} {self.window}, {self.params['layout']} {self.dtype}"

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.dtype]

    @cached_property
    def _data(self) -> np.ndarray:
        """No two values in a plane are equal, even in float16, so each window has one winner."""
        shape, last = self.shape, self.params["layout"].endswith("C")
        batch, channels, *plane = (shape[0], shape[-1], *shape[1:-1]) if last else shape
        ranks = np.random.default_rng(0).random((batch, channels, math.prod(plane))).argsort()
        x = ((ranks - ranks.shape[-1] // 3) / 64).reshape(batch, channels, *plane)
        return np.ascontiguousarray(np.moveaxis(x, 1, -1) if last else x, self.dtype)

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._data, self.params)

    @cached_property
    def inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """The data, and the gradient of the output."""
        dy = np.random.default_rng(1).standard_normal(self._reference.y.shape)
        return self._data, dy.astype(self.dtype)

    def error(self, name: str, result: np.ndarray) -> float:
        """Of the "gradient", or under any other name of the output. See `tolerance`."""
        reference = self._reference
        return difference(
            result, reference.gradient(self.inputs[1]) if name == "gradient" else reference.y
        )


def _case(pool_type: str, window: str, layout: str, dtype: str, **params: Any) -> Case:
    plane = (5, 14, 17)[2 - len(layout) :]
    shape = (2, *plane, 16) if layout.endswith("C") else (2, 16, *plane)
    return Case(window, shape, dtype, {"pool_type": pool_type, "layout": layout, **params})


def _sliding(kernel: int, stride: int, pad: int, rank: int = 2) -> dict[str, Any]:
    return {"kernel": (kernel,) * rank, "stride": (stride,) * rank, "pad": (pad,) * rank}


#: On a GPU: unrolled and then a table walk, each on staged tiles and then on vectors of channels.
#: There are no more, because each pass of each is a kernel to compile.
EACH_STRATEGY = (
    _case("max", "3/2", "NCHW", "float32", **_sliding(3, 2, 1)),
    _case("avg", "3/1", "NHWC", "float32", **_sliding(3, 1, 1), count_include_pad=False),
    _case("avg", "global", "NCHW", "float16", global_pool=True),
    _case("max", "adaptive", "NHWC", "float16", output_size=(2, 3)),
)

CASES = (
    *EACH_STRATEGY,
    _case("max", "3/2", "NHWC", "float32", **_sliding(3, 2, 1)),
    _case("avg", "global", "NHWC", "float32", global_pool=True),
    _case("lp", "2/2", "NCW", "float64", **_sliding(2, 2, 0, rank=1), p_value=2),
    _case("sum", "2/2", "NDHWC", "float32", **_sliding(2, 2, 0, rank=3)),
)
