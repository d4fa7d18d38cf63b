"""Channels-last `Convolution` and `Deconvolution`, and their fused forms in `contrib`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from mxpool.core.errors import OperatorError
from mxpool.core.layout import Layout
from mxpool.core.operator import Operator, Plan, Shapes, Signature
from mxpool.ops.elementwise.params import FLOAT_DTYPES, fused_dtype
from mxpool.ops.norm import params as norm

from . import params as p


class Convolution(Operator[p.ConvolutionParams]):
    name = "Convolution"
    doc = ""
    params: type[p.ConvolutionParams] = p.ConvolutionParams
    inputs = {
        **Operator.inputs,
        "weight": "The filters.",
        "bias": "One per filter, unless no_bias.",
    }
    only_where: tuple[str, ...] = ("layout", *(str(Layout(rank, True)) for rank in (1, 2, 3)))
    cpu_dtypes: tuple[str, ...] = FLOAT_DTYPES
    fallback_layouts = {"data": "layout", "weight": "weight_layout"}

    def signature(self, params: p.ConvolutionParams) -> Signature:
        inputs = ("data", "weight") if params.no_bias else ("data", "weight", "bias")
        return Signature(inputs, saved=inputs)  # the bias too, for stock's GPU code

    def shapes(self, params: p.ConvolutionParams, known: Shapes) -> Shapes:
        data = known["data"]
        params.check_channels(data, known.get("weight", ()))
        shapes = {"weight": params.weight_shape(data), "bias": (params.num_filter,)}
        shapes |= norm.epilogue_shapes(params.output_shape(data), known)
        output = shapes["output"]
        return shapes | {"convolved": output, "data": params.data_shape(data, output)}

    def plan(
        self, params: p.ConvolutionParams, shapes: Shapes, dtype: str, gpu: int | None
    ) -> Plan:
        from .plans import ConvolutionPlan

        return ConvolutionPlan(params, shapes["data"], fused_dtype(dtype), None)

    def check_stock_gpu(self, params: p.ConvolutionParams, dtype: str) -> None:
        """These are the limits of MXNet's cuDNN code. Its other GPU code takes only NCHW.

        A deconvolution works out its padding for a target shape from the last two axes, and is
        called for each group on a slice of the channels, which in NHWC is not packed.
        """
        limits = {
            "layout": params.rank != 2,
            "weight_layout": not params.weight_order.channels_last,
            "cudnn_off": params.cudnn_off,
            "target_shape": getattr(params, "target_shape", ()),
            "num_group": params.transposed and params.num_group > 1,
        }
        rule = (
            "stock's GPU code, which runs it, cannot take that channels-last; a hybridized block "
            "or a bound symbol gets the transposes that it needs"
        )
        for name in filter(limits.get, limits):
            raise params.refuse(name, rule)
        if dtype not in ("float16", "float32"):
            raise OperatorError(f"data has dtype {dtype}, but {rule}")

    def stock_attributes(
        self, params: p.ConvolutionParams, given: Mapping[str, str]
    ) -> dict[str, Any]:
        unknown = ("weight_layout", *["layout"] * (params.rank == 1))
        values = {each.name: getattr(params, each.name) for each in fields(params)}
        return {k: v for k, v in values.items() if v not in (None, ()) and k not in unknown}


class Deconvolution(Convolution):
    name = "Deconvolution"
    params = p.DeconvolutionParams


class FusedConvolution(Convolution):
    name = "_contrib_FusedConvolution"
    doc = """A channels-last Convolution, BatchNorm, addition and activation in one (mxpool).

Computes ``activation(batch_norm(convolution(data)) + residual)``. Each stage is optional. That may
be the x0 of a ``formula``, as in FusedElementwise, but then there is no gradient.
"""
    params: type[p.ConvolutionParams] = p.FusedConvolutionParams
    inputs = Convolution.inputs | norm.INPUTS | dict.fromkeys(("x1", "x2"), "For the formula.")
    only_where = ()
    fallback_layouts = {}

    def signature(self, params: Any) -> Signature:
        statistics = norm.STATISTICS * params.batch_norm
        residual = ("residual",) * params.add_residual
        inputs = super().signature(params).inputs + statistics + residual + params.operands[1:]
        dtypes = norm.STATISTIC_DTYPES | params.fixed_dtypes
        if params.weight_dtype:
            dtypes |= dict.fromkeys(("weight", "bias"), params.weight_dtype)
        if not params.batch_norm and not params.keeps_nan:
            saved = ("data", "weight", *["output"] * bool(params.act_type))
            return Signature(inputs, dtypes=dtypes, saved=saved)
        hidden, moving = ("convolved", *["moments"] * params.batch_norm), statistics[2:]
        saved = ("data", "weight", *hidden, *moving, *residual * bool(params.act_type))
        return Signature(inputs, hidden=hidden, dtypes=dtypes, auxiliary=moving, saved=saved)

    def shapes(self, params: Any, known: Shapes) -> Shapes:
        if params.formula is None:
            return super().shapes(params, known)
        inner = {name: shape for name, shape in known.items() if name != "output"}
        if "x0" in known:
            inner["output"] = known["x0"]
        shapes = dict(super().shapes(params, inner))
        shapes["x0"] = shapes.pop("output")
        return {**shapes, **params.formula_shapes({**known, "x0": shapes["x0"]})}

    def plan(self, params: Any, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from mxpool.ops.elementwise.plans import formula_plan

        from .plans import ConvolutionPlan

        last = None if params.formula is None else formula_plan(params, shapes, dtype)
        return ConvolutionPlan(params, shapes["data"], fused_dtype(dtype), last)

    check_stock_gpu = Operator.check_stock_gpu


class FusedDeconvolution(FusedConvolution):
    name = "_contrib_FusedDeconvolution"
    doc = "The same as FusedConvolution, for a Deconvolution (mxpool)."
    params = p.FusedDeconvolutionParams


class FusedDense(FusedConvolution):
    name = "_contrib_FusedDense"
    doc = "The same as FusedConvolution, for a FullyConnected of a matrix (mxpool)."
    params = p.FusedDenseParams
    cpu_dtypes = ("float32",)

    def plan(self, params: Any, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        if dtype not in self.cpu_dtypes:
            raise OperatorError(f"data has dtype {dtype}, but must be float32")
        return super().plan(params, shapes, dtype, gpu)
