"""What resizing and region pooling share: 4-D floats in either layout, and stock's GPU code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from mxpool.core import parsing
from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.errors import OperatorError
from mxpool.core.layout import LAYOUTS, UNKNOWN, Layout, Shape
from mxpool.core.operator import Operator, Shapes
from mxpool.core.parameters import Parameters, options, parameter

FLOATS = ("float16", "bfloat16", "float32", "float64")


class Maps(NamedTuple):
    """The lengths of a batch of feature maps, whatever their layout."""

    batch: int
    channels: int
    height: int
    width: int

    @property
    def pixels(self) -> int:
        return self.height * self.width


def layout_parameter() -> Any:
    names = ("NCHW", "NHWC")
    doc = "Axis order of the feature maps and of the output. Defaults to NCHW."
    return parameter(None, lambda x: LAYOUTS[parsing.choice(names)(x)], options(names), doc)


@dataclass(frozen=True)
class MapParams(Parameters):
    """A subclass declares `layout` as its last field, after all of stock's."""

    @property
    def channels_last(self) -> bool:
        layout: Layout | None = vars(self)["layout"]
        return bool(layout and layout.channels_last)

    def maps(self, shapes: Shapes, name: str) -> Maps:
        """Of the array `name`. Lengths may be `UNKNOWN`."""
        if len(shape := shapes.get(name, (UNKNOWN,) * 4)) != 4:
            order = Layout(2, self.channels_last)
            raise OperatorError(f"{name} has shape {shape}, but must have the 4 axes {order}")
        return Maps(shape[0], shape[3], *shape[1:3]) if self.channels_last else Maps(*shape)

    def shape(self, maps: Maps) -> Shape:
        return (maps[0], *maps[2:], maps[1]) if self.channels_last else tuple(maps)

    def require_positive(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) < 1:
                raise self.refuse(name, "must be at least 1")


P = TypeVar("P", bound=MapParams)


class MapOperator(Operator[P]):
    cpu_dtypes = FLOATS
    fallback_layouts = {"data": "layout"}

    def check_stock_gpu(self, params: P, dtype: str) -> None:
        if params.channels_last:
            rule = "stock's GPU code needs transposes, which come with layout as a keyword"
            raise params.refuse("layout", rule)
        if dtype not in ("float16", "float32", "float64"):
            raise OperatorError(f"data has dtype {dtype}, which stock's GPU code does not take")

    def stock_attributes(self, params: P, given: Mapping[str, str]) -> Mapping[str, Any]:
        return {k: x for k, x in vars(params).items() if x is not None and k != "layout"}


def float_dtype(name: str) -> DType:
    if name not in FLOATS:
        raise OperatorError(f"data has dtype {name}, but must be one of {', '.join(FLOATS)}")
    return DTYPES[name]


def require_pixels(shapes: Shapes, name: str) -> None:
    if 0 in shapes[name] and 0 not in shapes["output"]:
        raise OperatorError(f"{name} has shape {shapes[name]}, so it has no pixels to read")
