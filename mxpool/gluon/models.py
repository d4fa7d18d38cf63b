"""The layout of a whole model, be it a block or a symbol."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from mxpool.graph.layout.options import Choices, Goal
from mxpool.graph.layout.report import LayoutReport, report
from mxpool.graph.layout.rewrite import rewrite

from .converted import convert, graph_of


def _is_symbol(model: Any) -> bool:
    if not isinstance(model, mx.sym.Symbol | mx.gluon.HybridBlock):
        raise TypeError(
            f"the model is a {type(model).__name__}, but must be a HybridBlock or a Symbol, since "
            "it is its graph that has a layout"
        )
    return isinstance(model, mx.sym.Symbol)


def _converted(model: Any, goal: Goal) -> Any:
    return rewrite(model, goal).symbol if _is_symbol(model) else convert(model, goal)


def to_channels_last(
    model: Any,
    *,
    input_layout: Choices = "channels_last",
    output_layout: Choices = "channels_last",
    dtype: Any = None,
) -> Any:
    """A HybridBlock or a Symbol that computes what `model` does, with its channels last.

    Parameters keep their names, shapes and values, and a block shares them with `model`, which is
    not changed.

    `input_layout` and `output_layout` say what the result takes and gives. ``"channels_last"``,
    ``"channels_first"``, ``"unchanged"`` or a layout such as ``"NHWC"`` applies to every tensor
    that the model treats as an image. A list has a choice for each tensor, and a dict for some.

    With ``dtype="bfloat16"`` the compiled model's convolutions compute in that on the CPU, where it
    is quicker. Its inputs, outputs and parameters stay float32. The default follows `accelerate()`.
    """
    return _converted(model, Goal(True, input_layout, output_layout, dtype=dtype))


def to_channels_first(
    model: Any,
    *,
    input_layout: Choices = "channels_first",
    output_layout: Choices = "channels_first",
) -> Any:
    """The reverse of `to_channels_last`, for stock MXNet and its tools."""
    return _converted(model, Goal(False, input_layout, output_layout))


def layout_report(model: Any, *inputs: Any) -> LayoutReport:
    """The layouts that a HybridBlock or a Symbol takes and gives, and where it transposes, and why.

    A block that has not run yet needs example `inputs` if it takes more than one.
    """
    if _is_symbol(model):
        return report(model)
    traced = graph_of(model, inputs)
    return report(traced.symbol, traced.variables)
