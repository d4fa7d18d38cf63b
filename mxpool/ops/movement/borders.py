"""Channels-last `Pad` and `Crop`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mxpool.core import parsing
from mxpool.core.channels_last import ChannelsLastForm, ChannelsLastParams
from mxpool.core.dtypes import DType, dtype_of
from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Shape
from mxpool.core.operator import Plan, Shapes, Signature
from mxpool.core.parameters import count, flag, one_of, parameter, sizes

_FLOATS = ("float16", "bfloat16", "float32", "float64")


def _any_real(value: object) -> float:
    return math.nan if str(value).lower() == "nan" else parsing.real(value)


@dataclass(frozen=True)
class PadParams(ChannelsLastParams):
    mode: str | None = one_of(("constant", "edge", "reflect"), "What the border is made of.")
    pad_width: tuple[int, ...] = sizes(
        "Before and after the batch, the channels and each other axis."
    )
    constant_value: float = parameter(0.0, _any_real, "double", "The border, in the mode constant.")

    def checked(self) -> PadParams:
        if self.mode is None:
            raise self.refuse("mode", "must be constant, edge or reflect")
        if self.layout and len(self.pad_width) != 2 * self.layout.rank + 4:
            raise self.refuse("pad_width", f"must have two entries for each axis of {self.layout}")
        if any(self.pad_width[:4]):
            raise self.refuse("pad_width", "its first four, for batch and channels, must be 0")
        return self

    @property
    def borders(self) -> list[tuple[int, int]]:
        return list(zip(self.pad_width[4::2], self.pad_width[5::2], strict=True))


class Pad(ChannelsLastForm[PadParams]):
    name = "Pad"
    params = PadParams
    cpu_dtypes = _FLOATS

    def signature(self, params: PadParams) -> Signature:
        return Signature()

    def shapes(self, params: PadParams, known: Shapes) -> Shapes:
        layout, lengths = params.data_layout(shape := known["data"]), []
        for length, border in zip(layout.spatial(shape), params.borders, strict=True):
            least = max(1 - sum(border), max(border) + 1 if params.mode == "reflect" else 1)
            if length != UNKNOWN and length < least:
                raise params.refuse("pad_width", f"data of shape {shape} is too small for that")
            lengths.append(length if length == UNKNOWN else length + sum(border))
        return {"output": layout.with_spatial(shape, lengths)}

    def plan(self, params: PadParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import RemapPlan
        from .remap import NOWHERE, Remap

        shape, sources = shapes["data"], []
        for length, (before, after) in zip(shape[1:], params.borders, strict=False):
            places, last = np.arange(-before, length + after), length - 1
            if params.mode == "constant":
                sources.append(np.where((places < 0) | (places > last), NOWHERE, places))
            elif params.mode == "edge":
                sources.append(np.clip(places, 0, last))
            else:
                sources.append(last - abs(last - abs(places)))
        return RemapPlan(Remap(shape, sources, _float(dtype), params.constant_value), "data")


def _float(dtype: str) -> DType:
    if dtype not in _FLOATS:
        raise OperatorError(f"data has dtype {dtype}, but must be one of {', '.join(_FLOATS)}")
    return dtype_of(dtype)


@dataclass(frozen=True)
class CropParams(ChannelsLastParams):
    num_args: int = count(1, "2 to crop to the size of a second array, and 1 to crop to h_w.")
    offset: tuple[int, ...] = sizes("The first row and column that are kept.")
    h_w: tuple[int, ...] = sizes("The result's height and width.")
    center_crop: bool = flag(False, "Keep the middle, whatever offset says.")

    def checked(self) -> CropParams:
        if str(self.layout) != "NHWC":
            raise self.refuse("layout", "must be NHWC")
        if self.num_args not in (1, 2):
            raise self.refuse("num_args", "must be 1 or 2")
        if self.num_args == 1 and (len(self.h_w) != 2 or min(self.h_w) < 1):
            raise self.refuse("h_w", "must be a height and a width")
        if self.offset and not self.center_crop and (len(self.offset) != 2 or min(self.offset) < 0):
            raise self.refuse("offset", "must be a row and a column")
        return self

    def starts(self, shape: Shape, size: Shape) -> Shape:
        spare = [length - kept for length, kept in zip(shape[1:3], size, strict=True)]
        starts = tuple(n // 2 for n in spare) if self.center_crop else self.offset or (0, 0)
        if any(not 0 <= start <= most for start, most in zip(starts, spare, strict=True)):
            raise OperatorError(f"data has shape {shape}, too small to crop {size} at {starts}")
        return starts


class Crop(ChannelsLastForm[CropParams]):
    name = "Crop"
    params = CropParams
    inputs = {"data[]": "The data, and then any array of the result's height and width."}
    cpu_dtypes = _FLOATS

    def signature(self, params: CropParams) -> Signature:
        like = ("arg1",) * (params.num_args - 1)
        return Signature(("arg0", *like), shape_only=like)

    def shapes(self, params: CropParams, known: Shapes) -> Shapes:
        layout = params.data_layout(shape := known["arg0"])
        if params.num_args == 1:
            return {"output": layout.with_spatial(shape, params.h_w)}
        like = known.get("arg1", (UNKNOWN,) * 4)
        size = params.data_layout(like).spatial(like)
        return {"output": layout.with_spatial(shape, size), "arg1": like}

    def plan(self, params: CropParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import RemapPlan
        from .remap import Remap

        shape, size = shapes["arg0"], shapes["output"][1:3]
        sources = [
            start + np.arange(n) for start, n in zip(params.starts(shape, size), size, strict=True)
        ]
        return RemapPlan(Remap(shape, sources, _float(dtype)), "arg0")
