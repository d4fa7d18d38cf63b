"""Blocks that run a rewritten graph.

A converted block is a shallow copy of the original under a subclass of its class. So it has the
same children, attributes and methods, and shares its parameters, under the names that
`save_parameters` and `load_parameters` use.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import mxnet as mx
from mxnet.gluon import HybridBlock, SymbolBlock
from mxnet.gluon.block import _flatten, _regroup

from ..graph.errors import GraphError
from ..graph.layout.options import Goal
from ..graph.layout.report import report
from ..graph.layout.rewrite import Variables, rewrite

#: Where a HybridBlock keeps the graph that it has traced and compiled.
_COMPILED = ("_cached_graph", "_cached_op", "_cached_op_args", "_in_format", "_out_format")


class Trace(NamedTuple):
    """A block's graph, and how its flat inputs and outputs are nested."""

    inputs: list[Any]
    symbol: Any
    in_format: Any
    out_format: Any
    variables: Variables


def _variables(block: Any, inputs: Sequence[Any], arrays: Sequence[Any]) -> Variables:
    shapes = {name: parameter.shape for name, parameter in block.collect_params().items()}
    for variable, array in zip(inputs, arrays, strict=False):
        if isinstance(array, mx.nd.NDArray):
            shapes[variable.name] = array.shape
    return Variables([variable.name for variable in inputs], shapes)


def trace(block: Any, args: Sequence[Any] = ()) -> Trace:
    """The graph that a block gives for arguments like these: by default, its last, or else one."""
    if isinstance(block, SymbolBlock) or (not args and block._cached_graph):
        inputs, symbol = block._cached_graph
        variables = _variables(block, inputs, args)
        return Trace(inputs, symbol, block._in_format, block._out_format, variables)
    if isinstance(block, _Traced) and args:
        return block._rewritten(args)
    numpy = mx.util.is_np_array()
    flat, in_format = _flatten(args or [mx.sym.var("data")], "input")
    arrays = [each for each in flat if each is not None]
    names = [f"data{n}" for n in range(len(arrays))] if len(arrays) > 1 else ["data"]
    inputs = [mx.sym.var(name).as_np_ndarray() if numpy else mx.sym.var(name) for name in names]
    unused = iter(inputs)
    nested = _regroup([None if each is None else next(unused) for each in flat], in_format)
    try:
        outputs, out_format = _flatten(block.forward(*nested), "output")
    except (AttributeError, NotImplementedError, mx.base.NotImplementedForSymbol) as error:
        raise GraphError(
            f"{type(block).__name__} must work hybridized, but given {len(inputs)} symbols it "
            f"raised {type(error).__name__}: {error}"
        ) from error
    symbol = mx.sym.Group(outputs, type(outputs[0]))
    return Trace(inputs, symbol, in_format, out_format, _variables(block, inputs, arrays))


