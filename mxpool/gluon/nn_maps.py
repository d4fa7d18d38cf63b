"""Blocks for region pooling and resizing. A channels-first one exports a graph that stock loads."""

from __future__ import annotations

from numbers import Real
from typing import Any, ClassVar

import mxnet as mx

from mxpool.core.errors import OperatorError
from mxpool.core.operator import Operator
from mxpool.ops.regions import operators as regions
from mxpool.ops.resize import operators as resize

from .nn_bases import Size, per_axis


class _MapBlock(mx.gluon.HybridBlock):
    """Calls the operator with `_kwargs`, which are checked when the block is made."""

    operator: ClassVar[type[Operator[Any]]]

    def __init__(self, attributes: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._kwargs = {name: value for name, value in attributes.items() if value is not None}
        self._parsed = self.operator.params.parse(self._kwargs)

    def hybrid_forward(self, F: Any, x: Any, *others: Any, **weights: Any) -> Any:
        name = self.operator.name.removeprefix("_contrib_")
        function = getattr(F if name == self.operator.name else F.contrib, name)
        inputs = (each.as_nd_ndarray() for each in (x, *others, *weights.values()))
        result = function(*inputs, name="fwd", **self._kwargs)
        is_numpy = isinstance(x, mx.np.ndarray | mx.sym.np._Symbol)
        return result.as_np_ndarray() if is_numpy else result

    def __repr__(self) -> str:
        settings = (f"{name}={value}" for name, value in self._kwargs.items())
        return f"{type(self).__name__}({', '.join(settings)})"


class ROIPooling(_MapBlock):
    """``block(x, rois)`` takes the maximum of each bin of each box."""

    operator = regions.ROIPooling

    def __init__(
        self, pooled_size: Size, spatial_scale: float, layout: str = "NCHW", **kwargs: Any
    ) -> None:
        size = per_axis("pooled_size", pooled_size, 2)
        attributes = {"pooled_size": size, "spatial_scale": spatial_scale, "layout": layout}
        super().__init__(attributes, **kwargs)


class ROIAlign(_MapBlock):
    """``block(x, rois)`` averages bilinear samples in each bin of each box."""

    operator = regions.ROIAlign

    def __init__(
        self,
        pooled_size: Size,
        spatial_scale: float,
        sample_ratio: int = -1,
        position_sensitive: bool = False,
        aligned: bool = False,
        layout: str = "NCHW",
        **kwargs: Any,
    ) -> None:
        attributes = {
            "pooled_size": per_axis("pooled_size", pooled_size, 2),
            "spatial_scale": spatial_scale,
            "sample_ratio": sample_ratio,
            "position_sensitive": position_sensitive,
            "aligned": aligned,
            "layout": layout,
        }
        super().__init__(attributes, **kwargs)


class PSROIPooling(_MapBlock):
    """``block(x, rois)`` averages each bin of each box over channels of its own."""

    operator = regions.PSROIPooling

    def __init__(
        self,
        pooled_size: int,
        spatial_scale: float,
        output_dim: int,
        group_size: int | None = None,
        layout: str = "NCHW",
        **kwargs: Any,
    ) -> None:
        attributes = {
            "pooled_size": pooled_size,
            "spatial_scale": spatial_scale,
            "output_dim": output_dim,
            "group_size": group_size,
            "layout": layout,
        }
        super().__init__(attributes, **kwargs)


class BilinearResize2D(_MapBlock):
    """Resizes to `size`, by `scale`, or as `mode` says. In mode like it is ``block(x, like)``."""

    operator = resize.BilinearResize2D

    def __init__(
        self,
        size: Size | None = None,
        scale: float | tuple[float, float] | None = None,
        mode: str = "size",
        align_corners: bool = True,
        layout: str = "NCHW",
        **kwargs: Any,
    ) -> None:
        given = {name for name, value in (("size", size), ("scale", scale)) if value is not None}
        takes = {"size": ("size", "scale"), "odd_scale": ("scale",)}.get(mode, ())
        if len(given) != bool(takes) or given.difference(takes):
            raise OperatorError(f"mode {mode!r} takes {' or '.join(takes) or 'no size or scale'}")
        attributes = {"mode": mode, "align_corners": align_corners, "layout": layout}
        if size is not None:
            attributes["height"], attributes["width"] = per_axis("size", size, 2)
        if scale is not None:
            scales = per_axis("scale", scale, 2, Real)
            attributes["scale_height"], attributes["scale_width"] = scales
        super().__init__(attributes, **kwargs)


class UpSampling2D(_MapBlock):
    """Enlarges by a whole `scale`.

    With ``sample_type="nearest"``, further inputs are enlarged to the same size, and joined as
    `multi_input_mode` says. "bilinear" needs `channels`, and has a trainable filter for each, which
    starts as bilinear interpolation.
    """

    operator = resize.UpSampling

    def __init__(
        self,
        scale: int = 2,
        sample_type: str = "nearest",
        multi_input_mode: str | None = None,
        channels: int | None = None,
        layout: str = "NCHW",
        **kwargs: Any,
    ) -> None:
        attributes = {
            "scale": scale,
            "sample_type": sample_type,
            "multi_input_mode": multi_input_mode,
            "num_filter": channels,
            "layout": layout,
        }
        super().__init__(attributes, **kwargs)
        if sample_type == "bilinear":
            if not channels or channels < 1:
                raise OperatorError(f"channels is {channels}, but bilinear needs their number")
            shape = (channels, 1, self._parsed.kernel, self._parsed.kernel)
            with self.name_scope():
                self.weight = self.params.get("weight", shape=shape, init=mx.init.Bilinear())
