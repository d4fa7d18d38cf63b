"""Runs the passes for Gluon, whose hybridized blocks compile their graphs as CachedOps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mxnet as mx

from mxpool.core import parsing
from mxpool.core.routine import Pass

from . import acceleration, direct_call
from .context import Context
from .ir import Graph
from .mismatches import blame_layout
from .pipeline import fit, needs_fitting

_StockCachedOp = mx.nd.CachedOp


def _safe_flags(graph: Graph, flags: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Less ``static_shape``, if the body of a loop or of a branch has an operator of mxpool's.

    With that flag the body runs on an engine thread, where the operator would need the GIL to plan,
    and a fork would deadlock. Without it, it runs on the caller's, and memory is still static.
    """
    unsafe = any(inner.operator for node in graph.nodes for inner in node.nested())
    return [(name, value) for name, value in flags if not (unsafe and name == "static_shape")]


class _Variant(NamedTuple):
    op: Any
    accelerated: bool


class CachedOp(_StockCachedOp):  # type: ignore[misc, valid-type]
    """Stock's, except that it compiles a variant of the graph for each kind of call.

    The kind is the device, autograd's mode, and the data's dtypes and ranks. Calls of one kind
    share a variant whatever their sizes, unless a pass has read lengths.
    """

    def __init__(self, sym: Any, flags: Any = ()) -> None:
        self.handle = mx.base.CachedOpHandle()  # stock's __del__ needs one, whatever happens
        self._graph = graph = Graph.of(sym)
        self._flags = _safe_flags(graph, flags)
        super().__init__(sym, self._flags)
        self._needs_fitting = needs_fitting(graph)
        self._accelerate = acceleration.may_accelerate(graph)
        self._dtype = acceleration.dtype
        self._names = [node.name for node in graph.variables]
        data = dict(self._flags).get("data_indices")
        self._data = parsing.integers(data) if data else range(len(self._names))
        #: The positions of the data whose lengths a pass has read.
        self._sized: tuple[int, ...] = ()
        self._hook: tuple[Any, bool] | None = None
        #: By kind and sizes, and by kind and fitted graph, so that sizes which fit alike share one.
        self._variants: dict[tuple[Any, ...], _Variant] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._needs_fitting or self._accelerate) or len(args) != len(self._names):
            return super().__call__(*args, **kwargs)
        return self._call(args, kwargs, self._accelerate)

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any], accelerate: bool) -> Any:
        on_gpu = args[0].context.device_type == "gpu"
        fuse = self._hook is None  # a hook is promised every layer's output
        passes = _forward_passes()
        data = ((args[n].dtype, args[n].ndim) for n in self._data)
        kind = (on_gpu, fuse, passes, accelerate, bool(kwargs), *data)
        if variant := self._variants.get((kind, _sizes(args, self._sized))):
            return self._run(variant, args, kwargs)
        context = Context.of_arrays(on_gpu, dict(zip(self._names, args, strict=True)))
        context.fuse, context.forward_passes, context.accelerate = fuse, passes, accelerate
        context.dtype = self._dtype
        fitted = fit(self._graph, context)
        if fitted is self._graph and not self._needs_fitting:
            outputs = super().__call__(*args, **kwargs)
            self._accelerate &= not accelerate  # once declined, it costs no later call anything
            return outputs
        text, read = fitted.json(), context.sized_variables()
        if not (variant := self._variants.get((kind, text))):
            if kwargs:  # `out`, which only a CachedOp takes
                op = self._compiled(fitted, self._flags)
            else:
                op = direct_call.compiled(fitted, self._flags, self._compiled, self.is_np_sym)
            variant = _Variant(op, context.accelerated)
        outputs = self._run(variant, args, kwargs)
        # Not before it has run, since shapes that do not fit leave the graph as it was.
        sized = tuple(n for n in self._data if n in self._sized or self._names[n] in read)
        self._variants[kind, _sizes(args, sized)] = self._variants[kind, text] = variant
        self._sized = sized
        return outputs

    def _compiled(self, graph: Graph, flags: direct_call.Flags) -> Any:
        op = _StockCachedOp(mx.sym.load_json(graph.json()), flags)
        op.is_np_sym = self.is_np_sym
        return op

    def _run(self, variant: _Variant, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._hook:
            variant.op._register_op_hook(*self._hook)
        if variant.accelerated:
            plain = partial(self._call, args, kwargs, accelerate=False)
            return acceleration.or_as_on_stock(
                self._graph, partial(variant.op, *args, **kwargs), plain
            )
        try:
            return variant.op(*args, **kwargs)
        except mx.MXNetError as error:
            shapes = {name: array.shape for name, array in zip(self._names, args, strict=True)}
            blame_layout(self._graph, shapes, error)
            raise

    def _register_op_hook(self, callback: Any, monitor_all: bool = False) -> None:
        super()._register_op_hook(callback, monitor_all)
        self._hook = (callback, monitor_all) if callback else None


def _sizes(args: Sequence[Any], positions: Iterable[int]) -> tuple[Any, ...]:
    return tuple((n, args[n].shape) for n in positions)


def _forward_passes() -> tuple[Pass, ...]:
    if mx.autograd.is_recording():
        return ()
    return (Pass.TRAIN if mx.autograd.is_training() else Pass.INFER,)
