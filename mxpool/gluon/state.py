"""The Python state of a block and its descendants: a copy to trace, and a fingerprint of it."""

from __future__ import annotations

import copy
import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from numbers import Number
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, Parameter, ParameterDict
from mxnet.gluon.block import _BlockScope

#: Where a HybridBlock keeps the graph that it has traced and compiled.
COMPILED = ("_cached_graph", "_cached_op", "_cached_op_args", "_in_format", "_out_format")
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
#: What a converted block remembers of its calls.
_CACHES = ("_graphs", "_calls", "_examples", "_suspended")
#: The attributes that have no bearing on what a block's Python computes.
_BOOKKEEPING = {*vars(HybridBlock(prefix="")), *_CACHES} - {"_children"}

#: A fingerprint is taken on every call, so it does not go through a data set that a block holds.
_MOST_ENTRIES, _MOST_LEVELS = 256, 6
_SCALARS = {type(None), bool, int, str, bytes}


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """Nested lists, tuples and dicts, with `function` applied to everything else in them."""
    if isinstance(nest, dict):
        result = copy.copy(nest)
        result.update({key: mapped(function, value) for key, value in list(nest.items())})
        return result
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))([mapped(function, each) for each in nest])
    return function(nest)


def leaves(nest: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, nest)
    return [leaf for leaf in found if isinstance(leaf, kind)]


def replaced(nest: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    return mapped(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, nest)


class Copier:
    """Copies blocks, without their hooks, so that running a copy leaves the block as it was.

    Arrays are shared, and so are objects of other classes, whose identity may matter.
    """

    def __init__(self, share_parameters: bool = False) -> None:
        self.share_parameters = share_parameters
        self.blocks: list[Any] = []
        self._made: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) not in self._made:
            self._made[id(value)] = self._copy(value)
        return self._made[id(value)]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Block | ParameterDict | _BlockScope | SimpleNamespace):
            return self._object(value)
        if isinstance(value, Parameter):  # which keeps the first variable that it is asked for
            return value if self.share_parameters else copy.copy(value)
        if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
            return copy.deepcopy(value)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self(value.__self__))
        if isinstance(value, FunctionType) and value.__closure__:
            return self._closure(value, value.__closure__)
        if type(value) in (dict, OrderedDict, defaultdict):
            result = self._made[id(value)] = copy.copy(value)
            result.update({key: self(each) for key, each in result.items()})
            return result
        if type(value) is list:
            result = self._made[id(value)] = []
            result.extend(map(self, value))
            return result
        return type(value)(map(self, value)) if type(value) in (tuple, set) else value

    def _object(self, value: Any) -> Any:
        kind: Any = type(value)
        result = self._made[id(value)] = kind.__new__(kind)
        if id(vars(value)) in self._made:  # a converted block and its inner view share their state
            object.__setattr__(result, "__dict__", self._made[id(vars(value))])
            return result
        state = self._made[id(vars(value))] = vars(result)
        state.update(vars(value))
        if isinstance(value, Block):
            self.blocks.append(result)
            state.update({name: OrderedDict() for name in HOOKS})
        for name in state.keys() - {*COMPILED, *HOOKS, *_CACHES}:
            state[name] = self(state[name])
        return result

    def _closure(self, function: FunctionType, cells: tuple[CellType, ...]) -> FunctionType:
        fresh = tuple(CellType() for _ in cells)
        result = self._made[id(function)] = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, fresh
        )
        result.__kwdefaults__ = function.__kwdefaults__
        vars(result).update(vars(function))
        for cell, old in zip(fresh, cells, strict=True):
            for value in _contents(old):
                cell.cell_contents = self(value)
        return result


def _contents(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # its variable is not bound
        return [cell.cell_contents]
    return []


@contextmanager
def preserving_random_state() -> Iterator[None]:
    """A block may draw from the global generators, as stochastic depth does to skip a layer."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def fingerprint(*values: Any) -> list[Any]:
    """A list that changes when an attribute does, of these values or of any block within them."""
    marks: list[Any] = []
    seen: set[int] = set()

    def visit(value: Any, levels: int) -> None:
        if type(value) in _SCALARS:
            marks.append(value)
        elif isinstance(value, Block):
            marks.append(id(value))
            if id(value) not in seen:
                seen.add(id(value))
                visit_block(value)
        else:
            mark, parts = _parts(value)
            marks.append(mark)
            if levels and (len(parts) <= _MOST_ENTRIES or isinstance(parts[-1], Block)):
                for part in parts:
                    visit(part, levels - 1)

    def visit_block(block: Any) -> None:
        state = vars(block).copy()
        if state.get("_active") or isinstance(block, mx.gluon.SymbolBlock):
            marks.append(id(block._cached_graph))
        for owner in type(block).__mro__:
            if id(owner) not in seen and not owner.__module__.startswith(("mxnet.", "builtins")):
                seen.add(id(owner))
                members = list(vars(owner).items())
                visit([v for k, v in members if not (k[:2] == "__" or callable(v))], _MOST_LEVELS)
        for name, value in state.items():
            if name not in _BOOKKEEPING:
                marks.append(name)
                visit(value, _MOST_LEVELS)

    for value in values:
        visit(value, _MOST_LEVELS)
    return marks


def _parts(value: Any) -> tuple[Any, list[Any]]:
    """What tells a value from others, and the values that it holds."""
    if isinstance(value, list | tuple | set):
        return (type(value), len(value)), list(value)
    if isinstance(value, dict):
        return (dict, len(value)), [*value, *value.values()]
    if isinstance(value, Parameter | ModuleType | type):
        return id(value), []
    if isinstance(value, mx.nd.NDArray | np.ndarray):
        return (type(value), value.ndim), []
    if isinstance(value, Number | np.generic):
        return repr(value), []
    if isinstance(value, FunctionType):
        return value.__code__, [v for cell in value.__closure__ or () for v in _contents(cell)]
    if isinstance(value, MethodType):
        return value.__func__, [value.__self__]
    return id(value), list(getattr(value, "__dict__", {}).values())
