"""What the bridge needs to know about a layer: an operator on any number of plain arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from ..ops.dtypes import DType
from ..ops.errors import PoolingError
from ..ops.layers.params import Parameters
from ..ops.layout import Shape
from ..ops.routine import Mode, Routine
from .operator import Argument

P = TypeVar("P", bound=Parameters)


class Signature(NamedTuple):
    """What follows from a node's attributes alone."""

    inputs: tuple[str, ...]
    #: All but the first are hidden.
    outputs: tuple[str, ...] = ("output",)
    #: The inputs that the layer updates, which have no gradient.
    auxiliary: tuple[str, ...] = ()
    #: The inputs and outputs that the gradient takes, after `dy`.
    saved: tuple[str, ...] = ()
    #: The attributes of the nearest node that stock's parser accepts.
    stand_in: Mapping[str, object] = {}

    @property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs if name not in self.auxiliary)


class Passes(NamedTuple):
    """Each adds its steps to a routine. The gradient of an input `x` is the output `d_x`."""

    forward: Callable[[Routine, Mode], None]
    backward: Callable[[Routine, Mode], None]


class Layer(ABC, Generic[P]):
    name: str
    doc: str
    params: type[P]
    #: Every input that it may have.
    inputs: tuple[Argument, ...]
    #: Those of the arrays that do not have the first input's.
    dtypes: Mapping[str, str] = {}
    #: For an operator of stock's: an attribute, and the values of it that make a node this layer's.
    takes_over: tuple[str, ...] = ()

    @abstractmethod
    def signature(self, params: P) -> Signature: ...

    @abstractmethod
    def shapes(self, params: P, known: Mapping[str, Shape]) -> Mapping[str, Shape]:
        """The shapes that follow from the arrays of known rank, which include the first input."""

    @abstractmethod
    def passes(self, params: P, shapes: Mapping[str, Shape], dtype: DType) -> Passes: ...

    def check_runs_on_gpu(self, params: P) -> None:
        raise PoolingError("it runs on the CPU only; move the data with as_in_context(mx.cpu())")
