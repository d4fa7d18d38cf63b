"""Stock's operators that only reshape or cut an array, as members of a subgraph.

There they usually cost nothing, since their results can lie inside their input. Anywhere else they
stay stock's.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, TypeVar

from mxpool.core.dtypes import itemsize_of
from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Shape, filled_in
from mxpool.core.operator import Operator, Plan, Shapes, Signature
from mxpool.core.parameters import Parameters, count, flag, sizes
from mxpool.core.parsing import INT_MAX

P = TypeVar("P", bound=Parameters)


class View(Operator[P]):
    doc = ""
    keeps_rank = False

    def takes(self, params: P, rank: int) -> bool:
        """Whether it can stand for stock's node, on data of this rank."""
        return True

    def signature(self, params: P) -> Signature:
        return Signature()

    def shapes(self, params: P, known: Shapes) -> Shapes:
        if (data := known.get("data")) is None:
            return {}
        for output in filter(None, map(known.get, self.signature(params).outputs)):
            if UNKNOWN in data and UNKNOWN not in output:
                data = self.completed(data, output)
        return {"data": data, **self.results(params, data)}

    @abstractmethod
    def completed(self, data: Shape, output: Shape) -> Shape:
        """`data`, with unknown lengths that follow from an output's, such as a state's batch."""

    @abstractmethod
    def results(self, params: P, data: Shape) -> Shapes: ...


class _Reshaping(View[P]):
    def completed(self, data: Shape, output: Shape) -> Shape:
        if data.count(UNKNOWN) > 1 or 0 in data:
            return data
        return filled_in(data, (math.prod(output) // -math.prod(data),) * len(data))

    def keeps_samples(self, params: P) -> bool:
        """Whether the same parameters serve for any number of samples."""
        return True

    def plan(self, params: P, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .view_plans import ReshapePlan

        return ReshapePlan(
            math.prod(shapes["data"]) * itemsize_of(dtype), self.keeps_samples(params)
        )


@dataclass(frozen=True)
class ReshapeParams(Parameters):
    shape: Shape = sizes("Lengths, and stock's codes from 0 to -4.")
    reverse: bool = flag(False, "Read the codes from the last axis back.")


def _product(lengths: Shape) -> int:
    return UNKNOWN if UNKNOWN in lengths else math.prod(lengths)


def _decoded(codes: Shape, data: Shape) -> list[int]:
    """With -1 still in the place of a length that the size decides."""
    lengths: list[int] = []
    left, axis = iter(codes), 0
    for code in left:
        if code == -2:
            found = data[axis:]
        elif code == -3:
            found = (_product(data[axis : axis + 2]),)
        elif code == -4 and data[axis] == UNKNOWN:
            found = (next(left), next(left))
        elif code == -4:
            a, b = next(left), next(left)
            found = (data[axis] // b if a == -1 else a, data[axis] // a if b == -1 else b)
            if math.prod(found) != data[axis]:
                raise OperatorError(f"a length of {data[axis]} cannot be split into {a} and {b}")
        else:
            found = (code or data[axis],)
        lengths += found
        axis += {-2: len(found), -3: 2}.get(code, 1)
    return lengths


class Reshape(_Reshaping[ReshapeParams]):
    name, params = "Reshape", ReshapeParams

    def takes(self, params: ReshapeParams, rank: int) -> bool:
        return bool(params.shape)

    def keeps_samples(self, params: ReshapeParams) -> bool:
        return params.shape[0] in (0, -1) and not params.reverse

    def results(self, params: ReshapeParams, data: Shape) -> Shapes:
        step, size = -1 if params.reverse else 1, math.prod(data)
        lengths = _decoded(params.shape[::step], data[::step])[::step]
        if UNKNOWN in data:
            return {"output": tuple(lengths)}
        rest = size // max(abs(math.prod(lengths)), 1)
        if math.prod(shape := tuple(rest if each == -1 else each for each in lengths)) != size:
            raise OperatorError(
                f"data has shape {data}, which cannot be reshaped to {params.shape}"
            )
        return {"output": shape}


class Flatten(_Reshaping[Parameters]):
    name, params = "Flatten", Parameters

    def results(self, params: Parameters, data: Shape) -> Shapes:
        return {"output": (data[0], _product(data[1:]))}


@dataclass(frozen=True)
class AxisParams(Parameters):
    axis: int = count(1, "Where it acts.")


class ExpandDims(_Reshaping[AxisParams]):
    name, params = "expand_dims", AxisParams

    def results(self, params: AxisParams, data: Shape) -> Shapes:
        axis = params.axis % (len(data) + 1)
        return {"output": (*data[:axis], 1, *data[axis:])}


@dataclass(frozen=True)
class SliceParams(AxisParams):
    begin: int = count(0, "The first position.")
    end: int = count(INT_MAX, "The position after the last.")


class SliceAxis(View[SliceParams]):
    """Along the last axis."""

    name, params = "slice_axis", SliceParams

    def takes(self, params: SliceParams, rank: int) -> bool:
        return rank > 1 and params.axis in (-1, rank - 1)

    def completed(self, data: Shape, output: Shape) -> Shape:
        return (*filled_in(data, output)[:-1], data[-1])

    def _part(self, params: SliceParams, channels: int) -> range:
        part = range(channels)[params.begin : params.end]
        if not part or params.begin < -channels or channels < params.end < INT_MAX:
            raise params.refuse("end", f"with begin={params.begin} that is no part of {channels}")
        return part

    def results(self, params: SliceParams, data: Shape) -> Shapes:
        return (
            {}
            if data[-1] == UNKNOWN
            else {"output": (*data[:-1], len(self._part(params, data[-1])))}
        )

    def plan(self, params: SliceParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from ..movement.plans import CutPlan

        parts = {"output": self._part(params, shapes["data"][-1])}
        return CutPlan(shapes["data"], parts, itemsize_of(dtype))


VIEWS: dict[str, View[Any]] = {
    each.name: each for each in (Reshape(), Flatten(), ExpandDims(), SliceAxis())
}
