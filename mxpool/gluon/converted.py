"""Blocks whose inputs and outputs, and once hybridized whose graphs, are in another layout.

A converted block is a shallow copy of the original under a subclass of its class. So it has the
same children, attributes and methods, and shares its parameters, under the names that
`save_parameters` and `load_parameters` use.

The original's methods are written for the original's layout. They run on the block's *inner view*:
an object with the same `__dict__`, which takes and gives what the original does.
"""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from collections import UserDict, UserList
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, ClassVar

import mxnet as mx
from mxnet.gluon import HybridBlock, SymbolBlock
from mxnet.gluon.block import _flatten

from mxpool.graph.layout.options import Goal

from . import tracing
from .imperative import LastCall, between_transposes, restored
from .state import COMPILED, HOOKS, Copier, leaves, replaced
from .tracing import TENSORS, Example, Trace

#: What `hybridize` was told.
_OPTIONS = ("_flags", "_backend", "_backend_opts")
#: Compiling may initialize parameters, which the graphs of all modes share.
_compiling = threading.RLock()


class _Converted(HybridBlock):
    """What all converted blocks have. A SymbolBlock needs no more, since it has just one graph."""

    _original: ClassVar[Any]
    #: One for each time that the block has been converted.
    _goals: ClassVar[tuple[Goal, ...]]
    #: The descendants that `hybridize(False)` found hybridized, with the flags that they had.
    _suspended: Sequence[tuple[Any, Any]] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """For `pickle` and `deepcopy`, which can neither name the class nor copy a CachedOp."""
        uncompiled: Any = object.__new__(type(self))
        vars(uncompiled).update(vars(self))
        uncompiled._clear_cached_op()
        return _new_converted, (self._original, self._goals), vars(uncompiled)

    @functools.wraps(HybridBlock.hybridize)
    def hybridize(self, *args: Any, **kwargs: Any) -> None:
        # Stock's would pass the flags on to the children, which the original shares.
        children, self._children = self._children, {}  # type: ignore[has-type]
        try:
            HybridBlock.hybridize(self, *args, **kwargs)
        finally:
            self._children = children
        descendants: list[Any] = []
        for child in () if self._active else children.values():
            child.apply(descendants.append)
        self._suspended = UserList((each, each._flags) for each in descendants if each._active)


