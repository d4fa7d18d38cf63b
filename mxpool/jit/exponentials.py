"""Exponentials of float32 vectors, to a few units in the last place.

LLVM would take them one lane at a time, through libm. NaN stays NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from . import vector as v
from .vector import F32, I32, Value

#: Added to a small number, this leaves the nearest integer in the low bits.
_SHIFT, _SHIFT_BITS = 1.5 * 2.0**23, 0x4B400000
#: Its product with a small integer is exact.
_LN2_HEAD = 0.693359375


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """With the constant term first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = v.math("fmuladd", total, x, coefficient)
    return total


def _reduced(x: Value, low: float, high: float) -> tuple[Value, Value]:
    """n and q, such that ``exp(clip(x, low, high)) = 2**n * (1 + q)``."""
    x = v.where(x < low, low, v.where(x > high, high, x))
    shifted = v.math("fmuladd", x, 1 / math.log(2), _SHIFT)
    for part in (_LN2_HEAD, math.log(2) - _LN2_HEAD):
        x = v.math("fmuladd", shifted - _SHIFT, -part, x)
    tail = polynomial(x, [1 / math.factorial(k) for k in range(2, 8)])
    return shifted.cast("bitcast", I32) - _SHIFT_BITS, v.math("fmuladd", x * x, tail, x)


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).cast("bitcast", F32)


def exp(x: Value) -> Value:
    """The power is applied in two halves, so that the result overflows and underflows by itself."""
    n, q = _reduced(x, -105, 89)
    half = ((n + 256) >> 1) - 128
    return (q + 1) * _power_of_two(half) * _power_of_two(n - half)


def expm1(x: Value) -> Value:
    """``exp(min(x, 0)) - 1``"""
    n, q = _reduced(x, -20, 0)
    power = _power_of_two(n)
    return v.math("fmuladd", power, q, power - 1)


def sigmoid(x: Value) -> Value:
    return v.constant(1, F32) / (exp(0 - x) + 1)


def tanh(x: Value) -> Value:
    e = expm1(v.math("fabs", x) * -2)
    return v.math("copysign", e / (e + 2), x)


def softplus(x: Value) -> Value:
    """``max(x, 0) + log(1 + e)`` with ``e = exp(-|x|)``. The log is ``2 atanh(e / (e + 2))``."""
    e = exp(0 - v.math("fabs", x))
    z = e / (e + 2)
    series = polynomial(z * z, [2 / (2 * k + 1) for k in range(8)])
    return v.math("fmuladd", z, series, v.maximum(x, 0))
