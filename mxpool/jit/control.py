"""Branches, loops and mutable variables in staged code, where Python's own act at compile time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from llvmlite import ir
from llvmlite.ir.values import MDValue
from numba.core import cgutils

from .vector import I64, Operand, Value, builder, each

Tree = TypeVar("Tree")


@contextmanager
def when(condition: Value, likely: bool | None = None) -> Iterator[None]:
    """``if condition:``"""
    with builder().if_then(condition.only, likely=likely):
        yield


def either(
    condition: Value,
    then: Callable[[], Tree],
    otherwise: Callable[[], Tree],
    likely: bool | None = True,
) -> Tree:
    """Branch, and give what the branch gave: a Value, tuples of them, or None."""
    results, blocks = [], []
    with builder().if_else(condition.only, likely=likely) as branches:
        for branch, emit in zip(branches, (then, otherwise), strict=True):
            with branch:
                results.append(emit())
                blocks.append(builder().block)

    def phi(*registers: ir.Value) -> ir.Value:
        node = builder().phi(registers[0].type)
        for register, block in zip(registers, blocks, strict=True):
            node.add_incoming(register, block)
        return node

    def join(a: Any, b: Any) -> Any:
        if isinstance(a, Value):
            return each(phi, a, b)
        return None if a is None else tuple(map(join, a, b))

    return cast(Tree, join(*results))


@contextmanager
def counting(
    start: Operand, stop: Operand, step: Operand = 1, *, unroll: bool = True
) -> Iterator[Value]:
    """``for index in range(start, stop, step):``, which the compiler may `unroll`."""
    bounds = (x.only if isinstance(x, Value) else I64(x) for x in (start, stop, step))
    with cgutils.for_range_slice(builder(), *bounds) as (index, _):
        yield Value(index)
        latch = builder().block
    if not unroll:
        module = builder().module
        loop = MDValue(module, [], name=str(len(module.metadata)))  # which must name itself
        loop.operands = (loop, module.add_metadata(["llvm.loop.unroll.disable"]))
        latch.terminator.set_metadata("llvm.loop", loop)


class Variable:
    """A value that a loop or a branch changes."""

    def __init__(self, start: Value) -> None:
        self._address = each(lambda x: cgutils.alloca_once_value(builder(), x), start)

    @property
    def value(self) -> Value:
        return each(builder().load, self._address)

    @value.setter
    def value(self, new: Value) -> None:
        each(builder().store, new, self._address)