class _Traced(_Converted):
    """Runs the original's Python, or once hybridized a graph for each of autograd's modes."""

    #: The class of the inner view. It is None in that class itself.
    _inner_class: ClassVar[type | None] = None
    #: The arguments of the last imperative call.
    _examples: Sequence[Any] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`HybridSequential` makes its slices this way."""
        super().__init__(*args, **kwargs)
        self._clear_cached_op()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied inner view is the view of the copied block."""
        return (
            super().__reduce__() if self._inner_class else (_Traced._inner, (self._scope._block,))
        )

    def _clear_cached_op(self) -> None:
        super()._clear_cached_op()
        # Gluon warns of blocks that are not children, if it finds them in a dict or a list.
        self._graphs: UserDict[tuple[bool, ...], Any] = UserDict()
        self._calls: dict[tuple[int, ...], LastCall] = {}

    def _inner(self) -> Any:
        inner: Any = object.__new__(self._inner_class or type(self))
        object.__setattr__(inner, "__dict__", vars(self))
        return inner

    def _trace(self, args: Sequence[Any]) -> Trace:
        with mx.name.NameManager():  # so as not to use up the names of the user's next blocks
            return tracing.trace(self, args, self._original, imperative=not self._active)

    def _rewritten(self, args: Sequence[Any]) -> Trace:
        return tracing.rewritten(self._trace(args), self._goals)

    def _restored(self, args: Sequence[Any]) -> Any:
        """The arguments as the original takes them."""
        return restored(args, self._rewritten(args).input_orders) if self._inner_class else args

    def forward(self, *args: Any) -> Any:
        first = args[0] if args else None
        if not isinstance(first, mx.nd.NDArray):
            first = next(iter(leaves(args, TENSORS)), None)
        if isinstance(first, mx.sym.Symbol):
            traced = tracing.trace(self, args, self._original)
            return _as_returned(tracing.rewritten(traced, self._goals), self, args)
        if self._active and first is not None:
            with first.context:
                return self._call_cached_op(*args)
        forward = functools.partial(self._original.forward, self._inner())
        with self._children_suspended():
            if first is None or not self._inner_class:
                return forward(*args)
            self._examples = replaced(args, mx.nd.NDArray, lambda array: Example(array.shape))
            return between_transposes(self, forward, args, lambda: self._rewritten(args))

    @contextmanager
    def _children_suspended(self) -> Iterator[None]:
        """`hybridize(False)` holds for this block's calls, and not for the original's."""
        # A block that has been hybridized again since has a new list of flags.
        blocks = [each for each, flags in self._suspended if each._active and each._flags is flags]
        for block in blocks:
            block._active = False
        try:
            yield
        finally:
            for block in blocks:
                block._active = True

    def _mode(self) -> tuple[bool, ...]:
        """Detectors, for one, give other outputs in training."""
        return mx.autograd.is_training(), mx.autograd.is_recording(), self._inner_class is None

    def _compile(self, args: Sequence[Any], graph: Any = None) -> Any:
        """A plain block with this mode's graph. Threads in other modes have blocks of their own."""
        if graph is None:
            in_format, traced = _flatten(args, "input")[1], self._rewritten(args)
            graph = _block_for(traced, self)
            graph._in_format, graph._out_format = in_format, _flatten(traced.returned, "output")[1]
        if deferred := [each for each in graph.params.values() if each._deferred_init]:
            self._deferred_infer_shape(*args)
            for parameter in deferred:
                parameter._finish_deferred_init()
        vars(graph).update({name: getattr(self, name) for name in _OPTIONS})
        graph._build_cache(*args)
        return graph

    def _expose(self, graph: Any) -> None:
        """Puts the graph that ran last where `export` and other tools read it. No call does."""
        if self._inner_class or _has_own_call(self._original):
            self.__dict__.update({name: getattr(graph, name) for name in COMPILED})

    def _build_cache(self, *args: Any) -> None:
        """`optimize_for` calls this, to partition the graph as it is by now."""
        with _compiling:
            graph = self._compile(args, self._graphs.get(self._mode()))
            self._graphs = UserDict({self._mode(): graph})
            self._expose(graph)

    def _graph_for(self, args: Sequence[Any]) -> Any:
        graphs, mode = self._graphs.data, self._mode()
        if mode not in graphs:
            with _compiling:
                if mode not in graphs:
                    graphs[mode] = self._compile(args)
        graph = graphs[mode]
        if graph._cached_graph is not self._cached_graph:
            self._expose(graph)
        return graph

    def _get_graph(self, *args: Any) -> Any:
        traced = self._rewritten(args)
        return traced.inputs, traced.symbol

    def _call_cached_op(self, *args: Any) -> Any:
        graph = self._graph_for(args)
        if self._callback or graph._callback:
            graph.register_op_hook(self._callback, self._monitor_all)
        return graph._call_cached_op(*args)

    def _infer_attrs(self, infer_fn: str, attr: str, *args: Any) -> None:
        _block_for(self._trace(args), self)._infer_attrs(infer_fn, attr, *leaves(args, TENSORS))

    def infer_shape(self, *args: Any) -> None:
        self._original.infer_shape(self._inner(), *self._restored(args))

    def summary(self, *inputs: Any) -> None:
        """The original's layers, with the shapes that they have there."""
        original: Any = object.__new__(self._original)
        vars(original).update(vars(self), _active=False, _cached_graph=(), _cached_op=None)
        with self._children_suspended():
            original.summary(*self._restored(inputs))

    def load(self, prefix: str) -> None:
        """Stock's renames the children, which the original shares, and has one mode's graph."""
        scratch = Copier(share_parameters=True)(self)
        self._original.load(scratch, prefix)
        self._active = scratch._active
        self._clear_cached_op()


