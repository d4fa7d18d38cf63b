"""Pooling blocks, with stock's signatures, and those of `nn_maps`, in every layout.

A block that is given only stock's arguments exports a graph that stock MXNet loads.

`pool_size`, `strides`, `dilation` and `output_size` are an int or have one entry per axis.
`strides` defaults to `pool_size`. `padding` may also have a (before, after) pair per axis, or be
"same", which centres the windows. `ceil_mode` keeps a last window that sticks out of the padding.
"""

from __future__ import annotations

from typing import Any

from .nn_bases import (
    OutputSize,
    Padding,
    Size,
    _AdaptivePool,
    _AvgPool,
    _GlobalPool,
    _LpPool,
    _MaxPool,
    _MaxUnpool,
    _Pooling,
)
from .nn_maps import BilinearResize2D, PSROIPooling, ROIAlign, ROIPooling, UpSampling2D

__all__ = [
    "AdaptiveAvgPool1D",
    "AdaptiveAvgPool2D",
    "AdaptiveAvgPool3D",
    "AdaptiveMaxPool1D",
    "AdaptiveMaxPool2D",
    "AdaptiveMaxPool3D",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "BilinearResize2D",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalAvgPool3D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "GlobalMaxPool3D",
    "LpPool1D",
    "LpPool2D",
    "LpPool3D",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "MaxUnpool1D",
    "MaxUnpool2D",
    "MaxUnpool3D",
    "PSROIPooling",
    "ROIAlign",
    "ROIPooling",
    "UpSampling2D",
    "_Pooling",
]


class MaxPool1D(_MaxPool):
    """Max pooling of NCW or NWC data. Also takes `dilation` and `return_indices`."""

    rank = 1

    def __init__(
        self,
        pool_size: Size = 2,
        strides: Size | None = None,
        padding: Padding = 0,
        layout: str = "NCW",
        ceil_mode: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, ceil_mode, **kwargs)


class MaxPool2D(_MaxPool):
    """Max pooling of NCHW or NHWC data. Also takes `dilation` and `return_indices`."""

    rank = 2

    def __init__(
        self,
        pool_size: Size = (2, 2),
        strides: Size | None = None,
        padding: Padding = 0,
        layout: str = "NCHW",
        ceil_mode: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, ceil_mode, **kwargs)


class MaxPool3D(_MaxPool):
    """Max pooling of NCDHW or NDHWC data. Also takes `dilation` and `return_indices`."""

    rank = 3

    def __init__(
        self,
        pool_size: Size = (2, 2, 2),
        strides: Size | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        layout: str = "NCDHW",
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, ceil_mode, **kwargs)


class AvgPool1D(_AvgPool):
    """Average pooling of NCW or NWC data. Also takes `dilation` and `divisor`."""

    rank = 1

    def __init__(
        self,
        pool_size: Size = 2,
        strides: Size | None = None,
        padding: Padding = 0,
        layout: str = "NCW",
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            pool_size,
            strides,
            padding,
            layout,
            ceil_mode,
            count_include_pad=count_include_pad,
            **kwargs,
        )


class AvgPool2D(_AvgPool):
    """Average pooling of NCHW or NHWC data. Also takes `dilation` and `divisor`."""

    rank = 2

    def __init__(
        self,
        pool_size: Size = (2, 2),
        strides: Size | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        layout: str = "NCHW",
        count_include_pad: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            pool_size,
            strides,
            padding,
            layout,
            ceil_mode,
            count_include_pad=count_include_pad,
            **kwargs,
        )


class AvgPool3D(_AvgPool):
    """Average pooling of NCDHW or NDHWC data. Also takes `dilation` and `divisor`."""

    rank = 3

    def __init__(
        self,
        pool_size: Size = (2, 2, 2),
        strides: Size | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        layout: str = "NCDHW",
        count_include_pad: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            pool_size,
            strides,
            padding,
            layout,
            ceil_mode,
            count_include_pad=count_include_pad,
            **kwargs,
        )


class LpPool1D(_LpPool):
    """Lp pooling of NCW or NWC data. Also takes `p` (2 by default) and `dilation`."""

    rank = 1

    def __init__(
        self,
        pool_size: Size = 2,
        strides: Size | None = None,
        padding: Padding = 0,
        layout: str = "NCW",
        ceil_mode: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, ceil_mode, **kwargs)


class LpPool2D(_LpPool):
    """Lp pooling of NCHW or NHWC data. Also takes `p` (2 by default) and `dilation`."""

    rank = 2

    def __init__(
        self,
        pool_size: Size = (2, 2),
        strides: Size | None = None,
        padding: Padding = 0,
        layout: str = "NCHW",
        ceil_mode: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, ceil_mode, **kwargs)


class LpPool3D(_LpPool):
    """Lp pooling of NCDHW or NDHWC data. Also takes `p` (2 by default) and `dilation`."""

    rank = 3

    def __init__(
        self,
        pool_size: Size = (2, 2, 2),
        strides: Size | None = None,
        padding: Padding = 0,
        layout: str = "NCDHW",
        ceil_mode: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, ceil_mode, **kwargs)


