"""``y = exp(x - max(x)) / sum(exp(x - max(x)))`` on the middle axis of (outer, length, inner)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mxpool.core.layout import Shape, ceil_div
from mxpool.core.operator import Plan
from mxpool.core.routine import Routine
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of
from mxpool.jit.compiler import native
from mxpool.jit.control import Variable, counting
from mxpool.jit.exponentials import exp
from mxpool.jit.isa import lanes
from mxpool.jit.staging import staged
from mxpool.jit.vector import F32, F64, Value

_OPERATIONS = 30


class _Arguments(NamedTuple):
    length: Any
    inner: Any
    #: A column is a vector of the inner axis. Without that axis, lanes lie along the middle one.
    columns: Any
    task_columns: Any


def _across(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Every lane's result, in every lane."""
    for bit in range(lanes().bit_length() - 1):
        value = combine(value, value.shuffle([lane ^ 1 << bit for lane in range(lanes())]))
    return value


@staged
def _normalize(call: Value, task: Value) -> None:
    args = InMemory.of(_Arguments, call)
    is_row, vectors = args.inner == 1, (args.inner + (lanes() - 1)) // lanes()
    step, end = v.where(is_row, lanes(), args.inner), args.length * args.inner
    first = task * args.task_columns
    with counting(first, v.minimum(first + args.task_columns, args.columns)) as column:
        start = column % vectors * lanes()
        x, y = (
            memory.address(each, F32, column // vectors * end, start) for each in arrays_of(call, 2)
        )

        def count(offset: Value) -> Value:
            return v.where(is_row, end - offset, args.inner - start)

        def load(array: Value, offset: Value) -> Value:
            value = memory.load_lanes(memory.advanced(array, offset), lanes(), count(offset))
            return v.where(memory.first_lanes(count(offset), lanes()), value, -math.inf)

        largest = Variable(v.constant(-math.inf, F32, lanes()))
        total = Variable(v.constant(0, F64, lanes()))
        with counting(0, end, step, unroll=False) as offset:
            largest.value = v.maximum(load(x, offset), largest.value)
        shift = v.where(is_row, _across(largest.value, v.maximum), largest.value)
        with counting(0, end, step, unroll=False) as offset:
            power = exp(load(x, offset) - shift)
            total.value += power
            memory.store_lanes(memory.advanced(y, offset), power, count(offset))
        divisor = v.where(is_row, _across(total.value, Value.__add__), total.value).to(F32)
        with counting(0, end, step, unroll=False) as offset:
            memory.store_lanes(memory.advanced(y, offset), load(y, offset) / divisor, count(offset))


def normalizer(call: Any, task: int) -> None:
    _normalize(call, task)


class SoftmaxPlan(Plan):
    has_gradient = False

    def __init__(self, shape: Shape, axis: int) -> None:
        self._view = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        self.batched = ("data",) * (axis > 0)

    def forward(self, routine: Routine) -> None:
        outer, length, inner = self._view
        columns = outer * ceil_div(inner, lanes())
        vectors = columns * (length if inner > 1 else ceil_div(length, lanes()))
        microseconds = _OPERATIONS * vectors / team.VECTOR_OPS_PER_US
        args = _Arguments(
            length, inner, columns, ceil_div(columns, max(team.tasks_for(microseconds), 1))
        )
        tasks = ceil_div(columns, args.task_columns)
        launch = team.launch(native(normalizer), tasks, microseconds, args)
        routine.run(launch, routine["data"], routine["output"])
