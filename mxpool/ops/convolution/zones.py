"""Along one axis, the stretches of outputs that have the same taps inside the data.

A *zone* of the output is a stretch of each axis. Nothing in it needs a test for the edge, and
padding is never multiplied. With 3 taps and a pad of 1::

    output   0   | 1 2 ... n-2 | n-1
    taps     1 2 | 0 1 2       | 0 1

A deconvolution's outputs fall into `stride` interleaved phases. Each is a convolution of its own,
with stride 1 and some of the taps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from mxpool.core.layout import ceil_div


class Stretch(NamedTuple):
    output: int  # the first
    outputs: int
    tap: int  # the first of each output
    taps: int
    source: int  # that the first output reads with its first tap


class AxisZones(NamedTuple):
    stretches: tuple[Stretch, ...]
    #: From one of a stretch's outputs to the next: in the result, and in the source.
    output_step: int
    source_step: int
    #: From one of an output's taps to the next: in the filter, and in the source.
    tap_step: int
    dilation: int


def _stretches(
    length: int, outputs: int, taps: int, stride: int, dilation: int, pad: int
) -> Iterator[Stretch]:
    """Output o reads ``o * stride - pad + tap * dilation``, where that is in ``range(length)``."""
    output = 0
    while output < outputs:
        start = output * stride - pad
        low, high = (min(max(ceil_div(edge - start, dilation), 0), taps) for edge in (0, length))
        # The stretch ends when the tap before one of those two has crossed its edge.
        ends = (
            ceil_div(edge + pad - (tap - 1) * dilation, stride)
            for edge, tap in ((0, low), (length, high))
            if tap
        )
        end = min([outputs, *ends])
        yield Stretch(output, end - output, low, high - low, start + low * dilation)
        output = end


@lru_cache(maxsize=1024)
def axis(
    length: int, outputs: int, taps: int, stride: int, dilation: int, pad: int, transposed: bool
) -> AxisZones:
    if not transposed:
        found = _stretches(length, outputs, taps, stride, dilation, pad)
        return AxisZones(tuple(found), 1, stride, 1, dilation)
    common, stretches = math.gcd(stride, dilation), []
    tap_step, spread = -stride // common, dilation // common  # the last tap reads the first source
    for phase in range(min(stride, outputs)):
        own = [tap for tap in range(taps) if (phase + pad - tap * dilation) % stride == 0]
        last = max(own, default=0)
        shift, count = (last * dilation - phase - pad) // stride, ceil_div(outputs - phase, stride)
        stretches += [
            each._replace(output=phase + each.output * stride, tap=last + each.tap * tap_step)
            for each in _stretches(length, count, len(own), 1, spread, shift)
        ]
    return AxisZones(tuple(stretches), stride, 1, tap_step, spread)
