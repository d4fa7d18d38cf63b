"""The parameters and shapes of max unpooling, the inverse of ``return_indices``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from mxpool.core.dtypes import DType
from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Layout, Shape, layout_of
from mxpool.core.parameters import Parameters, layout_parameter, sizes

from .params import PoolingParams, check_image_sizes

BAD_INDEX = "indices has an entry that is neither -1 nor a position in a plane of output_size"


@dataclass(frozen=True)
class UnpoolParams(Parameters):
    output_size: Shape = sizes("The output's spatial shape. One int serves every axis.")
    layout: Layout | None = layout_parameter()
    kernel: Shape = sizes(
        "With stride and pad, the pooling to undo. Without output_size, an axis of length n "
        "becomes (n - 1) * stride + kernel - 2 * pad."
    )
    stride: Shape = sizes("See kernel.")
    pad: Shape = sizes("See kernel.")

    def checked(self) -> UnpoolParams:
        if self.output_size and min(self.output_size) < 1:
            raise self.refuse("output_size", "must be positive")
        if not self.output_size and not self.kernel:
            raise OperatorError("output_size is missing, and there is no kernel to derive it from")
        return self

    def output_shape(self, shape: Shape) -> Shape:
        layout = layout_of(shape, self.layout)
        spatial = self.output_size or self._size_before_pooling(layout.spatial(shape))
        if len(spatial) not in (1, layout.rank):
            rule = f"must have 1 entry or one per spatial axis ({layout.rank})"
            raise self.refuse("output_size", rule)
        result = layout.with_spatial(shape, spatial * (layout.rank // len(spatial)))
        check_image_sizes(layout, shape, result)
        return result

    def _size_before_pooling(self, lengths: Shape) -> Shape:
        pooling = PoolingParams.parse(
            {"kernel": self.kernel, "stride": self.stride, "pad": self.pad}
        )
        pooling.builders(len(lengths))  # checks the rank
        result = []
        for n, k, s, p in zip(lengths, pooling.kernel, pooling.stride, pooling.pad, strict=True):
            if n != UNKNOWN and (n - 1) * s + k - 2 * p < 1:
                raise OperatorError(f"pad is {self.pad}, which leaves no output; give output_size")
            result.append(UNKNOWN if n == UNKNOWN else (n - 1) * s + k - 2 * p)
        return tuple(result)


class UnpoolProblem(NamedTuple):
    """One unpooling of one shape and dtype."""

    layout: Layout
    shape: Shape
    output_shape: Shape
    dtype: DType
