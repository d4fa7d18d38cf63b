"""Which results of a transform cannot be trusted, and must be computed directly.

The 36 products mix all that a tile reads, and a result is what is left when the rest cancels. So
each result carries the rounding error of the largest product, whether or not it reads what made
that large. Judging results against products catches every cause at once: outliers, NaN, overflow
and sums that should be zero, be they due to the data or to the weights.

Sizes are compared as the bits of absolute values. Those grow as the logarithm does, and put NaN
above infinity. A set of results is a bit for each, in row-major order.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from mxpool.jit import vector as v
from mxpool.jit.vector import I32, I64, Value

from .algebra import Grid

#: A result this far below the largest product may be nothing but rounding error.
_NOISE = 2.0**-17
#: One this far below is *faint*: it has lost digits. A single one may be small by chance, so it is
#: recomputed only if its lane has `_SEVERAL`, or if it is faint in four lanes side by side.
_FAINT, _SEVERAL = 2.0**-10, 3
#: Smaller products cannot overflow in the transform.
_LARGEST = int(np.float32(2.0**110).view(np.int32))


def _size(value: Value) -> Value:
    return value.cast("bitcast", I32) & 0x7FFFFFFF


def _times(size: Value, factor: float) -> Value:
    return size + round(math.log2(factor) * 2**23)


def _largest(weights: np.ndarray, products: Grid) -> Value:
    """The size of the largest product, each multiplied by its weight of at most 1."""
    groups: dict[float, list[Value]] = {}
    for (i, j), weight in np.ndenumerate(weights.round(6)):
        groups.setdefault(weight, []).append(_size(products[i][j]))
    return reduce(v.maximum, (_times(reduce(v.maximum, sizes), w) for w, sizes in groups.items()))


def _below(sizes: list[Value], limit: Value) -> Value:
    found = v.constant(0, I32, limit.lanes)
    for index, size in enumerate(sizes):
        found = v.where(size < limit, found | 1 << index, found)
    return found


class ErrorFlags(NamedTuple):
    """For each lane: two sets of its results, and 1 if a product may have overflowed."""

    noise: Value
    faint: Value
    overflow: Value

    @classmethod
    def of(cls, matrix: np.ndarray, products: Grid, results: Grid) -> ErrorFlags:
        """`results` are the `sandwich` of the others."""
        reach = np.abs(matrix).max(axis=0)
        gain = reach.max() ** 2
        largest = _largest(np.outer(reach, reach) / gain, products)
        sizes = [_size(value) for line in results for value in line]
        noise, faint = (_below(sizes, _times(largest, gain * ratio)) for ratio in (_NOISE, _FAINT))
        return cls(noise, faint, (largest > _LARGEST).cast("zext", I32))

    def among(self, results: Value) -> ErrorFlags:
        """With `noise` and `faint` limited to this set."""
        return ErrorFlags(self.noise & results, self.faint & results, self.overflow)


def inaccurate(flags: ErrorFlags, strict: Value | None = None) -> Value:
    """The set of results that some lane cannot trust. A `strict` lane trusts none that is faint."""
    others = flags.faint  # each round clears its lowest bit
    for _ in range(_SEVERAL - 1):
        others = others & (others - 1)
    suspect = others > 0 if strict is None else (others > 0) | strict
    by_lane = v.where(suspect, flags.faint, flags.noise) | (0 - flags.overflow)
    # The results that are faint in a lane and in its next three.
    shared = flags.faint
    for step in (1, 2):
        shared &= shared.shuffle([(lane + step) % shared.lanes for lane in range(shared.lanes)])
    return v.across_lanes("or", by_lane | shared).to(I64)


def contains(bits: Value, index: Value | int) -> Value:
    return (bits >> index & 1) > 0
