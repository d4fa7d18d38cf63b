"""What defines an operator. `ops/registry.py` lists the definitions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from .errors import OperatorError
from .layout import Shape
from .parameters import Parameters
from .routine import Routine

P = TypeVar("P", bound=Parameters)
Shapes = Mapping[str, Shape]
#: Of an operator whose parameter says how many it has.
MOST_OUTPUTS = 10_000


class Signature(NamedTuple):
    """An operator's arrays, which follow from its parameters alone."""

    inputs: tuple[str, ...] = ("data",)
    outputs: tuple[str, ...] = ("output",)
    #: More outputs, which only the gradient sees.
    hidden: tuple[str, ...] = ()
    #: Of the arrays that do not have the first input's.
    dtypes: Mapping[str, str] = {}
    #: The inputs of which only the shape is used. They may have any dtype, and their gradient is 0.
    shape_only: tuple[str, ...] = ()
    #: The inputs that the operator updates.
    auxiliary: tuple[str, ...] = ()
    #: The inputs and outputs that the gradient reads.
    saved: tuple[str, ...] = ()
    #: Those that stock's GPU code reads for it. A gradient is built before its device is known.
    saved_for_stock: tuple[str, ...] = ()
    #: Why the gradient has no gradient, or nothing if the plan has the pass TANGENT.
    no_second_order: str = "it has no second-order gradient"

    @property
    def arrays(self) -> tuple[str, ...]:
        return self.inputs + self.outputs + self.hidden

    def differentiable(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Those of these arrays that have a gradient."""
        floats = (name for name in names if "int" not in self.dtypes.get(name, ""))
        return tuple(name for name in floats if name not in self.auxiliary)


class Plan(ABC):
    """How an operator runs on given shapes, dtype and device. Its methods add steps to a routine.

    A routine finds its arrays by name. The gradient of an array `a` is ``d_a``, and that of the
    first output is ``dy``.
    """

    #: The memory formats that it has routines for, best first. 0 takes any array. On the CPU,
    #: another number is a oneDNN format with that many channels side by side. On a GPU, it is the
    #: alignment in bytes that every array must have.
    formats: tuple[int, ...] = (0,)
    #: Whether train mode differs from predict mode.
    has_train_mode = False
    has_gradient = True
    #: The arrays that its INFER routine can take as some channels of a wider array. That is then in
    #: `Routine.pitches`.
    sliceable: Collection[str] = ()
    #: The inputs that it copies into some channels of its output, each with the first of those.
    contained: Mapping[str, int] = {}
    #: Likewise the outputs that it copies out of its input, with None for the whole of that.
    views: Mapping[str, int | None] = {}
    #: The inputs that hold a part for each sample, if in INFER a sample's results depend on its own
    #: parts alone. Samples lie along the first axis of these and of the outputs.
    batched: Collection[str] = ()

    @abstractmethod
    def forward(self, routine: Routine) -> None:
        """INFER, RECORD, TRAIN or TANGENT, as `routine.pass_` says."""

    def backward(self, routine: Routine) -> None:
        """Needed if it `has_gradient`."""
        raise NotImplementedError


class Operator(ABC, Generic[P]):
    #: In MXNet. If stock has an operator of this name, this one takes it over.
    name: str
    doc: str
    params: type[P]
    #: Every input that it may have, with its description. A name that ends in [] is a list.
    inputs: Mapping[str, str] = {"data": "The input."}
    #: To take over only some of stock's nodes: an attribute, and the values of it that mark them.
    only_where: tuple[str, ...] = ()
    #: The name of stock's gradient operator, unless it is ``_backward`` and then this one's.
    stock_gradient = ""
    has_cuda_kernels = False
    #: Whether its first output has the rank of its first input.
    keeps_rank = True
    #: The first input's dtypes that its CPU kernels take, if not every one.
    cpu_dtypes: tuple[str, ...] = ()
    #: If stock's operator can run a channels-last node between transposes where mxpool has no
    #: kernels: each input that has spatial axes, and the attribute that gives their order. One
    #: that is not set means the same as ``layout``.
    fallback_layouts: Mapping[str, str] = {}

    def has_kernels(self, dtype: str, on_gpu: bool) -> bool:
        return self.has_cuda_kernels if on_gpu else not self.cpu_dtypes or dtype in self.cpu_dtypes

    def layout_attribute(self, name: str) -> str | None:
        """Its entry in `fallback_layouts`, for an input as the signature names it."""
        return self.fallback_layouts.get("data" if name.startswith("arg") else name)

    @abstractmethod
    def signature(self, params: P) -> Signature: ...

    @abstractmethod
    def shapes(self, params: P, known: Shapes) -> Shapes:
        """What follows, for inputs and outputs alike, from the arrays whose rank is known.

        With `keeps_rank`, the first input is among those. Lengths may be `UNKNOWN`. It is called
        until nothing changes, and a result that contradicts `known` is reported as an error.
        """

    @abstractmethod
    def plan(self, params: P, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        """`dtype` is the first input's, and `gpu` is None unless `has_cuda_kernels`."""

    def check_cuda_kernels(self, gpu: int) -> None:
        """Raise if they give wrong results there. MXNet's calls ask before they use them."""

    # The other methods are for an operator that stock has too.

    def check_stock_gpu(self, params: P, dtype: str) -> None:
        """Raise unless stock's GPU code, which runs where mxpool's cannot, gets this right."""
        raise OperatorError("it runs on the CPU only; move the data with as_in_context(mx.cpu())")

    def stock_attributes(self, params: P, given: Mapping[str, str]) -> Mapping[str, Any]:
        """Those of the nearest node that stock's parser accepts, for its GPU code and passes."""
        return {}

    def can_quantize(self, params: P, given: Mapping[str, str]) -> bool:
        """Whether stock's int8 operator gets this node right."""
        return False
