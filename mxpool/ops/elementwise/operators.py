"""`contrib.FusedElementwise` and `contrib.Fork`."""

from __future__ import annotations

from mxpool.core.layout import filled_in
from mxpool.core.operator import Operator, Plan, Shapes, Signature

from . import formula as f
from .params import FLOAT_DTYPES, ForkParams, FormulaParams, fused_dtype


class FusedElementwise(Operator[FormulaParams]):
    name = "_contrib_FusedElementwise"
    doc = """Computes a formula such as ``x0 * sigmoid(x0)`` in one pass (mxpool).

The arguments of a function must have one shape, unless they are inside ``broadcast()``.
"""
    params = FormulaParams
    inputs = {"data[]": "The operands x0, x1 and x2."}
    cpu_dtypes = FLOAT_DTYPES
    keeps_rank = False

    def signature(self, params: FormulaParams) -> Signature:
        if params.formula is None:
            raise params.refuse("formula", "must be given")
        saved = tuple(f.NAMES[number] for number in sorted(f.needed_by_gradient(params.formula)))
        return Signature(params.operands, dtypes=params.fixed_dtypes, saved=saved)

    def shapes(self, params: FormulaParams, known: Shapes) -> Shapes:
        return params.formula_shapes(known)

    def plan(self, params: FormulaParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import formula_plan

        return formula_plan(params, shapes, dtype)


class Fork(Operator[ForkParams]):
    name = "_contrib_Fork"
    doc = "Gives copies of its input, and sums their gradients in float32 (mxpool)."
    params = ForkParams
    cpu_dtypes = FLOAT_DTYPES

    def signature(self, params: ForkParams) -> Signature:
        return Signature(outputs=params.names)

    def shapes(self, params: ForkParams, known: Shapes) -> Shapes:
        return dict.fromkeys(("data", *params.names), filled_in(known["data"], *known.values()))

    def plan(self, params: ForkParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import ArrayType, ForkPlan

        return ForkPlan(ArrayType(shapes["data"], fused_dtype(dtype)))
