"""The update rules. Each has stock's operations in stock's order, so that it rounds the same."""

from __future__ import annotations

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.isa import lanes
from mxpool.jit.sweep import Cell
from mxpool.jit.vector import F32, Value

from .params import Settings


def _settings(row: Value) -> Settings:
    places = (memory.address(row, F32, column) for column in range(len(Settings._fields)))
    return Settings(*(memory.load_constant(place).splat(lanes()) for place in places))


def _clipped(s: Settings, x: Value) -> Value:
    """NaN stays."""
    low, high = s.clip_gradient * -1, s.clip_gradient
    return v.where(high >= 0, v.where(x > high, high, v.where(x < low, low, x)), x)


def _descent(s: Settings, g: Value) -> Value:
    """lr * clip(rescale_grad * g), whose factors are grouped the other way without clipping."""
    clipped = s.lr * _clipped(s, s.rescale_grad * g)
    return v.where(s.clip_gradient >= 0, clipped, s.lr * s.rescale_grad * g)


def multi_sgd_update(cell: Cell, row: Value, grad: Value, weight: Value) -> None:
    s, w = _settings(row), cell.load(weight)
    cell.store(weight, w + (0 - s.lr * s.wd * w - _descent(s, cell.load(grad))))


def multi_sgd_mom_update(cell: Cell, row: Value, grad: Value, weight: Value, mom: Value) -> None:
    s, w = _settings(row), cell.load(weight)
    m = s.momentum * cell.load(mom) - s.lr * s.wd * w - _descent(s, cell.load(grad))
    cell.store(mom, m)
    cell.store(weight, w + m)


def sgd_update(cell: Cell, row: Value, grad: Value, weight: Value) -> None:
    s = _settings(row)
    cell.store(weight, (1 - s.lr * s.wd) * cell.load(weight) - _descent(s, cell.load(grad)))


def nag_mom_update(cell: Cell, row: Value, grad: Value, weight: Value, mom: Value) -> None:
    s, w = _settings(row), cell.load(weight)
    g, m = _clipped(s, s.rescale_grad * cell.load(grad)), s.momentum * cell.load(mom)
    updated = w - m + (s.momentum + 1) * (m - s.lr * (g + s.wd * w))
    cell.store(weight, updated)
    cell.store(mom, m - s.lr * (g + s.wd * updated))  # stock has overwritten w by now


def adam_update(
    cell: Cell, row: Value, grad: Value, weight: Value, mean: Value, var: Value
) -> None:
    s, w = _settings(row), cell.load(weight)
    g = _clipped(s, cell.load(grad) * s.rescale_grad + w * s.wd)
    first = s.momentum * cell.load(mean) + (1 - s.momentum) * g
    second = s.beta2 * cell.load(var) + (1 - s.beta2) * g * g
    cell.store(mean, first)
    cell.store(var, second)
    cell.store(weight, w - s.lr * first / (v.math("sqrt", second) + s.epsilon))
