"""`contrib.ConcatChannels` and `contrib.MoveChannels`."""

from __future__ import annotations

from dataclasses import dataclass

from mxpool.core.dtypes import itemsize_of
from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, filled_in
from mxpool.core.operator import Operator, Plan, Shapes, Signature
from mxpool.core.parameters import Parameters, count, one_of


@dataclass(frozen=True)
class ConcatParams(Parameters):
    num_args: int = count(0, "How many arrays there are.")

    def checked(self) -> ConcatParams:
        if self.num_args < 1:
            raise self.refuse("num_args", "must be the number of arrays, at least 1")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"arg{index}" for index in range(self.num_args))


class ConcatChannels(Operator[ConcatParams]):
    name = "_contrib_ConcatChannels"
    doc = "Joins arrays along their last axis (mxpool)."
    params = ConcatParams
    inputs = {"data[]": "The arrays."}

    def signature(self, params: ConcatParams) -> Signature:
        return Signature(params.names)

    def shapes(self, params: ConcatParams, known: Shapes) -> Shapes:
        if not all(known.values()):
            raise OperatorError("an array has no axes, so it has no last one")
        positions = filled_in(known["arg0"], *known.values())[:-1]
        *channels, total = (known.get(name, (UNKNOWN,))[-1] for name in (*params.names, "output"))
        found = sum(count for count in channels if count != UNKNOWN)
        if UNKNOWN not in channels:
            total = found
        elif channels.count(UNKNOWN) == 1 and total >= found:
            channels[channels.index(UNKNOWN)] = total - found
        lasts = zip((*params.names, "output"), (*channels, total), strict=True)
        return {name: (*positions, count) for name, count in lasts}

    def plan(self, params: ConcatParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import ConcatPlan

        return ConcatPlan({name: shapes[name] for name in params.names}, itemsize_of(dtype))


@dataclass(frozen=True)
class MoveParams(Parameters):
    to: str | None = one_of(("first", "last"), "Where the channels go.")

    def checked(self) -> MoveParams:
        if self.to is None:
            raise self.refuse("to", "must be first or last")
        return self

    @property
    def cut(self) -> int:
        """The axes from 1 up to this one change places with the rest."""
        return 2 if self.to == "last" else -1


class MoveChannels(Operator[MoveParams]):
    name = "_contrib_MoveChannels"
    doc = "Transposes between channels-first and channels-last (mxpool)."
    params = MoveParams

    def signature(self, params: MoveParams) -> Signature:
        return Signature(no_second_order="")

    def shapes(self, params: MoveParams, known: Shapes) -> Shapes:
        if len(shape := known["data"]) < 3:
            raise OperatorError(f"data has shape {shape}, but must have at least 3 axes")
        cut, back = params.cut, 1 - params.cut
        moved = filled_in((shape[0], *shape[cut:], *shape[1:cut]), known.get("output"))
        return {"output": moved, "data": (moved[0], *moved[back:], *moved[1:back])}

    def plan(self, params: MoveParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import TransposePlan

        return TransposePlan(shapes["data"], params.cut, itemsize_of(dtype))
