"""What MXNet's Python needs for hand-written channels-last layers.

Each function wraps one of stock's methods. `mxpool/patches.py` says which, and why.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet.gluon.nn.conv_layers import _Conv

from .initializers import ChannelsLast, channels_last_weights

Method = Callable[..., None]


def _marking(stock: Method, weights: Callable[[Any], list[Any]]) -> Method:
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        for parameter in weights(self):
            parameter._channels_last = True

    return construct


def mark_layer_weight(stock: Method) -> Method:
    return _marking(stock, lambda conv: [conv.weight] * conv._kwargs["layout"].endswith("C"))


def mark_cell_weights(stock: Method) -> Method:
    return _marking(
        stock, lambda cell: [cell.i2h_weight, cell.h2h_weight] * cell._conv_layout.endswith("C")
    )


def mark_graph_weights(stock: Method) -> Method:
    def weights(block: Any) -> list[Any]:
        names = channels_last_weights(block._cached_graph[1])
        return [parameter for name, parameter in block.params.items() if name in names]

    return _marking(stock, weights)


def initialize_parameter(stock: Method) -> Method:
    def finish(self: Any) -> None:
        if self._deferred_init and getattr(self, "_channels_last", False):
            own, ctx, default, data = self._deferred_init
            if data is None:
                default = ChannelsLast(mx.init.create(default), [self.name])
                self._deferred_init = own, ctx, default, data
        stock(self)

    return finish


def initialize_module(stock: Method) -> Method:
    default = inspect.signature(stock).parameters["initializer"].default

    def init_params(self: Any, initializer: Any = default, *args: Any, **kwargs: Any) -> None:
        if initializer is not None:
            initializer = ChannelsLast(initializer, channels_last_weights(self.symbol))
        stock(self, initializer, *args, **kwargs)

    return init_params


def initialize_feed_forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    def init_params(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = self.initializer
        self.initializer = ChannelsLast(given, channels_last_weights(self.symbol))
        try:
            return stock(self, *args, **kwargs)
        finally:
            self.initializer = given

    return init_params


def accept_nwc(stock: Method) -> Method:
    signature = inspect.signature(stock)

    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if given["layout"] == "NCW":
            stock(self, *args, **kwargs)
            return
        if given["layout"] != "NWC":
            raise ValueError(f"layout is {given['layout']!r}, but must be NCW or NWC")
        given.update(given.pop("kwargs"), kernel_size=_one_size(given, "kernel_size"))
        given.setdefault("op_name", "Deconvolution" if "output_padding" in given else "Convolution")
        if mx.util.is_np_array():
            given["op_name"] = given["op_name"].lower()
        if "output_padding" in given:
            self.outpad = given["adj"] = _one_size(given, "output_padding")
            del given["output_padding"]
        _Conv.__init__(**given)

    return construct


def _one_size(arguments: dict[str, Any], name: str) -> tuple[int, ...]:
    value = arguments[name]
    sizes = (value,) if isinstance(value, mx.base.numeric_types) else tuple(value)
    if len(sizes) != 1:
        raise ValueError(f"{name} is {value!r}, but must be an int or have 1 entry")
    return sizes
