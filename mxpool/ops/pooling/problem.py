"""A problem: one pooling of one shape and dtype, as every backend sees it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from mxpool.core.dtypes import DType
from mxpool.core.errors import OperatorError
from mxpool.core.layout import Shape, layout_of

from .params import PoolingParams
from .windows import Table, Windows

#: A kernel's `Call.arrays`: what it reads, what it writes, and what the forward pass saves.
ARRAYS = ("source", "result", "x", "y", "argmax")
#: The most terms that are summed in float32 before the total goes on in float64.
MAX_CHAIN = 256


class Problem:
    def __init__(self, params: PoolingParams, shape: Shape, dtype: DType) -> None:
        if dtype.is_integer and params.pool_type not in ("max", "avg"):
            raise OperatorError(
                f"pool_type is {params.pool_type!r}, but {dtype.name} data takes only max and avg"
            )
        self.params = params
        self.shape = shape
        self.dtype = dtype
        self.output_shape = params.output_shape(shape)
        self.layout = layout_of(shape, params.layout)
        self.channels = shape[self.layout.channel_axis]

    def outer(self, inner: int) -> int:
        """The `outer` of the view ``(outer, spatial..., inner)``."""
        return self.shape[0] * self.channels // inner

    @cached_property
    def windows(self) -> tuple[Windows, ...]:
        builders = self.params.builders(self.layout.rank)
        lengths = self.layout.spatial(self.shape)
        return tuple(builder.windows(n) for builder, n in zip(builders, lengths, strict=True))

    def divisors(self, windows: Windows) -> Table:
        """This axis's factor in what an average divides by. Never 0."""
        if self.params.divisor is not None:
            return np.ones_like(windows.taps)
        padded = self.params.count_include_pad
        taps = windows.taps_below(windows.padded_end) if padded else windows.in_data()[1]
        return np.maximum(taps, 1)

    def divides_by(self, count: Callable[[Windows], Table]) -> bool:
        """Whether an average divides by the product of this count over the axes."""
        same = (np.array_equal(self.divisors(each), count(each)) for each in self.windows)
        return self.params.divisor is None and all(same)
