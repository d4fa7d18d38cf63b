"""Formulas for ``y = activation(normalized(x) + residual)`` and its gradient, for `sweep`.

`moments` is a float32 table with a column per channel, in the rows named here. Without one, x is
taken as it is. The gradient recomputes what the activation saw, so it never reads y.
"""

from __future__ import annotations

from mxpool.jit import vector as v
from mxpool.jit.control import either, when
from mxpool.jit.memory import given
from mxpool.jit.sweep import Cell
from mxpool.jit.vector import F32, F64, Value
from mxpool.ops.elementwise.activation import activated

from .params import MOMENTS

MEAN, SCALE, SHIFT, VARIANCE, INVERSE_STD = range(MOMENTS)


def _normalized(cell: Cell, x: Value, moments: Value) -> Value:
    centred = x - cell.get(moments, MEAN)
    return v.math("fmuladd", centred, cell.get(moments, SCALE), cell.get(moments, SHIFT))


def _before_activation(cell: Cell, x: Value, residual: Value, moments: Value) -> Value:
    t = either(given(moments), lambda: _normalized(cell, x, moments), lambda: x)
    return either(given(residual), lambda: t + cell.load(residual), lambda: t)


def _gated(cell: Cell, dy: Value, t: Value) -> Value:
    """The gradient of the activation's input `t`. The numbers are an `Activation`."""
    slope, _, high, nan, flat_up_to = cell.numbers(5)
    t = v.where(t.is_number(), t, nan)
    return v.where((t <= flat_up_to) | (t > high), 0.0, v.where(t > 0, dy, dy * slope))


def sum_powers(cell: Cell, x: Value, sums: Value) -> None:
    """Sums x and x * x, in float64, where the variance survives subtracting a large mean."""
    wide = cell.load(x).to(F64)
    cell.add_to(sums, wide, wide * wide)


def _set_moments(
    cell: Cell, mean: Value, variance: Value, gamma: Value, beta: Value, moments: Value
) -> None:
    """scale = gamma / sqrt(variance + eps), with eps the first number. An absent gamma is 1."""
    (eps,) = cell.numbers(1)
    spread = v.math("sqrt", variance + eps)
    inverse = v.where(spread == 0, 0.0, v.constant(1, F32) / spread)
    scale = either(given(gamma), lambda: inverse * cell.get(gamma), lambda: inverse)
    rows = {MEAN: mean, SCALE: scale, SHIFT: cell.get(beta), VARIANCE: variance}
    for row, value in (rows | {INVERSE_STD: inverse}).items():
        cell.put(moments, value, row)


def batch_moments(cell: Cell, powers: Value, gamma: Value, beta: Value, moments: Value) -> None:
    """The moments of a batch, from `sum_powers`. The numbers are eps and the count of rows."""
    _, rows = cell.numbers(2, F64)
    mean, square = (total / rows for total in cell.totals(powers))
    variance = square - mean * mean
    variance = v.where(variance < 0, 0.0, variance)
    _set_moments(cell, mean.to(F32), variance.to(F32), gamma, beta, moments)


def moving_moments(
    cell: Cell, mean: Value, variance: Value, gamma: Value, beta: Value, moments: Value
) -> None:
    _set_moments(cell, cell.get(mean), cell.get(variance), gamma, beta, moments)


def fold_bias(cell: Cell, bias: Value, moments: Value, folded: Value) -> None:
    """What to add to a convolution whose weights have been multiplied by the scale."""
    zero = v.constant(0, F32, cell.get(moments).lanes)
    x = either(given(bias), lambda: cell.load(bias), lambda: zero)
    cell.put(folded, _normalized(cell, x, moments))


def apply(cell: Cell, x: Value, residual: Value, moments: Value, y: Value) -> None:
    """y = activation((x - mean) * scale + shift + residual)"""
    t = _before_activation(cell, cell.load(x), residual, moments)
    cell.store(y, activated(t, *cell.numbers(4)))


def gate(
    cell: Cell, dy: Value, x: Value, residual: Value, moments: Value, gated: Value, sums: Value
) -> None:
    """The activation's gradient g, stored if there is a place for it; sums g and g * (x - mean)."""
    data = cell.load(x)
    g = _gated(cell, cell.load(dy), _before_activation(cell, data, residual, moments))
    with when(given(gated), likely=True):
        cell.store(gated, g)
    with when(given(moments), likely=True):
        cell.add_to(sums, g, g * (data - cell.get(moments, MEAN)))


def parameter_gradients(
    cell: Cell,
    gated: Value,
    moments: Value,
    d_gamma: Value,
    d_beta: Value,
    d_bias: Value,
    terms: Value,
) -> None:
    """d_beta = sum(g) and d_gamma = sum(g * (x - mean)) / std, from the sums of `gate`.

    Also the two `terms` through which a batch's statistics add to the data's gradient.
    The numbers are 1 / rows (0 for moving statistics), and whether gamma is learnt.
    """
    share, learns_gamma = cell.numbers(2, F64)
    total, product = cell.totals(gated)
    scale, inverse = (cell.get(moments, row).to(F64) for row in (SCALE, INVERSE_STD))
    cell.put(d_beta, total)
    cell.put(d_gamma, v.where(learns_gamma > 0, product * inverse, 0.0))
    shifted = v.where(share > 0, 0.0, total * scale)  # a batch's mean takes a bias out again
    with when(given(d_bias), likely=True):
        cell.store(d_bias, shifted)
    for row, term in enumerate((product * inverse * inverse, total)):
        cell.put(terms, v.where(share > 0, term * scale * share, 0.0), row)


def data_gradient(cell: Cell, dy: Value, x: Value, moments: Value, terms: Value, dx: Value) -> None:
    """dx = g * scale - ((x - mean) * terms[0] + terms[1])"""
    data = cell.load(x)
    g = _gated(cell, cell.load(dy), _normalized(cell, data, moments))
    centred = data - cell.get(moments, MEAN)
    shared = v.math("fmuladd", centred, cell.get(terms, 0), cell.get(terms, 1))
    cell.store(dx, g * cell.get(moments, SCALE) - shared)


def update_moving(cell: Cell, moments: Value, mean: Value, variance: Value) -> None:
    """moving = moving * momentum + batch * (1 - momentum)"""
    (momentum,) = cell.numbers(1)
    for moving, row in ((mean, MEAN), (variance, VARIANCE)):
        cell.put(moving, cell.get(moving) * momentum + cell.get(moments, row) * (1 - momentum))