class _Converted(HybridBlock):
    _original: ClassVar[type]
    _goal: ClassVar[Goal]

    def __reduce__(self) -> tuple[Any, ...]:
        """For `pickle` and `deepcopy`, which can neither name the class nor copy a CachedOp."""
        state: dict[str, Any] = {**vars(self), "_cached_op": None, "_by_mode": {}}
        return _blank, (self._original, self._goal), state

    def hybridize(
        self,
        active: bool = True,
        backend: str | None = None,
        clear: bool = True,
        static_alloc: bool = True,
        static_shape: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As stock's, but that memory is static unless it is told otherwise."""
        static_shape = static_alloc if static_shape is None else static_shape
        # Stock's would pass the flags on to the children, which the original shares.
        children, self._children = self._children, {}  # type: ignore[has-type]
        try:
            HybridBlock.hybridize(
                self, active, backend, clear, static_alloc, static_shape, *args, **kwargs
            )
        finally:
            self._children = children


class _Traced(_Converted):
    """Traces the original's `forward` and rewrites that, once for each of autograd's modes."""

    _mode: tuple[bool, bool] | None = None

    def _clear_cached_op(self) -> None:
        super()._clear_cached_op()
        self._by_mode: dict[Any, dict[str, Any]] = {}

    def _enter_mode(self) -> None:
        """Detectors, for one, give other outputs in training."""
        mode = mx.autograd.is_training(), mx.autograd.is_recording()
        if mode != self._mode:
            by_mode = getattr(self, "_by_mode", {})
            by_mode[self._mode] = {name: getattr(self, name) for name in _COMPILED}
            self._clear_cached_op()
            self.__dict__.update(by_mode.pop(mode, {}), _by_mode=by_mode, _mode=mode)

    def _unconverted(self) -> Any:
        original: Any = object.__new__(self._original)
        original.__dict__.update(vars(self), _active=False, _cached_graph=(), _cached_op=None)
        return original

    def summary(self, *inputs: Any) -> None:
        """The original's layers, with the shapes that they have there."""
        original = self._unconverted()
        flat, nesting = _flatten(inputs, "input")
        theirs, mine = (
            report(t.symbol, t.variables).inputs
            for t in (trace(original, inputs), self._rewritten(inputs))
        )
        places = (n for n, each in enumerate(flat) if each is not None)
        for n, wanted, given in zip(places, theirs.values(), mine.values(), strict=True):
            if wanted and given:
                flat[n] = flat[n].transpose(tuple(map(given.index, wanted)))
        original.summary(*_regroup(flat, nesting))

    def _rewritten(self, args: Sequence[Any]) -> Trace:
        traced = trace(self._unconverted(), args)
        return traced._replace(symbol=rewrite(traced.symbol, self._goal, traced.variables))

    def _get_graph(self, *args: Any) -> Any:
        self._enter_mode()
        if not self._cached_graph:  # type: ignore[has-type]
            inputs, symbol, self._in_format, self._out_format, _ = self._rewritten(args)
            self._cached_graph = inputs, symbol
        return self._cached_graph

    def _infer_attrs(self, infer_fn: str, attr: str, *args: Any) -> None:
        """Stock's fails on a parameter that this mode's graph does not use."""
        inputs, symbol = self._get_graph(*args)
        used = mx.gluon.ParameterDict()
        names = set(symbol.list_inputs())
        used.update({k: v for k, v in self.collect_params().items() if k in names})
        view = HybridBlock(prefix="")
        vars(view).update(_params=used, _cached_graph=(inputs, symbol))
        view._infer_attrs(infer_fn, attr, *args)

    def forward(self, x: Any, *args: Any) -> Any:
        given = [each for each in _flatten([x, *args], "input")[0] if each is not None]
        if not isinstance(given[0], mx.sym.Symbol):
            self._enter_mode()
            with given[0].context:
                return self._call_cached_op(x, *args)
        traced = self._rewritten([x, *args])
        # Parameters too, so that a block which is called twice has one variable for each.
        known = {name: parameter.var() for name, parameter in self.collect_params().items()}
        known.update(zip((variable.name for variable in traced.inputs), given, strict=True))
        traced.symbol._compose(**{k: known[k] for k in traced.symbol.list_inputs() if k in known})
        return _regroup(list(traced.symbol), traced.out_format)


def _blank(original: Any, goal: Goal) -> Any:
    base = _Converted if issubclass(original, SymbolBlock) else _Traced
    members = {"_original": original, "_goal": goal}
    return object.__new__(type(original.__name__, (base, original), members))


def convert(block: Any, goal: Goal) -> Any:
    result = _blank(block._original if isinstance(block, _Converted) else type(block), goal)
    result.__dict__.update(vars(block), _backend_opts={})
    for name in ("_children", "_reg_params", "_forward_hooks", "_forward_pre_hooks"):
        setattr(result, name, copy.copy(getattr(block, name)))
    if isinstance(block, SymbolBlock):  # which has one graph, and needs no tracing
        traced = trace(block)
        result._cached_graph = traced.inputs, rewrite(traced.symbol, goal, traced.variables)
    result.hybridize(block._active)
    return result