def _block_for(traced: Trace, block: Any) -> Any:
    """A block of this graph, with those of `block`'s parameters that it uses."""
    graph, parameters = HybridBlock(prefix=""), tracing.parameters_by_name(block)
    names = traced.symbol.list_inputs()
    graph.params.update({name: parameters[name] for name in names if name in parameters})
    graph._cached_graph = traced.inputs, traced.symbol
    return graph


def _on_inner_view(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: _Traced, /, *args: Any, **kwargs: Any) -> Any:
        inner = self._inner()
        result = method(inner, *args, **kwargs)
        return self if result is inner else result

    return call


def _has_own_call(kind: Any) -> bool:
    return not kind.__call__.__module__.startswith("mxnet.")


def _own_call(self: _Traced, /, *args: Any, **kwargs: Any) -> Any:
    """A class's own `__call__` is written for the original's layout, like its other methods."""
    method = functools.partial(self._original.__call__, **kwargs)

    def rewritten() -> Trace:
        with mx.name.NameManager():
            traced = tracing.trace(self, args, self._original, method=method)
        return tracing.rewritten(traced, self._goals)

    if leaves(args, mx.sym.Symbol):
        return _as_returned(rewritten(), self, args)
    return between_transposes(self, functools.partial(method, self._inner()), args, rewritten)


def _as_returned(traced: Trace, block: Any, args: Sequence[Any]) -> Any:
    """The graph on the symbols in `args`, as a part of the caller's."""
    outputs = iter(tracing.applied(traced, block, args))

    def rewritten(symbol: Any) -> Any:
        group = [next(outputs) for _ in symbol.list_outputs()]
        return group[0] if len(group) == 1 else mx.sym.Group(group, type(symbol))

    return replaced(traced.returned, mx.sym.Symbol, rewritten)


def _new_converted(original: Any, goals: tuple[Goal, ...]) -> Any:
    """An object without state, of a new subclass of the class `original`."""

    def subclass(base: type, goals: tuple[Goal, ...], **members: Any) -> type:
        members.update(_original=original, _goals=goals)
        return type(original.__name__, (base, original), members)

    if issubclass(original, SymbolBlock):
        return object.__new__(subclass(_Converted, goals))
    own = (name for name in set(dir(original)) - set(dir(_Traced)) if not name.startswith("__"))
    members = {name: inspect.getattr_static(original, name) for name in own}
    methods = {k: _on_inner_view(v) for k, v in members.items() if inspect.isfunction(v)}
    if issubclass(original, mx.gluon.rnn.HybridSequentialRNNCell):  # whose call skips `forward`
        methods["__call__"] = HybridBlock.__call__
    elif _has_own_call(original):
        methods["__call__"] = _own_call
    inner = subclass(_Traced, (Goal(goals[-1].last, "unchanged", "unchanged"),))
    return object.__new__(subclass(_Traced, goals, _inner_class=inner, **methods))


def convert(block: Any, goal: Goal) -> Any:
    if isinstance(block, _Converted):
        result = _new_converted(block._original, (*block._goals, goal))
    else:
        result = _new_converted(type(block), (goal,))
    state = vars(result)
    state.update(vars(block), _backend=None, _backend_opts={})
    for name in ("_children", "_reg_params", "_scope", *HOOKS):
        state[name] = copy.copy(state[name])
    result._scope._block = result
    result._clear_cached_op()
    if isinstance(block, SymbolBlock):
        traced = tracing.rewritten(tracing.compiled_graph(block), [goal])
        result._cached_graph = traced.inputs, traced.symbol
        return result
    for name, value in state.items():  # such as `self.step = self.method`
        if isinstance(value, MethodType) and getattr(value.__self__, "__dict__", 0) is vars(block):
            state[name] = MethodType(value.__func__, result._inner())
    return result


def graph_of(block: Any, args: Sequence[Any]) -> Trace:
    """A block's graph for such arguments. Without any: for its last call's, or for one input."""
    if isinstance(block, SymbolBlock) or (not args and block._cached_graph):
        return tracing.compiled_graph(block, args)
    args = args or getattr(block, "_examples", ()) or [mx.sym.var("data")]
    return block._rewritten(args) if isinstance(block, _Traced) else tracing.trace(block, args)
