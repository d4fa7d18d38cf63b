"""The functions that a formula may call. Each treats NaN and its corners as stock's does."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from mxpool.jit import exponentials as e
from mxpool.jit import vector as v
from mxpool.jit.vector import Value, where


class Function(NamedTuple):
    #: Of its arguments.
    value: Callable[..., Value]
    #: For each argument: its gradient, from the result's gradient, the result and the arguments.
    #: None stands for one that must be a number.
    gradients: tuple[Callable[..., Value] | None, ...]


def _function(value: Callable[..., Value], *gradients: Any) -> Function:
    return Function(value, gradients)


def _clip(x: Value, low: Any, high: Any) -> Value:
    low, high, x = v.alike(low, high, x)
    return v.minimum(high, v.maximum(low, x))  # in this order NaN stays NaN


def _or_nan(a: Value, other: Value) -> Value:
    return where(a.is_number(), other, a)


FUNCTIONS = {
    "broadcast": _function(lambda x: x, lambda g, *_: g),
    "negative": _function(lambda x: x * -1, lambda g, *_: g * -1),
    "add": _function(operator.add, lambda g, *_: g, lambda g, *_: g),
    "subtract": _function(operator.sub, lambda g, *_: g, lambda g, *_: g * -1),
    "multiply": _function(operator.mul, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": _function(
        operator.truediv, lambda g, y, a, b: g / b, lambda g, y, a, b: g * (a * -1 / (b * b))
    ),
    "maximum": _function(
        lambda a, b: _or_nan(a, v.maximum(a, b)),
        lambda g, y, a, b: where(a >= b, g, 0.0),
        lambda g, y, a, b: where(a < b, g, 0.0),
    ),
    "minimum": _function(
        lambda a, b: _or_nan(a, v.minimum(a, b)),
        lambda g, y, a, b: where(a <= b, g, 0.0),
        lambda g, y, a, b: where(a > b, g, 0.0),
    ),
    "clip": _function(
        _clip, lambda g, y, x, low, high: where((x < low) | (x > high), 0.0, g), None, None
    ),
    "hard_sigmoid": _function(
        lambda x, alpha, beta: _clip(x * alpha + beta, 0, 1),
        lambda g, y, x, alpha, beta: where((y > 0) & (y < 1), g * alpha, 0.0),
        *(None, None),
    ),
    "relu": _function(
        lambda x: where(x < 0, 0.0, x), lambda g, y, x: _or_nan(x, where(x > 0, g, 0.0))
    ),
    # Activation's relu, which turns NaN into 0.
    "rectify": _function(lambda x: v.maximum(x, 0), lambda g, y, x: where(x > 0, g, 0.0)),
    "prelu": _function(
        lambda x, slope: where(x > 0, x, x * slope),
        lambda g, y, x, slope: where(x > 0, g, g * slope),
        lambda g, y, x, slope: where(x > 0, 0.0, g * x),
    ),
    "elu": _function(
        lambda x, slope: where(x > 0, x, e.expm1(x) * slope),
        lambda g, y, x, slope: where(x > 0, g, g * (y + slope)),
        None,
    ),
    "sigmoid": _function(e.sigmoid, lambda g, y, x: g * (y * (1 - y))),
    "tanh": _function(e.tanh, lambda g, y, x: g * (1 - y * y)),
    "softrelu": _function(e.softplus, lambda g, y, x: g * e.sigmoid(x)),
    "softsign": _function(
        lambda x: x / (v.math("fabs", x) + 1),
        lambda g, y, x: g / ((v.math("fabs", x) + 1) * (v.math("fabs", x) + 1)),
    ),
    "exp": _function(e.exp, lambda g, y, x: g * y),
    "sqrt": _function(lambda x: v.math("sqrt", x), lambda g, y, x: g * 0.5 / y),
    "square": _function(lambda x: x * x, lambda g, y, x: g * (x + x)),
    "abs": _function(
        lambda x: v.math("fabs", x), lambda g, y, x: where(x > 0, g, where(x < 0, g * -1, 0.0))
    ),
}
