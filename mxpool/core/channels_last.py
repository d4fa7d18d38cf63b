"""What the channels-last forms of stock's channels-first operators have in common."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from .layout import LAYOUTS, Layout, Shape, layout_of
from .operator import Operator
from .parameters import Parameters, layout_parameter


@dataclass(frozen=True)
class ChannelsLastParams(Parameters):
    layout: Layout | None = layout_parameter()

    def data_layout(self, shape: Shape) -> Layout:
        return layout_of(shape, self.layout)


P = TypeVar("P", bound=ChannelsLastParams)


class ChannelsLastForm(Operator[P]):
    """Takes the nodes that have a channels-last `layout`, an attribute that stock's lacks.

    The other attributes are stock's, and mean what they do on the same data with channels first.
    """

    doc = ""
    only_where = ("layout", *(name for name, each in LAYOUTS.items() if each.channels_last))
    fallback_layouts = {"data": "layout"}

    def stock_attributes(self, params: P, given: Mapping[str, str]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name != "layout"}
