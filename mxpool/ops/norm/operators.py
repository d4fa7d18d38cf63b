"""`contrib.FusedBatchNorm`."""

from __future__ import annotations

from mxpool.core.errors import OperatorError
from mxpool.core.operator import Operator, Plan, Shapes, Signature
from mxpool.ops.elementwise.params import FLOAT_DTYPES, fused_dtype

from . import params as p


class FusedBatchNorm(Operator[p.EpilogueParams]):
    name = "_contrib_FusedBatchNorm"
    doc = """Computes ``activation(batch_norm(data) + residual)`` over the last axis (mxpool)."""
    params = p.EpilogueParams
    inputs = {**Operator.inputs, **p.INPUTS}
    cpu_dtypes = FLOAT_DTYPES

    def signature(self, params: p.EpilogueParams) -> Signature:
        residual = ("residual",) * params.add_residual
        return Signature(
            ("data", *p.STATISTICS, *residual),
            hidden=("moments",),
            dtypes=p.STATISTIC_DTYPES,
            auxiliary=p.MOVING,
            saved=("data", "moments", *p.MOVING, *residual * bool(params.act_type)),
        )

    def shapes(self, params: p.EpilogueParams, known: Shapes) -> Shapes:
        if len(known["data"]) < 2:
            raise OperatorError(f"data has shape {known['data']}, but must have at least 2 axes")
        shapes = p.epilogue_shapes(known["data"], known)
        return shapes | {"data": shapes["output"]}

    def plan(self, params: p.EpilogueParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .epilogue import NormPlan

        return NormPlan(params, shapes["data"], fused_dtype(dtype))
