"""What the bridge needs to know about an operator."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..ops.launch import Launch
from ..ops.layout import Shape
from ..ops.plan import Pass

Attributes = Mapping[str, str]
#: Name, type and description, as MXNet lists an operator's arguments.
Argument = tuple[str, str, str]


def visible(attributes: Attributes) -> dict[str, str]:
    """Without those such as __lr_mult__, which belong to MXNet."""
    return {k: v for k, v in attributes.items() if not (k.startswith("__") and k.endswith("__"))}


class Saved(enum.IntFlag):
    """The arrays of a forward pass that its gradient may take."""

    X = 1
    Y = 2
    ARGMAX = 4


class Description(NamedTuple):
    """What follows from a node's attributes alone."""

    outputs: tuple[str, ...] = ("output",)
    visible_outputs: int = 1
    argmax_dtype: str = "int32"
    needed: Saved = Saved(0)
    #: Saved for stock's GPU code as well. A gradient is built before its device is known.
    needed_by_stock: Saved = Saved(0)
    quantizable: bool = False
    twice_differentiable: bool = False
    #: The attributes of the nearest node that stock's parser accepts.
    stand_in: Mapping[str, object] = {}


class Use(NamedTuple):
    """One use of a node."""

    shapes: list[Shape]
    dtypes: list[str]
    #: The device's number, or None for the CPU.
    gpu: int | None
    passes: set[Pass]


class Operator(ABC):
    name: str
    backward_name: str
    doc: str
    inputs: tuple[Argument, ...]
    parameters: tuple[Argument, ...]

    @abstractmethod
    def describe(self, attributes: Attributes) -> Description: ...

    @abstractmethod
    def output_shape(self, attributes: Attributes, shapes: list[Shape]) -> Shape: ...

    @abstractmethod
    def launches(self, attributes: Attributes, use: Use) -> Iterator[tuple[Pass, int, Launch]]:
        """Each with its pass and the format that it needs (0 for none), best first.

        On the CPU that is a oneDNN format's `inner`, and on a GPU the alignment of every array.
        """
