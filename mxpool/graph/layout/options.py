"""The layouts that a user asks for, for a graph's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mxpool.core.dtypes import dtype_name
from mxpool.core.layout import LAYOUTS, Layout
from mxpool.ops.elementwise.params import FLOAT_DTYPES

from ..errors import GraphError
from . import axes as ax
from .axes import Order

#: One choice for all the images, or one for each tensor by position, or for some by name.
Choices = str | Sequence[str] | Mapping[str, str]

SIDES = {"channels_last": True, "channels_first": False}
CHOICES = (*SIDES, "unchanged", *LAYOUTS)
#: On a convolution whose model was given a dtype to compute in.
COMPUTES_IN = "__computes_in__"


def compute_dtype(given: Any) -> str:
    """The name of a `dtype` option."""
    with suppress(TypeError):  # which NumPy raises for what is no dtype
        if (name := dtype_name(given)) in FLOAT_DTYPES:
            return name
    raise GraphError(f"dtype is {given!r}, but must be {' or '.join(FLOAT_DTYPES)}")


@dataclass(frozen=True)
class Goal:
    """Where the channels go inside the graph, and at its ends."""

    last: bool
    input_layout: Choices
    output_layout: Choices
    #: What its convolutions are to compute in, whatever `accelerate()` has been told.
    dtype: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", compute_dtype(self.dtype))
        for option in ("input_layout", "output_layout"):
            given = getattr(self, option)
            listed = given if isinstance(given, list | tuple) else [given]
            for choice in given.values() if isinstance(given, Mapping) else listed:
                if choice not in CHOICES:
                    raise GraphError(f"{option} is {choice!r}, but must be {', '.join(CHOICES)}")

    def decides(self, name: str) -> bool:
        """Whether the user has said what this input is, rather than what images are."""
        given = self.input_layout
        return name in given if isinstance(given, Mapping) else given not in tuple(SIDES)

    def arrange(
        self, option: str, names: Sequence[str], axes: Sequence[str]
    ) -> list[tuple[str, Order]]:
        """The axes of each input or output, and the order that is asked of it."""
        arranged: list[tuple[str, Order]] = []
        for name, each, choice in zip(names, axes, self._spread(option, names, axes), strict=True):
            if choice == "unchanged":
                arranged.append((each, ()))
                continue
            rank = LAYOUTS[choice].rank + 2 if choice in LAYOUTS else len(each)
            if not rank:
                raise GraphError(
                    f"{option} of {name!r} is {choice}, but its rank is not known; give a layout "
                    "such as NHWC"
                )
            if not 3 <= rank <= 5 or len(each) not in (0, rank):
                raise GraphError(f"{option} of {name!r} is {choice}, but it has {len(each)} axes")
            # What is not known to be an image is taken to be in the layout that is being left.
            old = ax.layout_of(each) or Layout(rank - 2, not self.last)
            last = SIDES[choice] if choice in SIDES else LAYOUTS[choice].channels_last
            each = each if ax.layout_of(each) else ax.of_layout(old)
            arranged.append((each, ax.moving_channels(old, last)))
        return arranged

    def _spread(self, option: str, names: Sequence[str], axes: Sequence[str]) -> Sequence[str]:
        given: Choices = getattr(self, option)
        images = [ax.layout_of(each) is not None for each in axes]
        if isinstance(given, str):
            if given in LAYOUTS and not any(images):
                images = [len(each) in (0, len(given)) for each in axes]
            return [given if is_image else "unchanged" for is_image in images]
        if isinstance(given, Mapping):
            for name in given.keys() - set(names):
                raise GraphError(f"{option} names {name!r}, but there are only {', '.join(names)}")
            side = "channels_last" if self.last else "channels_first"
            pairs = zip(names, images, strict=True)
            return [given.get(name, side if is_image else "unchanged") for name, is_image in pairs]
        if len(given) != len(names):
            raise GraphError(f"{option} has {len(given)} entries, for {', '.join(names)}")
        return given
