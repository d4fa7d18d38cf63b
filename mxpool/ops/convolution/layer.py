"""A 2-D convolution as the methods see it, and what a method is."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mxpool.core.dtypes import DType
from mxpool.core.layout import Shape
from mxpool.core.routine import Array, Routine

from . import zones
from .packing import Packing, Weights
from .tail import Map, Tail

_LARGE_BYTES = 2 << 20


class Window(NamedTuple):
    """Along one axis."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0


@dataclass(frozen=True)
class Layer:
    """A convolution, or with `transposed` a deconvolution, between two 4-D shapes."""

    source: Shape
    result: Shape
    windows: tuple[Window, ...]
    transposed: bool
    dtype: DType
    weights: Weights

    @cached_property
    def reversed(self) -> Layer:
        """The one that gives its data's gradient."""
        ends = self.result, self.source
        return Layer(*ends, self.windows, not self.transposed, self.dtype, self.weights.swapped)

    @cached_property
    def axes(self) -> list[zones.AxisZones]:
        triples = zip(self.source[1:-1], self.result[1:-1], self.windows, strict=True)
        return [zones.axis(m, n, *window, self.transposed) for m, n, window in triples]

    @property
    def positions(self) -> int:
        return math.prod(self.result[:-1])

    @property
    def traffic(self) -> int:
        """The bytes of both feature maps."""
        return (math.prod(self.source) + math.prod(self.result)) * self.dtype.itemsize

    @property
    def is_large(self) -> bool:
        """Whether they overflow the cores' own caches."""
        return self.traffic > _LARGE_BYTES


class Method(ABC):
    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    @property
    @abstractmethod
    def packing(self) -> Packing:
        """How `convolve` takes the weights."""

    @abstractmethod
    def convolves(self) -> bool:
        """Whether it can, and is quicker than the methods after it."""

    @abstractmethod
    def convolve(
        self, routine: Routine, x: Map, *arrays: Array, bias: DType | None, tail: Tail
    ) -> None:
        """`arrays` are the packed weights, and the bias, whose dtype is `bias`."""

    @abstractmethod
    def correlates(self) -> bool:
        """As `convolves`, for the weights' gradient. It is never asked of a transposed layer."""

    @abstractmethod
    def correlate(self, routine: Routine, x: Array, dy: Array, d_weight: Array) -> None: ...
