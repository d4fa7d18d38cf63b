"""`contrib.FusedBatchNorm` and `contrib.FusedSoftmax`."""

from __future__ import annotations

from mxpool.core.errors import OperatorError
from mxpool.core.layout import filled_in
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


class FusedSoftmax(Operator[p.SoftmaxParams]):
    name = "_contrib_FusedSoftmax"
    doc = "A softmax that can be part of a subgraph. It has no gradient (mxpool)."
    params = p.SoftmaxParams
    cpu_dtypes = ("float32",)

    def signature(self, params: p.SoftmaxParams) -> Signature:
        return Signature()

    def shapes(self, params: p.SoftmaxParams, known: Shapes) -> Shapes:
        if not -len(shape := known["data"]) <= params.axis < len(shape):
            raise params.refuse("axis", f"must be one of data {shape}")
        return dict.fromkeys(("data", "output"), filled_in(shape, known.get("output")))

    def plan(self, params: p.SoftmaxParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .softmax import SoftmaxPlan

        if dtype not in self.cpu_dtypes:
            raise OperatorError(f"data has dtype {dtype}, but must be float32")
        return SoftmaxPlan(shapes["data"], params.axis % len(shapes["data"]))
