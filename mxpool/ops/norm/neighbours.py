"""Divides each value by a power of the squares of the channels around it, or of all of them::

t = shift + scale * window(x * x)
y = x * t ** -power
dx = dy * t ** -power - 2 * scale * power * x * window(dy * y / t)
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mxpool.core.layout import Shape, ceil_div
from mxpool.core.operator import Plan
from mxpool.core.routine import Array, Routine, whole_lines
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import unpack
from mxpool.jit.blocks import Block, for_each_vector
from mxpool.jit.compiler import native
from mxpool.jit.control import Variable, counting, either
from mxpool.jit.isa import lanes
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, I8, Value
from mxpool.ops.pooling.cpu.powers import real_power

#: Each task has lines of scratch memory: for the squares, the gradient's terms, and the factors.
_LINES = 3


class _Arguments(NamedTuple):
    rows: Any
    task_rows: Any
    channels: Any
    reach: Any  # the channels of a window on each side of its middle
    line_bytes: Any
    reals: Any = (0.0,) * 3  # shift, scale and power


@dataclass(frozen=True)
class _KernelKey(Static):
    #: Whether a window is all the channels.
    whole: bool
    backward: bool

    def window(
        self, args: _Arguments, line: Value, term: Callable[[Block], Value]
    ) -> Callable[[Block], Value]:
        """Gives the sums of the terms over each window. The line has `reach` zeros at each end."""
        total = Variable(v.constant(0, F32, lanes()))

        def add(block: Block) -> None:
            terms = term(block)
            if block.used is not None:
                terms = v.where(memory.first_lanes(block.used, lanes()), terms, 0.0)
            if self.whole:
                total.value += terms
            else:
                block._replace(used=None).store(memory.advanced(line, args.reach), terms)

        def around(block: Block) -> Value:
            total.value = v.constant(0, F32, lanes())
            with counting(0, args.reach * 2 + 1) as tap:
                total.value += block._replace(used=None).load(memory.advanced(line, tap))
            return total.value

        for_each_vector(args.channels, lanes(), add)
        if not self.whole:
            return around
        sums = total.value
        for bit in range(lanes().bit_length() - 1):
            sums = sums + sums.shuffle([lane ^ 1 << bit for lane in range(lanes())])
        return lambda _: sums

    def factor(self, t: Value, power: Value) -> Value:
        """``t ** -power``. A whole window's power is 1/2, and 3/4 is nearly every other's."""
        one = v.constant(1, F32)
        if self.whole:
            return one / v.math("sqrt", t)

        def usual() -> Value:
            root = v.math("sqrt", t)
            return one / (root * v.math("sqrt", root))

        return either(
            power == 0.75, usual, lambda: v.where(t == math.inf, 0.0, real_power(t, 0 - power))
        )


def _row(key: _KernelKey, args: _Arguments, lines: list[Value], arrays: list[Value]) -> None:
    x, result, dy = arrays
    shift, scale, power = (Value.to(each, F32) for each in args.reals)
    squares = key.window(args, lines[0], lambda block: block.load(x) * block.load(x))

    def term(block: Block) -> Value:
        t = squares(block) * scale + shift
        factor = key.factor(t, power)
        if not key.backward:
            return block.load(x) * factor
        block._replace(used=None).store(lines[2], scaled := block.load(dy) * factor)
        return scaled * block.load(x) / t

    def gradient(block: Block) -> Value:
        direct = block._replace(used=None).load(lines[2])
        return direct - block.load(x) * terms(block) * (scale * power * 2)

    if key.backward:
        terms = key.window(args, lines[1], term)
    value = gradient if key.backward else term
    for_each_vector(args.channels, lanes(), lambda block: block.store(result, value(block)))


@staged
def _run_task(key: _KernelKey, call: Value, task: Value) -> None:
    args, (scratch, *arrays) = unpack(_Arguments, call)
    starts = (
        memory.address(scratch, I8, (task * _LINES + n) * args.line_bytes) for n in range(_LINES)
    )
    lines = [memory.address(start, F32) for start in starts]
    memory.clear(lines[0], args.line_bytes * _LINES)
    with counting(task * args.task_rows, v.minimum((task + 1) * args.task_rows, args.rows)) as row:
        _row(
            key,
            args,
            lines,
            [memory.address(each, F32, row * args.channels) for each in arrays[:3]],
        )


def by_neighbours(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run_task(key, call, task)

    return kernel


class NeighbourPlan(Plan):
    batched = ("data",)

    def __init__(self, shape: Shape, reach: int | None, numbers: tuple[float, ...]) -> None:
        """With no `reach`, a window is all the channels. `numbers` are shift, scale and power."""
        self._rows, self._channels = math.prod(shape[:-1]), shape[-1]
        self._reach, self._numbers = reach, numbers

    def _run(self, routine: Routine, *arrays: Array) -> None:
        reach, key = self._reach or 0, _KernelKey(self._reach is None, routine.pass_.is_backward)
        vectors = self._rows * ceil_div(self._channels, lanes())
        microseconds = vectors * (30 + 4 * reach) / team.VECTOR_OPS_PER_US
        task_rows = ceil_div(self._rows, team.tasks_for(microseconds))
        tasks = ceil_div(self._rows, task_rows)
        line_bytes = whole_lines(4 * (self._channels + lanes() + 2 * reach))
        args = _Arguments(self._rows, task_rows, self._channels, reach, line_bytes, self._numbers)
        launch = team.launch(native(by_neighbours, key), tasks, microseconds, args)
        routine.run(launch, routine.allocate(tasks * _LINES * line_bytes), *arrays)

    def forward(self, routine: Routine) -> None:
        self._run(routine, routine["data"], routine["output"])

    def backward(self, routine: Routine) -> None:
        self._run(routine, routine["data"], routine["d_data"], routine["dy"])
