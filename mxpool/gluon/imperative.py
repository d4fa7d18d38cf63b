"""Runs a block's own Python between the transposes that its rewritten graph has at its ends.

Only a graph says which tensors are images. So the block is traced too, and traced again when its
fingerprint has changed. A fingerprint misses global variables, so the block is also traced again
when its outputs do not have the shapes that the last call predicts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.ndarray import NDArray

from mxpool.core.layout import Layout, Shape
from mxpool.graph.errors import GraphError
from mxpool.graph.layout import axes as ax
from mxpool.graph.layout.axes import Order

from .state import fingerprint, leaves, replaced
from .tracing import Trace


class LastCall(NamedTuple):
    """What is remembered of the last call in one of autograd's modes, on inputs of these ranks."""

    fingerprint: list[Any]
    input_orders: Sequence[Order]
    output_orders: Sequence[Order]
    input_shapes: list[Shape]
    output_shapes: list[Shape]

    def predicts(self, input_shapes: list[Shape], output_shapes: list[Shape]) -> bool:
        if input_shapes == self.input_shapes:
            return output_shapes == self.output_shapes
        return list(map(len, output_shapes)) == list(map(len, self.output_shapes))


def _shapes(nest: Any) -> list[Shape]:
    return [array.shape for array in leaves(nest, NDArray)]


def _transposed(nest: Any, orders: Sequence[Order]) -> Any:
    if not any(orders):
        return nest
    rest = iter(orders)
    return replaced(nest, NDArray, lambda x: x.transpose(order) if (order := next(rest)) else x)


def restored(args: Sequence[Any], orders: Sequence[Order]) -> Any:
    """A converted block's arguments, as the original takes them."""
    return _transposed(args, list(map(ax.inverse, orders)))


def between_transposes(
    block: Any, forward: Callable[..., Any], args: Sequence[Any], trace: Callable[[], Trace]
) -> Any:
    """`forward(*args)`, where `args` and the result are as `trace()` has them."""
    given, state = _shapes(args), fingerprint(block, args)
    kind = (mx.autograd.is_training(), mx.autograd.is_recording(), *map(len, given))
    last: LastCall | None = block._calls.get(kind)
    # Either of these has the orders of the inputs and the outputs.
    ends = last if last and last.fingerprint == state else trace()
    taken = ends.input_orders
    try:
        result = forward(*restored(args, taken))
    except mx.MXNetError as error:
        block._calls.pop(kind, None)
        if any(taken) and "shape" in str(error).lower():
            error.args = (f"{str(error).rstrip()}\n{_layout_hint(block, given, taken)}",)
        raise
    shapes = _shapes(result)
    if isinstance(ends, LastCall) and not ends.predicts(given, shapes):
        ends = trace()
    ranks_fit = (
        len(o) in (0, len(shape)) for o, shape in zip(ends.output_orders, shapes, strict=True)
    )
    if ends.input_orders != taken or len(ends.output_orders) != len(shapes) or not all(ranks_fit):
        block._calls.pop(kind, None)
        raise GraphError(
            f"{type(block).__name__} did not compute on arrays what it did on symbols, so it is "
            "not known which of its inputs and outputs are images"
        )
    block._calls[kind] = LastCall(state, taken, ends.output_orders, given, shapes)
    return _transposed(result, ends.output_orders)


def _layout_hint(block: Any, shapes: Sequence[Shape], orders: Sequence[Order]) -> str:
    images = (
        f"the input of shape {shape} as {Layout(len(order) - 2, order[-1] == 1)}"
        for shape, order in zip(shapes, orders, strict=True)
        if order
    )
    return f"This {type(block).__name__} takes {' and '.join(images)}."
