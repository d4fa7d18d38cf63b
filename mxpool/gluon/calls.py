"""A hybridized block's usual call, without two Python calls for each of its parameters."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.gluon.block import _regroup

from mxpool.graph.cached_op import CachedOp

_copies, _first = attrgetter("_data"), itemgetter(0)


def _is_plain(parameter: Any) -> bool:
    methods = (getattr(parameter, name) for name in ("data", "_check_and_get"))
    modules = {getattr(method, "__globals__", {}).get("__name__") for method in methods}
    return parameter._stype == "default" and modules == {mx.gluon.Parameter.__module__}


class _Inputs(NamedTuple):
    """Of a block's graph."""

    #: The block's own list of them, which it replaces when they change.
    listed: Any
    parameters: list[Any]
    #: The place of each argument among them all, and its number.
    arguments: list[tuple[int, int]]
    #: Whether `data()` of each just gives its array.
    are_plain: bool

    @classmethod
    def of(cls, listed: list[tuple[bool, Any]]) -> _Inputs:
        parameters = [each for is_argument, each in listed if not is_argument]
        arguments = [(n, each) for n, (is_argument, each) in enumerate(listed) if is_argument]
        return cls(listed, parameters, arguments, all(map(_is_plain, parameters)))


def call_cached_op(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `HybridBlock._call_cached_op`, for plain arrays and parameters on one device."""

    def call(self: Any, *args: Any) -> Any:
        op = self._cached_op
        is_flat = all(isinstance(each, mx.nd.NDArray) for each in args)
        if not (isinstance(op, CachedOp) and is_flat and self._in_format == [0] * len(args)):
            return stock(self, *args)
        inputs = vars(op).get("_inputs")
        if inputs is None or inputs.listed is not self._cached_op_args:
            inputs = op._inputs = _Inputs.of(self._cached_op_args)
        copies = list(map(_copies, inputs.parameters))
        is_ready = inputs.are_plain and all(copies) and sum(map(len, copies)) == len(copies)
        if self._callback or not is_ready:
            return stock(self, *args)
        arrays = list(map(_first, copies))
        for place, number in inputs.arguments:
            arrays.insert(place, args[number])
        outputs = op(*arrays)
        return _regroup(
            [outputs] if isinstance(outputs, mx.nd.NDArray) else outputs, self._out_format
        )

    return call
