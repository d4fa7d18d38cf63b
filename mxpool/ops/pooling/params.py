"""Pooling's parameters: how they are read and checked, and the shapes that follow from them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from mxpool.core import parsing
from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Layout, Shape, layout_of
from mxpool.core.parameters import Parameters, flag, layout_parameter, options, parameter, sizes
from mxpool.core.parsing import INT_MAX

from .windows import CONVENTIONS, Adaptive, Sliding, WindowBuilder

POOL_TYPES = ("max", "avg", "sum", "lp")

#: How many windows an axis may have beyond its length. Each takes memory in the tables.
MAX_GROWTH = 2**20

#: The largest stride, padding or span of a window. Sums of a few of them still fit in 32 bits.
MAX_WINDOW = 2**28


@dataclass(frozen=True)
class PoolingParams(Parameters):
    kernel: Shape = sizes("Taps per window, one entry per spatial axis.")
    pool_type: str = parameter(
        "max", parsing.choice(POOL_TYPES), options(POOL_TYPES), "How a window is reduced."
    )
    global_pool: bool = flag(False, "Pool each whole plane; kernel, stride and pad are ignored.")
    cudnn_off: bool = flag(False, "Keep cuDNN out of pooling on a GPU.")
    pooling_convention: str = parameter(
        "valid",
        parsing.choice(CONVENTIONS),
        options(CONVENTIONS),
        "How many windows an axis gets, and where they start.",
    )
    stride: Shape = sizes("Distance between windows. Defaults to 1 on each axis.")
    pad: Shape = sizes("Padding on both sides of each axis. Defaults to none.")
    p_value: int | None = parameter(
        None, parsing.integer, "int or None", "The p of lp pooling: any integer from 1 up."
    )
    count_include_pad: bool = flag(True, "Whether an average counts taps in the padding.")
    layout: Layout | None = layout_parameter()
    output_size: tuple[int | None, ...] = parameter(
        (),
        parsing.integers_or_nones,
        "int or tuple",
        "Adaptive pooling: the output's spatial shape, given instead of kernel, stride and pad. "
        "One int serves every axis, and an entry of None keeps that axis.",
    )
    dilate: Shape = sizes("Distance between the taps of a window. Defaults to 1 on each axis.")
    pad_end: Shape = sizes("Padding after each axis, where it differs from pad.")
    divisor: int | None = parameter(
        None, parsing.integer, "int or None", "What an average divides by, instead of its taps."
    )
    return_indices: bool = flag(
        False, "Give max pooling a second output: each winner's flat position in its plane."
    )

    def checked(self) -> PoolingParams:
        if self.pool_type == "lp" and (self.p_value is None or self.p_value < 1):
            raise self.refuse("p_value", "pool_type='lp' needs an integer of at least 1")
        if self.divisor is not None and self.pool_type != "avg":
            raise self.refuse("divisor", "only pool_type='avg' takes one")
        if self.divisor is not None and self.divisor < 1:
            raise self.refuse("divisor", "must be at least 1")
        if self.return_indices and self.pool_type != "max":
            raise self.refuse("return_indices", "only pool_type='max' has indices")
        return self._with_checked_windows()

    def _with_checked_windows(self) -> PoolingParams:
        """These parameters with one entry per kernel axis, and without those that are ignored."""
        sliding = ("kernel", "stride", "pad", "pad_end", "dilate")
        if self.output_size:
            if any(size is not None and size < 1 for size in self.output_size):
                raise self.refuse("output_size", "must be positive")
            for name in (*sliding, "global_pool"):
                if getattr(self, name):
                    raise self.refuse(name, "cannot be given together with output_size")
            return self
        if self.global_pool:
            return replace(self, kernel=(), stride=(), pad=(), pad_end=(), dilate=())
        if not 1 <= len(self.kernel) <= 3:
            raise self.refuse(
                "kernel", "must have 1, 2 or 3 entries unless global_pool or output_size is given"
            )
        if self.pooling_convention.startswith("same"):
            for name in ("pad", "pad_end"):
                if any(getattr(self, name)):
                    raise self.refuse(
                        name, f"must be 0 with pooling_convention={self.pooling_convention!r}"
                    )
            self = replace(self, pad=(), pad_end=())
        pad = self._per_axis("pad", least=0)
        checked = replace(
            self,
            kernel=self._per_axis("kernel", least=1),
            stride=self._per_axis("stride", least=1),
            dilate=self._per_axis("dilate", least=1),
            pad=pad,
            pad_end=self._per_axis("pad_end", least=0) if self.pad_end else pad,
        )
        if any(window.span > MAX_WINDOW for window in checked._sliding()):
            raise self.refuse("dilate", f"a window may span at most {MAX_WINDOW} positions")
        return checked

    def _per_axis(self, name: str, least: int) -> Shape:
        rank = len(self.kernel)
        values: Shape = getattr(self, name)[:rank] or (least,) * rank
        if len(values) < rank:
            raise self.refuse(name, f"must have {rank} entries, as kernel={self.kernel} has")
        if min(values) < least:
            raise self.refuse(name, f"every entry must be at least {least}")
        if max(values) > MAX_WINDOW:
            raise self.refuse(name, f"every entry must be at most {MAX_WINDOW}")
        return values

    @property
    def power(self) -> int | None:
        """The p of lp pooling, unless p is 1, which is a sum. Its gradient needs x and y."""
        return self.p_value if self.pool_type == "lp" and self.p_value != 1 else None

    @property
    def argmax_dtype(self) -> str | None:
        """The dtype of the argmax codes that max pooling saves for its gradient."""
        if self.pool_type != "max":
            return None
        if self.return_indices or not self.kernel:
            return "int32"
        positions = math.prod(window.span for window in self._sliding())
        return "uint8" if positions <= 256 else "int32"

    def _sliding(self) -> tuple[Sliding, ...]:
        axes = zip(self.kernel, self.stride, self.pad, self.pad_end, self.dilate, strict=True)
        return tuple(Sliding(*axis, self.pooling_convention) for axis in axes)

    def builders(self, rank: int) -> tuple[WindowBuilder, ...]:
        """The window builder of each of `rank` spatial axes."""
        if self.kernel:
            if len(self.kernel) != rank:
                raise self.refuse("kernel", f"must have one entry per spatial axis ({rank})")
            return self._sliding()
        size = self.output_size or (1,)
        if len(size) not in (1, rank):
            raise self.refuse("output_size", f"must have 1 entry or one per spatial axis ({rank})")
        return tuple(map(Adaptive, size * (rank // len(size))))

    def output_shape(self, shape: Shape) -> Shape:
        """The shape that data of `shape` pools to. Axes may be `UNKNOWN`."""
        layout = layout_of(shape, self.layout)
        spatial = layout.spatial(shape)
        if 0 in spatial:
            raise OperatorError(f"data has shape {shape}, but cannot have an empty spatial axis")
        builders = self.builders(layout.rank)
        result = layout.with_spatial(shape, list(map(self._outputs, builders, spatial)))
        check_image_sizes(layout, shape, result)
        return result

    def _outputs(self, builder: WindowBuilder, length: int) -> int:
        if length == UNKNOWN and isinstance(builder, Sliding):
            return UNKNOWN
        outputs = builder.outputs(length)
        if isinstance(builder, Sliding) and outputs < 1:
            raise self.refuse(
                "kernel",
                f"a window that spans {builder.span} does not fit an axis of length {length}, "
                f"padded to {length + builder.pad + builder.pad_end}",
            )
        if length != UNKNOWN and outputs > length + MAX_GROWTH:
            cause = "output_size" if self.output_size else "pad"
            raise self.refuse(
                "pad_end" if self.pad_end > self.pad else cause,
                f"that turns an axis of length {length} into {outputs}, and pooling may add at "
                f"most {MAX_GROWTH}",
            )
        return outputs


def check_image_sizes(layout: Layout, shape: Shape, result: Shape) -> None:
    """Kernels number the elements of an image with 32 bits."""
    if any(math.prod(layout.spatial(s)) * layout.inner(s) > INT_MAX for s in (shape, result)):
        raise OperatorError(
            f"data of shape {shape} would give shape {result}, but one image of either may hold "
            f"at most {INT_MAX} elements"
        )
