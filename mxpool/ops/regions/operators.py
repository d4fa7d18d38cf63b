"""`ROIPooling`, `contrib.ROIAlign` and `contrib.PSROIPooling`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeVar

from mxpool.core import parsing
from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Layout, Shape, filled_in
from mxpool.core.operator import Plan, Shapes, Signature
from mxpool.core.parameters import count, flag, parameter, sizes
from mxpool.ops.resize.feature_maps import (
    MapOperator,
    MapParams,
    Maps,
    float_dtype,
    layout_parameter,
    require_pixels,
)

#: The most points at which ROIAlign samples one side of a box.
MOST_SAMPLES = 2**20


def _spatial_scale() -> Any:
    doc = "The feature maps' size over the image's, which the boxes are in: from 0 to 1."
    return parameter(None, parsing.real, "float", doc)


@dataclass(frozen=True)
class RegionParams(MapParams):
    """A subclass declares `pooled_size` and `spatial_scale`, in stock's order."""

    def checked(self: P) -> P:
        if len(self.bins) != 2 or min(self.bins) < 1:
            raise self.refuse("pooled_size", "must give a positive height and width")
        if vars(self)["spatial_scale"] is None or not 0 <= self.scale <= 1:
            raise self.refuse("spatial_scale", "must be from 0 to 1")
        return self

    @property
    def bins(self) -> Shape:
        return tuple(vars(self)["pooled_size"])

    @property
    def scale(self) -> float:
        return float(vars(self)["spatial_scale"])

    @property
    def groups(self) -> Shape:
        """A box is cut into this grid too, and each part of it has input channels of its own."""
        return (1, 1)

    def output_channels(self, channels: int) -> int:
        groups = math.prod(self.groups)
        if channels != UNKNOWN and channels % groups:
            raise self.refuse("pooled_size", f"its area must divide the {channels} channels")
        return channels // groups  # which leaves UNKNOWN as it is


P = TypeVar("P", bound=RegionParams)


class _RegionPooling(MapOperator[P]):
    inputs = {
        "data": "The feature maps.",
        "rois": "The boxes, as rows of (batch index, x1, y1, x2, y2).",
    }

    def signature(self, params: P) -> Signature:
        return Signature(("data", "rois"), saved=("rois",), no_second_order="")

    def shapes(self, params: P, known: Shapes) -> Shapes:
        if len(rois := known.get("rois", (UNKNOWN, 5))) != 2 or rois[1] not in (5, UNKNOWN):
            raise OperatorError(
                f"rois has shape {rois}, but must have a row (batch index, x1, y1, x2, y2) per box"
            )
        (boxes,) = filled_in(rois[:1], params.maps(known, "output")[:1])
        channels = params.output_channels(params.maps(known, "data").channels)
        output = params.shape(Maps(boxes, channels, *params.bins))
        return {"rois": (boxes, 5), "output": output, "maxidx": output}

    def plan(self, params: P, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import RegionPlan

        require_pixels(shapes, "data")
        return RegionPlan(params, shapes, float_dtype(dtype))


@dataclass(frozen=True)
class PoolingParams(RegionParams):
    pooled_size: Shape = sizes("The output's (height, width).")
    spatial_scale: float | None = _spatial_scale()
    layout: Layout | None = layout_parameter()


class ROIPooling(_RegionPooling[PoolingParams]):
    name = "ROIPooling"
    doc = """Takes the maximum of each bin of each box (mxpool).

A box's corners are scaled and rounded to pixels, and both belong to it. An inverted box is one
pixel. A bin outside the maps is 0, and so is a box whose batch index is out of range.
"""
    params = PoolingParams

    def signature(self, params: PoolingParams) -> Signature:
        """`maxidx` is where each maximum is, or -1."""
        hidden = ("maxidx",)
        return Signature(
            ("data", "rois"), hidden=hidden, dtypes={"maxidx": "int32"}, saved=("rois", *hidden)
        )


@dataclass(frozen=True)
class AlignParams(RegionParams):
    pooled_size: Shape = sizes("The output's (height, width).")
    spatial_scale: float | None = _spatial_scale()
    sample_ratio: int = count(-1, "Samples along each side of a bin. Below 1, one for each pixel.")
    position_sensitive: bool = flag(False, "Give each bin channels of its own, as in R-FCN.")
    aligned: bool = flag(False, "Shift by half a pixel, and let a box be smaller than one.")
    layout: Layout | None = layout_parameter()

    def checked(self) -> AlignParams:
        if self.sample_ratio * max(super().checked().bins) > MOST_SAMPLES:
            raise self.refuse("sample_ratio", f"a side may have at most {MOST_SAMPLES} samples")
        return self

    @property
    def groups(self) -> Shape:
        return self.bins if self.position_sensitive else (1, 1)


class ROIAlign(_RegionPooling[AlignParams]):
    name = "_contrib_ROIAlign"
    doc = """Averages bilinear samples in each bin of each box (mxpool).

Nothing is rounded. A sample more than a pixel outside the maps is 0, and so is a box whose batch
index is negative.
"""
    params = AlignParams
    stock_gradient = "_backward_ROIAlign"


@dataclass(frozen=True)
class PositionSensitiveParams(RegionParams):
    spatial_scale: float | None = _spatial_scale()
    output_dim: int = count(0, "Output channels.")
    pooled_size: int = count(0, "The output's height and width.")
    group_size: int = count(0, "The side of the grid of groups. Defaults to pooled_size.")
    layout: Layout | None = layout_parameter()

    def checked(self) -> PositionSensitiveParams:
        self.require_positive("output_dim", *["group_size"] * (self.group_size != 0))
        return super().checked()

    @property
    def bins(self) -> Shape:
        return (self.pooled_size,) * 2

    @property
    def groups(self) -> Shape:
        return (self.group_size or self.pooled_size,) * 2

    def output_channels(self, channels: int) -> int:
        if UNKNOWN != channels < (needed := self.output_dim * math.prod(self.groups)):
            rule = f"with {self.groups} groups that needs {needed} channels; data has {channels}"
            raise self.refuse("output_dim", rule)
        return self.output_dim


class PSROIPooling(_RegionPooling[PositionSensitiveParams]):
    name = "_contrib_PSROIPooling"
    doc = """Averages each bin of each box over channels of its own, as in R-FCN (mxpool).

A box's corners are rounded and then scaled, and both belong to it. For output channel ``c``, a bin
in group ``(i, j)`` reads channel ``(c * group_size + i) * group_size + j``.
"""
    params = PositionSensitiveParams
    stock_gradient = "_backward__contrib_PSROIPooling"