class GlobalMaxPool1D(_GlobalPool):
    """The maximum of each channel of NCW or NWC data."""

    rank, pool_type = 1, "max"

    def __init__(self, layout: str = "NCW", **kwargs: Any) -> None:
        super().__init__(layout, **kwargs)


class GlobalMaxPool2D(_GlobalPool):
    """The maximum of each channel of NCHW or NHWC data."""

    rank, pool_type = 2, "max"

    def __init__(self, layout: str = "NCHW", **kwargs: Any) -> None:
        super().__init__(layout, **kwargs)


class GlobalMaxPool3D(_GlobalPool):
    """The maximum of each channel of NCDHW or NDHWC data."""

    rank, pool_type = 3, "max"

    def __init__(self, layout: str = "NCDHW", **kwargs: Any) -> None:
        super().__init__(layout, **kwargs)


class GlobalAvgPool1D(_GlobalPool):
    """The average of each channel of NCW or NWC data."""

    rank, pool_type = 1, "avg"

    def __init__(self, layout: str = "NCW", **kwargs: Any) -> None:
        super().__init__(layout, **kwargs)


class GlobalAvgPool2D(_GlobalPool):
    """The average of each channel of NCHW or NHWC data."""

    rank, pool_type = 2, "avg"

    def __init__(self, layout: str = "NCHW", **kwargs: Any) -> None:
        super().__init__(layout, **kwargs)


class GlobalAvgPool3D(_GlobalPool):
    """The average of each channel of NCDHW or NDHWC data."""

    rank, pool_type = 3, "avg"

    def __init__(self, layout: str = "NCDHW", **kwargs: Any) -> None:
        super().__init__(layout, **kwargs)


class AdaptiveMaxPool1D(_AdaptivePool):
    """Max pooling of NCW or NWC data to `output_size`. Also takes `return_indices`."""

    rank, pool_type = 1, "max"

    def __init__(self, output_size: OutputSize = 1, layout: str = "NCW", **kwargs: Any) -> None:
        super().__init__(output_size, layout, **kwargs)


class AdaptiveMaxPool2D(_AdaptivePool):
    """Max pooling of NCHW or NHWC data to `output_size`. Also takes `return_indices`."""

    rank, pool_type = 2, "max"

    def __init__(self, output_size: OutputSize = 1, layout: str = "NCHW", **kwargs: Any) -> None:
        super().__init__(output_size, layout, **kwargs)


class AdaptiveMaxPool3D(_AdaptivePool):
    """Max pooling of NCDHW or NDHWC data to `output_size`. Also takes `return_indices`."""

    rank, pool_type = 3, "max"

    def __init__(self, output_size: OutputSize = 1, layout: str = "NCDHW", **kwargs: Any) -> None:
        super().__init__(output_size, layout, **kwargs)


class AdaptiveAvgPool1D(_AdaptivePool):
    """Average pooling of NCW or NWC data to `output_size`."""

    rank, pool_type = 1, "avg"

    def __init__(self, output_size: OutputSize = 1, layout: str = "NCW", **kwargs: Any) -> None:
        super().__init__(output_size, layout, **kwargs)


class AdaptiveAvgPool2D(_AdaptivePool):
    """Average pooling of NCHW or NHWC data to `output_size`."""

    rank, pool_type = 2, "avg"

    def __init__(self, output_size: OutputSize = 1, layout: str = "NCHW", **kwargs: Any) -> None:
        super().__init__(output_size, layout, **kwargs)


class AdaptiveAvgPool3D(_AdaptivePool):
    """Average pooling of NCDHW or NDHWC data to `output_size`."""

    rank, pool_type = 3, "avg"

    def __init__(self, output_size: OutputSize = 1, layout: str = "NCDHW", **kwargs: Any) -> None:
        super().__init__(output_size, layout, **kwargs)


class MaxUnpool1D(_MaxUnpool):
    """Undoes max pooling, given NCW or NWC data and its indices. Also takes `output_size`."""

    rank = 1

    def __init__(
        self,
        pool_size: Size = 2,
        strides: Size | None = None,
        padding: Size = 0,
        layout: str = "NCW",
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, **kwargs)


class MaxUnpool2D(_MaxUnpool):
    """Undoes max pooling, given NCHW or NHWC data and its indices. Also takes `output_size`."""

    rank = 2

    def __init__(
        self,
        pool_size: Size = (2, 2),
        strides: Size | None = None,
        padding: Size = 0,
        layout: str = "NCHW",
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, **kwargs)


class MaxUnpool3D(_MaxUnpool):
    """Undoes max pooling, given NCDHW or NDHWC data and its indices. Also takes `output_size`."""

    rank = 3

    def __init__(
        self,
        pool_size: Size = (2, 2, 2),
        strides: Size | None = None,
        padding: Size = 0,
        layout: str = "NCDHW",
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, **kwargs)
