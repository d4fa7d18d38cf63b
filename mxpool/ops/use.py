"""One use of an operator: from its definition to the shapes, dtypes and routines of a call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mxpool.core.dtypes import DTYPES
from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Shape, filled_in
from mxpool.core.operator import Operator, Plan, Shapes, Signature
from mxpool.core.routine import Pass, Routine, Space


def infer_shapes(
    operator: Operator[Any], params: Any, signature: Signature, known: Shapes
) -> dict[str, Shape]:
    """Applies the operator's rules until they tell nothing more."""
    shapes, before = dict(known), None
    if operator.keeps_rank and signature.inputs[0] not in known:
        if signature.outputs[0] not in known:
            return shapes
        shapes[signature.inputs[0]] = (UNKNOWN,) * len(known[signature.outputs[0]])
    while shapes != before:
        before = dict(shapes)
        for name, needed in operator.shapes(params, before).items():
            if (given := shapes.setdefault(name, needed)) != needed:
                shapes[name] = filled_in(given, needed)
                if shapes[name] != filled_in(needed, given):
                    raise OperatorError(f"{name} has shape {given}, but must have {needed}")
        if not any(UNKNOWN in shape for shape in before.values()):
            break  # nothing has changed that a rule could go by
    return shapes


def infer_dtypes(signature: Signature, known: Mapping[str, str]) -> dict[str, str]:
    """Of every array, or of those with a dtype of their own while no other's is known."""
    dtypes = {name: signature.dtypes.get(name, "") for name in signature.arrays}
    dtypes |= {name: known[name] for name in signature.shape_only if name in known}
    shared = next((known[name] for name in known if not dtypes[name]), "")
    dtypes = {name: dtype or shared for name, dtype in dtypes.items() if dtype or shared}
    for name, given in known.items():
        if given != dtypes[name]:
            raise OperatorError(f"{name} has dtype {given}, but must be {dtypes[name]}")
    return dtypes


@dataclass(frozen=True, eq=False)
class Use:
    operator: Operator[Any]
    params: Any
    signature: Signature
    #: Of every array.
    shapes: Shapes
    dtypes: Mapping[str, str]
    #: The device's number, or None for the CPU.
    gpu: int | None

    @classmethod
    def of(
        cls,
        operator: Operator[Any],
        params: Any,
        signature: Signature,
        shapes: Sequence[Shape],
        dtypes: Sequence[str],
        gpu: int | None,
    ) -> Use:
        """Given the inputs' shapes and dtypes."""
        all_shapes = infer_shapes(
            operator, params, signature, dict(zip(signature.inputs, shapes, strict=True))
        )
        all_dtypes = infer_dtypes(signature, dict(zip(signature.inputs, dtypes, strict=True)))
        return cls(operator, params, signature, all_shapes, all_dtypes, gpu)

    @property
    def dtype(self) -> str:
        return self.dtypes[self.signature.inputs[0]]

    @cached_property
    def plan(self) -> Plan:
        return self.operator.plan(self.params, self.shapes, self.dtype, self.gpu)

    def serving(self, pass_: Pass, differentiated: bool) -> Pass | None:
        """The pass whose routine does for this one, since each costs planning and compiling."""
        plan, hidden = self.plan, self.signature.hidden
        if pass_.is_backward or pass_ is Pass.TANGENT:
            by_mode = pass_ is Pass.TANGENT or (plan.has_train_mode and hidden)
            return None if not plan.has_gradient else pass_ if by_mode else Pass.BACKWARD
        if pass_ is Pass.TRAIN and plan.has_train_mode:
            return pass_
        records = pass_ is not Pass.INFER and hidden and differentiated and plan.has_gradient
        return Pass.RECORD if records else Pass.INFER

    def routine(
        self,
        pass_: Pass,
        format_: int = 0,
        may_add: bool = False,
        pitches: Mapping[str, int] | None = None,
        in_place: tuple[str, ...] = (),
    ) -> Routine:
        """With `may_add`, a gradient's routine honours ``grad_req='add'``.

        `pitches` and `in_place` are as a `Routine` has them.
        """
        node = self.signature
        if not pass_.is_backward and pass_ is not Pass.TANGENT:
            routine = Routine(node.inputs, node.outputs + node.hidden, pass_, format_)
            routine.pitches, routine.in_place = pitches or {}, in_place
            if not self._is_empty:
                self.plan.forward(routine)
            return routine
        given, written = node.differentiable(node.outputs), node.differentiable(node.inputs)
        if pass_ is Pass.TANGENT:
            given, written = written, given
        inputs = [*map(self._gradient_of, given), *node.saved]
        routine = Routine(inputs, list(map(self._gradient_of, written)), pass_, format_, may_add)
        if not self._is_empty:
            (self.plan.backward if pass_.is_backward else self.plan.forward)(routine)
        for name in written if self.gpu is None else ():
            self._complete(routine, name)
        return routine

    @cached_property
    def _is_empty(self) -> bool:
        return not any(math.prod(self.shapes[name]) for name in self.signature.outputs)

    def _gradient_of(self, name: str) -> str:
        return "dy" if name == self.signature.outputs[0] else f"d_{name}"

    def _complete(self, routine: Routine, name: str) -> None:
        """Do for a gradient what the plan has not: clear it if it has no effect, and add it."""
        gradient, size = routine[self._gradient_of(name)], math.prod(self.shapes[name])
        dtype = DTYPES.get(self.dtypes[name])
        if not size or not dtype or routine.uses(gradient._replace(space=Space.TOTAL)):
            return
        from .elementwise import sums  # Numba is slow to import, so not before it is needed

        if self._is_empty or name in self.signature.shape_only:
            with routine.only_for(gradient):
                sums.clear(routine, gradient, size, dtype)
        if routine.may_add:
            sums.add_to_total(routine, gradient, size, dtype)
