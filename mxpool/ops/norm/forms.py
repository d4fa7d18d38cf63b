"""The channels-last forms of stock's other normalizations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from mxpool.core import parsing
from mxpool.core.channels_last import ChannelsLastForm, ChannelsLastParams
from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, filled_in
from mxpool.core.operator import Plan, Shapes, Signature
from mxpool.core.parameters import count, flag, one_of, parameter, real

#: The rows of the hidden output `moments`, which has a value for each image and channel.
GROUP_MOMENTS = 4

P = TypeVar("P", bound=ChannelsLastParams)


class _Normalization(ChannelsLastForm[P]):
    cpu_dtypes = ("float32",)

    def signature(self, params: P) -> Signature:
        return Signature(saved=("data",))

    def shapes(self, params: P, known: Shapes) -> Shapes:
        params.data_layout(shape := filled_in(known["data"], known.get("output")))
        return {"data": shape, "output": shape, "moments": (GROUP_MOMENTS, shape[0], shape[-1])}

    def plan(self, params: P, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        if dtype not in self.cpu_dtypes:
            raise OperatorError(f"data has dtype {dtype}, but with a layout it must be float32")
        return self.plan_float32(params, shapes["data"])

    def plan_float32(self, params: P, shape: tuple[int, ...]) -> Plan:
        raise NotImplementedError


@dataclass(frozen=True)
class InstanceParams(ChannelsLastParams):
    eps: float = real(1e-3, "Added to the variance.")

    def groups(self, channels: int) -> int:
        return channels


class InstanceNorm(_Normalization[InstanceParams]):
    name = "InstanceNorm"
    params = InstanceParams
    inputs = {**ChannelsLastForm.inputs, "gamma": "The scales.", "beta": "The shifts."}

    def signature(self, params: InstanceParams) -> Signature:
        return Signature(tuple(self.inputs), hidden=("moments",), saved=("data", "moments"))

    def shapes(self, params: InstanceParams, known: Shapes) -> Shapes:
        shapes = super().shapes(params, known)
        return {**shapes, **dict.fromkeys(("gamma", "beta"), (params.groups(shapes["data"][-1]),))}

    def plan_float32(self, params: InstanceParams, shape: tuple[int, ...]) -> Plan:
        from .groups import GroupPlan

        return GroupPlan(shape, params.groups(shape[-1]), params.eps, centres=True)


@dataclass(frozen=True)
class GroupParams(InstanceParams):
    eps: float = real(1e-5, "Added to the variance.")
    num_groups: int = count(1, "Each has one scale and one shift.")
    output_mean_var: bool = flag(False, "Must be false.")

    def checked(self) -> GroupParams:
        if self.num_groups < 1:
            raise self.refuse("num_groups", "must be at least 1")
        if self.output_mean_var:
            raise self.refuse("output_mean_var", "that needs channels-first data")
        return self

    def groups(self, channels: int) -> int:
        if channels != UNKNOWN and channels % self.num_groups:
            raise self.refuse("num_groups", f"must divide the {channels} channels")
        return self.num_groups


class GroupNorm(InstanceNorm):
    name = "GroupNorm"
    params = GroupParams


@dataclass(frozen=True)
class L2Params(ChannelsLastParams):
    eps: float = real(1e-10, "Added to the sum of squares.")
    mode: str | None = one_of(("instance", "spatial", "channel"), "What has the norm 1.")


class L2Normalization(_Normalization[L2Params]):
    name = "L2Normalization"
    params = L2Params

    def signature(self, params: L2Params) -> Signature:
        moments = ("moments",) * (params.mode != "channel")
        return Signature(hidden=moments, saved=("data", *moments))

    def plan_float32(self, params: L2Params, shape: tuple[int, ...]) -> Plan:
        from .groups import GroupPlan
        from .neighbours import NeighbourPlan

        if params.mode == "channel":
            return NeighbourPlan(shape, None, (params.eps, 1, 0.5))
        groups = shape[-1] if params.mode == "spatial" else 1
        return GroupPlan(shape, groups, params.eps, centres=False)


@dataclass(frozen=True)
class ResponseParams(ChannelsLastParams):
    alpha: float = real(1e-4, "Multiplies the mean of the squares.")
    beta: float = real(0.75, "The power.")
    knorm: float = real(2, "Added before the power is taken.")
    nsize: int = count(0, "The channels in a window.")

    def checked(self) -> ResponseParams:
        if self.nsize < 1 or self.nsize % 2 == 0:
            raise self.refuse("nsize", "must be a positive odd number")
        return self


class LRN(_Normalization[ResponseParams]):
    name = "LRN"
    params = ResponseParams

    def plan_float32(self, params: ResponseParams, shape: tuple[int, ...]) -> Plan:
        from .neighbours import NeighbourPlan

        numbers = params.knorm, params.alpha / params.nsize, params.beta
        return NeighbourPlan(shape, min(params.nsize // 2, shape[-1]), numbers)


def _reals(value: Any) -> tuple[float, ...]:
    return tuple(map(parsing.real, parsing.entries(value)))


@dataclass(frozen=True)
class ColourParams(ChannelsLastParams):
    mean: tuple[float, ...] = parameter((0.0,), _reals, "tuple of <float>", "Subtracted.")
    std: tuple[float, ...] = parameter((1.0,), _reals, "tuple of <float>", "Divided by.")


class ImageNormalize(_Normalization[ColourParams]):
    name = "_image_normalize"
    params = ColourParams

    def signature(self, params: ColourParams) -> Signature:
        return Signature()

    def shapes(self, params: ColourParams, known: Shapes) -> Shapes:
        shapes = super().shapes(params, known)
        if (channels := shapes["data"][-1]) not in (UNKNOWN, 1, 3):
            raise OperatorError(f"data has shape {shapes['data']}, but must have 1 or 3 channels")
        for name in ("mean", "std"):
            if len(getattr(params, name)) not in (1, 3 if channels == UNKNOWN else channels):
                raise params.refuse(name, "must have one entry, or one for each channel")
        return shapes

    def plan_float32(self, params: ColourParams, shape: tuple[int, ...]) -> Plan:
        from .colours import ColourPlan

        return ColourPlan(shape, params.mean, params.std)
