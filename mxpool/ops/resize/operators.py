"""`contrib.BilinearResize2D` and `UpSampling`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mxpool.core import parsing
from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Layout, filled_in
from mxpool.core.operator import Plan, Shapes, Signature
from mxpool.core.parameters import count, flag, one_of, options, parameter

from .feature_maps import (
    MapOperator,
    MapParams,
    Maps,
    float_dtype,
    layout_parameter,
    require_pixels,
)

#: For each of these modes, the parity that it changes, and by how much.
PARITY_MODES = {
    "to_even_down": (1, -1),
    "to_even_up": (1, 1),
    "to_odd_down": (0, -1),
    "to_odd_up": (0, 1),
}
_MODES = ("size", "odd_scale", "like", *PARITY_MODES)


@dataclass(frozen=True)
class BilinearParams(MapParams):
    height: int = count(1, "Of the output, in mode size without scale_height.")
    width: int = count(1, "Of the output, in mode size without scale_height.")
    scale_height: float | None = parameter(None, parsing.real, "float", "For size and odd_scale.")
    scale_width: float | None = parameter(None, parsing.real, "float", "With scale_height.")
    mode: str = parameter("size", parsing.choice(_MODES), options(_MODES), "See above.")
    align_corners: bool = flag(True, "Align the corner pixels' centres, not their outer edges.")
    layout: Layout | None = layout_parameter()

    def checked(self) -> BilinearParams:
        self.require_positive("height", "width")
        for name in ("scale_height", "scale_width") * self.is_scaled:
            if not 0 < (getattr(self, name) or 0) < math.inf:
                raise self.refuse(name, "scaling needs a positive scale_height and scale_width")
        return self

    @property
    def is_scaled(self) -> bool:
        return self.mode == "odd_scale" or (self.mode == "size" and self.scale_height is not None)

    def resized(self, axis: int, length: int) -> int:
        """The output's height or width, in any mode but like."""
        if self.mode == "size" and not self.is_scaled:
            return (self.height, self.width)[axis]
        if length == UNKNOWN:
            return UNKNOWN
        if self.is_scaled:
            odd = length % 2 if self.mode == "odd_scale" else 0
            scale = np.float32((self.scale_height, self.scale_width)[axis])
            result = int(min(float(scale * np.float32(length - odd)), parsing.INT_MAX - 1)) + odd
        else:
            parity, change = PARITY_MODES[self.mode]
            result = length + change * (length % 2 == parity)
        if result < 1:
            name = ("scale_height", "scale_width")[axis] if self.is_scaled else "mode"
            raise self.refuse(name, f"that leaves nothing of an axis of length {length}")
        return result


