"""A block's graph, and what rewriting it does to its inputs and outputs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mxnet as mx
from mxnet.gluon import HybridBlock
from mxnet.gluon.block import _regroup

from mxpool.core.layout import Shape
from mxpool.graph.errors import GraphError
from mxpool.graph.layout import axes as ax
from mxpool.graph.layout.axes import Order
from mxpool.graph.layout.options import Goal
from mxpool.graph.layout.rewrite import Variables, rewrite

from .state import Copier, leaves, preserving_random_state, replaced


@dataclass(frozen=True)
class Example:
    """Stands for an array among a call's arguments, without keeping it alive."""

    shape: Shape


TENSORS = (mx.nd.NDArray, mx.sym.Symbol, Example)


@dataclass(frozen=True)
class Trace:
    inputs: list[Any]
    symbol: Any
    variables: Variables
    #: What `forward` returned, which says how the graph's outputs are nested.
    returned: Any = None
    #: The transposes that turn the block's own inputs and outputs into the graph's.
    input_orders: Sequence[Order] = ()
    output_orders: Sequence[Order] = ()


def parameters_by_name(block: Any) -> dict[str, Any]:
    """By their variables' names. `Block.load` may have changed the keys of `collect_params`."""
    return {parameter.name: parameter for parameter in block.collect_params().values()}


def _variables(block: Any, inputs: Sequence[Any], tensors: Sequence[Any]) -> Variables:
    shapes = {name: parameter.shape for name, parameter in parameters_by_name(block).items()}
    for variable, tensor in zip(inputs, tensors, strict=False):
        if not isinstance(tensor, mx.sym.Symbol):
            shapes[variable.name] = tensor.shape
    return Variables([variable.name for variable in inputs], shapes)


def compiled_graph(block: Any, args: Sequence[Any] = ()) -> Trace:
    inputs, symbol = block._cached_graph
    return Trace(inputs, symbol, _variables(block, inputs, leaves(args, TENSORS)))


def trace(
    block: Any,
    args: Sequence[Any],
    kind: Any = None,
    imperative: bool = False,
    method: Callable[..., Any] | None = None,
) -> Trace:
    """The graph that a block, taken to be of class `kind`, gives for such `args`.

    It is that of `forward`, unless another `method` is given.

    Hybridizing traces the Python of every child. In an `imperative` call, a child that is
    hybridized runs the graph that it already has.
    """
    copier = Copier()
    scratch, args = copier(block), copier(args)
    scratch.__class__ = kind or type(block)
    for each in copier.blocks[1:] if imperative else ():
        if _runs_one_graph(each):
            each.forward = functools.partial(_compiled_forward, each)
    tensors = leaves(args, TENSORS)
    names = [f"data{n}" for n in range(len(tensors))] if len(tensors) > 1 else ["data"]
    numpy = mx.util.is_np_array()
    inputs = [mx.sym.var(name).as_np_ndarray() if numpy else mx.sym.var(name) for name in names]
    unused = iter(inputs)
    try:
        with preserving_random_state():
            run = functools.partial(method, scratch) if method else scratch.forward
            returned = run(*replaced(args, TENSORS, lambda _: next(unused)))
    except (AttributeError, NotImplementedError, mx.base.NotImplementedForSymbol) as error:
        raise GraphError(
            f"{type(block).__name__} must work hybridized, but given {len(inputs)} symbols it "
            f"raised {type(error).__name__}: {error}"
        ) from error
    if not (outputs := leaves(returned, mx.sym.Symbol)):
        raise GraphError(f"{type(block).__name__} must return tensors, but returned {returned!r}")
    symbol = mx.sym.Group(outputs, type(outputs[0]))
    return Trace(inputs, symbol, _variables(block, inputs, tensors), returned)


def _runs_one_graph(block: Any) -> bool:
    is_stocks = isinstance(block, HybridBlock) and type(block).forward is HybridBlock.forward
    return bool(is_stocks and block._active and block._cached_graph)


def _compiled_forward(block: Any, *args: Any) -> Any:
    return _regroup(applied(compiled_graph(block), block, args), block._out_format)


def applied(traced: Trace, block: Any, args: Sequence[Any]) -> list[Any]:
    """The outputs of a block's graph, on the symbols in `args`."""
    # Parameters too, so that a block which is called twice has one variable for each.
    known = {name: parameter.var() for name, parameter in parameters_by_name(block).items()}
    known.update(zip((each.name for each in traced.inputs), leaves(args, TENSORS), strict=True))
    symbol = copy.copy(traced.symbol)
    symbol._compose(**{name: known[name] for name in symbol.list_inputs() if name in known})
    return list(symbol)


def rewritten(traced: Trace, goals: Sequence[Goal]) -> Trace:
    for goal in goals:
        symbol, input_orders, output_orders = rewrite(traced.symbol, goal, traced.variables)
        traced = replace(
            traced,
            symbol=symbol,
            input_orders=_chained(traced.input_orders, input_orders),
            output_orders=_chained(traced.output_orders, output_orders),
        )
    return traced


def _chained(earlier: Sequence[Order], later: Sequence[Order]) -> list[Order]:
    """For each tensor, the one transpose that does both."""
    return [
        ax.simplified([first[axis] for axis in second]) if first and second else first or second
        for first, second in zip(earlier or [()] * len(later), later, strict=True)
    ]
