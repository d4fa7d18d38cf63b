"""Pooling by its definition, one window at a time in float64.

The tests and the checks compare the kernels with it, so it must share no code with them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

#: Along one axis: the taps in the data, and the number of taps in the padded data.
Window = tuple[list[int], int]

LOWEST = {
    "float16": -65504.0,
    "bfloat16": -3.3895313892515355e38,
    "float32": float(np.finfo(np.float32).min),
    "float64": float(np.finfo(np.float64).min),
    "int8": -128,
    "uint8": 0,
    "int32": -(2**31),
}


def _fixed_windows(
    n: int, kernel: int, stride: int, before: int, after: int, dilate: int, convention: str
) -> Iterator[Window]:
    span = dilate * (kernel - 1) + 1
    if convention.startswith("same"):
        outputs = math.ceil(Fraction(n, stride))
        needed = 0 if convention == "same" else max(0, (outputs - 1) * stride + span - n)
        before = math.ceil(needed / 2) if convention == "same_lower" else needed // 2
        after = needed - before
    else:
        steps = Fraction(n + before + after - span, stride)
        outputs = (math.floor(steps) if convention == "valid" else math.ceil(steps)) + 1
        if convention == "ceil" and (outputs - 1) * stride - before >= n:
            outputs -= 1
    for i in range(outputs):
        taps = range(i * stride - before, i * stride - before + span, dilate)
        yield [t for t in taps if 0 <= t < n], sum(t < n + after for t in taps)


def _adaptive_windows(n: int, m: int) -> Iterator[Window]:
    for i in range(m):
        taps = list(range(math.floor(Fraction(i * n, m)), math.ceil(Fraction((i + 1) * n, m))))
        yield taps, len(taps)


def windows(spatial: Sequence[int], params: Mapping[str, Any]) -> list[list[Window]]:
    """Per axis and output."""
    rank = len(spatial)
    if params.get("global_pool") or "output_size" in params:
        sizes = params.get("output_size", 1)
        sizes = (sizes,) * rank if isinstance(sizes, int) else sizes
        return [list(_adaptive_windows(n, m or n)) for n, m in zip(spatial, sizes, strict=True)]
    pad = params.get("pad", (0,) * rank)
    settings = (
        params["kernel"],
        params.get("stride", (1,) * rank),
        pad,
        params.get("pad_end", pad),
        params.get("dilate", (1,) * rank),
    )
    convention = params.get("pooling_convention", "valid")
    return [
        list(_fixed_windows(n, kernel, stride, before, after, dilate, convention))
        for n, kernel, stride, before, after, dilate in zip(spatial, *settings, strict=True)
    ]


class Reference:
    """`y` and `indices` of pooling `x`, and the `gradient` for any `dy`."""

    def __init__(self, x: Any, params: Mapping[str, Any], dtype: str = "float32") -> None:
        self.params = params
        self.channels_last = (params.get("layout") or "NCW").endswith("C")
        self.x = self._to_first(np.asarray(x, np.float64))
        tables = windows(self.x.shape[2:], params)
        self.shape = (*self.x.shape[:2], *map(len, tables))
        self.cells = [self._cell(axes) for axes in itertools.product(*tables)]
        self.flat = self.x.reshape(*self.x.shape[:2], math.prod(self.x.shape[2:]))
        y = np.zeros((*self.shape[:2], len(self.cells)))
        indices = np.full(y.shape, -1)
        with np.errstate(all="ignore"):
            for o, (taps, divisor) in enumerate(self.cells):
                if len(taps):
                    y[..., o], indices[..., o] = self._reduce(taps, divisor)
                elif self.pool_type == "max":
                    y[..., o] = LOWEST[dtype]
        self._y, self._indices = y, indices
        self.y = self._from_first((np.rint(y) if "int" in dtype else y).reshape(self.shape))
        self.indices = self._from_first(indices.reshape(self.shape))

    @property
    def pool_type(self) -> str:
        return str(self.params.get("pool_type", "max"))

    def _to_first(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, -1, 1) if self.channels_last else array

    def _from_first(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, 1, -1) if self.channels_last else array

    def _cell(self, axes: Sequence[Window]) -> tuple[np.ndarray, int]:
        grid = np.meshgrid(*(np.array(taps, int) for taps, _ in axes), indexing="ij")
        taps = np.ravel_multi_index([each.ravel() for each in grid], self.x.shape[2:])
        padded = math.prod(count for _, count in axes)
        counted = padded if self.params.get("count_include_pad", True) else len(taps)
        return taps, self.params.get("divisor") or counted

    def _reduce(self, taps: np.ndarray, divisor: int) -> tuple[Any, Any]:
        values = self.flat[..., taps]
        if self.pool_type == "max":
            return values.max(-1), taps[values.argmax(-1)]  # argmax finds the first NaN too
        if self.pool_type == "lp":
            p = self.params["p_value"]
            total = (values**p).sum(-1)
            return np.sign(total) * np.abs(total) ** (1 / p), -1
        return values.sum(-1) / (divisor if self.pool_type == "avg" else 1), -1

    def gradient(self, dy: Any) -> np.ndarray:
        dy = self._to_first(np.asarray(dy, np.float64)).reshape(self._y.shape)
        dx = np.zeros(self.flat.shape)
        with np.errstate(all="ignore"):
            for o, (taps, divisor) in enumerate(self.cells):
                if len(taps):
                    dx[..., taps] += self._shares(o, taps, divisor, dy[..., o, None])
        return self._from_first(dx.reshape(self.x.shape))

    def tangent(self, v: Any) -> np.ndarray:
        """The derivative of y in the direction v, for the piecewise linear pool types."""
        if self.pool_type != "max":
            return Reference(v, self.params).y
        v = self._to_first(v).reshape(self.flat.shape)
        picked = np.take_along_axis(v, self._indices, -1) * (self._indices >= 0)
        return self._from_first(picked.reshape(self.shape))

    def _shares(self, o: int, taps: np.ndarray, divisor: int, dy: np.ndarray) -> Any:
        if self.pool_type == "max":
            return np.where(taps == self._indices[..., o, None], dy, 0)
        if self.pool_type == "lp" and self.params["p_value"] > 1:
            y = self._y[..., o, None]
            return np.where(
                y == 0, 0, dy * (self.flat[..., taps] / y) ** (self.params["p_value"] - 1)
            )
        return dy / (divisor if self.pool_type == "avg" else 1)
