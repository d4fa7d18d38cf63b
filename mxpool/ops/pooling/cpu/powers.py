"""Powers and roots of vectors. LLVM would take a root one lane at a time, through libm."""

from __future__ import annotations

import math

from mxpool.core.dtypes import DType
from mxpool.jit import vector as v
from mxpool.jit.exponentials import polynomial
from mxpool.jit.vector import F64, I64, Value, where

#: Added to a small float64, this leaves the nearest integer in the low bits.
_SHIFT = 1.5 * 2.0**52
_SHIFT_BITS = 0x4338 << 48
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


def power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    square = power(x * x, exponent // 2)
    return square * x if exponent % 2 else square


def root(x: Value, degree: int, result: DType) -> Value:
    """The real root of float64 `x`, as accurately as `result` can store it."""
    size = v.math("fabs", x)
    y = _exp2(_log2(size) * (1 / degree))
    if result.itemsize == 8:  # a Newton step doubles the digits
        y = y + y * (size / y / power(y, degree - 1) - 1) * (1 / degree)
    return where((size > 0) & (size < math.inf), v.math("copysign", y, x), x)


def real_power(x: Value, exponent: Value) -> Value:
    """Of float32 `x`, which must be positive and finite, or the result is NaN."""
    y = _exp2(_log2(x.to(F64)) * exponent).to(x.element)
    return where((x > 0) & (x < math.inf), y, math.nan)


def _log2(x: Value) -> Value:
    """Within 1e-10. With x = m * 2**e and m near 1, ln(m) = 2 * atanh((m - 1) / (m + 1))."""
    subnormal = x < 2.0**-1022
    raw = where(subnormal, x * 2.0**64, x).cast("bitcast", I64)
    biased = (raw - _SQRT_HALF_BITS + (1023 << 52)) >> 52
    m = (raw - ((biased - 1023) << 52)).cast("bitcast", F64)
    e = (biased + _SHIFT_BITS).cast("bitcast", F64) - (_SHIFT + 1023)
    z = (m - 1) / (m + 1)
    series = polynomial(z * z, [2 / math.log(2) / (2 * k + 1) for k in range(6)])
    return where(subnormal, e - 64, e) + z * series


def _exp2(x: Value) -> Value:
    """Within 1e-10 relatively, for results that are normal numbers."""
    shifted = x + _SHIFT
    series = polynomial(
        x - (shifted - _SHIFT), [math.log(2) ** k / math.factorial(k) for k in range(10)]
    )
    return (series.cast("bitcast", I64) + (shifted.cast("bitcast", I64) << 52)).cast("bitcast", F64)