class BilinearResize2D(MapOperator[BilinearParams]):
    name = "_contrib_BilinearResize2D"
    doc = """Resizes feature maps by bilinear interpolation (mxpool).

``mode`` says what an axis of length ``n`` becomes:

- **size**: ``height`` and ``width``, or ``floor(n * scale)`` if the scales are given
- **odd_scale**: ``floor(n * scale)`` if ``n`` is even, and ``floor((n - 1) * scale) + 1`` if not
- **like**: as long as that of ``like``
- **to_even_down**, **to_even_up**, **to_odd_down**, **to_odd_up**: ``n``, or the next such length
"""
    params = BilinearParams
    inputs = {"data": "The feature maps.", "like": "Maps of the output's size, in mode like."}
    fallback_layouts = {"data": "layout", "like": "layout"}

    def signature(self, params: BilinearParams) -> Signature:
        like = ("like",) * (params.mode == "like")
        return Signature(("data", *like), shape_only=like, no_second_order="")

    def shapes(self, params: BilinearParams, known: Shapes) -> Shapes:
        data, like, output = (params.maps(known, name) for name in ("data", "like", "output"))
        data = Maps._make((*filled_in(data[:2], output[:2]), *data[2:]))
        size = like[2:] if params.mode == "like" else map(params.resized, (0, 1), data[2:])
        found = {"data": data, "like": like, "output": Maps(*data[:2], *size)}
        return {name: params.shape(maps) for name, maps in found.items()}

    def plan(self, params: BilinearParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import ResizePlan
        from .taps import bilinear

        require_pixels(shapes, "data")
        return ResizePlan(
            params,
            shapes,
            float_dtype(dtype),
            ("data",),
            lambda source, target: bilinear(source, target, params.align_corners),
        )


@dataclass(frozen=True)
class UpSamplingParams(MapParams):
    scale: int = count(0, "How many times as high and wide as the first input the output is.")
    num_filter: int = count(0, "For bilinear, the number of channels.")
    sample_type: str | None = one_of(("nearest", "bilinear"), "See above.")
    multi_input_mode: str | None = one_of(("concat", "sum"), "For nearest. Defaults to concat.")
    num_args: int = count(1, "For nearest, how many inputs there are.")
    workspace: int = count(512, "For stock's GPU code.")
    layout: Layout | None = layout_parameter()

    def checked(self) -> UpSamplingParams:
        self.require_positive("scale", "num_args")
        if self.sample_type is None:
            raise self.refuse("sample_type", "must be nearest or bilinear")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        """Of the feature maps that it takes."""
        nearest = self.sample_type == "nearest"
        return tuple(f"arg{index}" for index in range(self.num_args)) if nearest else ("data",)

    @property
    def kernel(self) -> int:
        """The side of the deconvolution's filters. Its padding is ``scale // 2``."""
        return 2 * self.scale - self.scale % 2


class UpSampling(MapOperator[UpSamplingParams]):
    name = "UpSampling"
    doc = """Enlarges feature maps by a whole factor (mxpool).

- **nearest** repeats each pixel. Further inputs are enlarged to the same size, and concatenated
  along the channels or summed.
- **bilinear** takes the data and a weight of shape ``(channels, 1, k, k)`` in either layout, where
  ``k = 2 * scale - scale % 2``. It is a deconvolution of each channel with its own filter.
"""
    params = UpSamplingParams
    inputs = {"data[]": "The feature maps, or for bilinear the data and the weight."}

    def signature(self, params: UpSamplingParams) -> Signature:
        if params.sample_type == "nearest":
            return Signature(params.names, no_second_order="")
        return Signature(("data", "weight"), saved=("data", "weight"))

    def shapes(self, params: UpSamplingParams, known: Shapes) -> Shapes:
        inputs = {name: params.maps(known, name) for name in params.names}
        output, first = params.maps(known, "output"), inputs[params.names[0]]
        size = [n if n == UNKNOWN else n * params.scale for n in first[2:]]
        for name, maps in inputs.items():
            if any(n > 0 and m > 0 and m % n for n, m in zip(maps[2:], size, strict=True)):
                raise OperatorError(
                    f"{name} has shape {known[name]}, whose height and width must divide the "
                    f"output's {size[0]} and {size[1]}"
                )
        # The inputs and the output have one batch size and, unless concatenated, one channel count.
        agreed = 1 if len(inputs) > 1 and params.multi_input_mode != "sum" else 2
        shared = filled_in(first[:agreed], *(maps[:agreed] for maps in (*inputs.values(), output)))
        found = {name: Maps(*shared, *maps[agreed:]) for name, maps in inputs.items()}
        counts = [maps.channels for maps in found.values()]
        channels = shared[1] if agreed == 2 else UNKNOWN if UNKNOWN in counts else sum(counts)
        found["output"] = Maps(shared[0], channels, *size)
        shapes = {name: params.shape(maps) for name, maps in found.items()}
        return shapes | {"weight": (channels, 1, params.kernel, params.kernel)}

    def plan(self, params: UpSamplingParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import DeconvolutionPlan, ResizePlan
        from .taps import nearest

        for name in params.names:
            require_pixels(shapes, name)
        if params.sample_type == "nearest":
            summed = params.multi_input_mode == "sum"
            return ResizePlan(params, shapes, float_dtype(dtype), params.names, nearest, summed)
        if params.num_filter not in (0, channels := shapes["weight"][0]):
            raise params.refuse("num_filter", f"must be the number of channels, {channels}")
        return DeconvolutionPlan(params, shapes, float_dtype(dtype), params.scale)

    def check_stock_gpu(self, params: UpSamplingParams, dtype: str) -> None:
        super().check_stock_gpu(params, dtype)
        if params.sample_type == "bilinear" and params.num_filter < 1:
            raise params.refuse("num_filter", "must be the number of channels on a GPU")
