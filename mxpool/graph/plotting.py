"""`plot_network` labels, for pooling that ``kernel/stride`` does not describe."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import mxnet as mx

from mxpool.core.parameters import visible
from mxpool.ops.pooling.params import PoolingParams


def _label(params: PoolingParams) -> str:
    def sizes(values: tuple[int | None, ...]) -> str:
        return "x".join(map(str, values))

    if params.output_size:
        window = f"to {sizes(params.output_size)}"
    elif params.global_pool:
        window = "global"
    else:
        window = f"{sizes(params.kernel)}/{sizes(params.stride)}"
    if any(step > 1 for step in params.dilate):
        window += f", dilate {sizes(params.dilate)}"
    channels_last = params.layout and params.layout.channels_last
    return f"Pooling\n{params.pool_type}, {window}" + (
        f", {params.layout}" if channels_last else ""
    )


def plot_network(stock: Callable[..., Any]) -> Callable[..., Any]:
    def plot(symbol: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(symbol, mx.sym.Symbol):
            return stock(symbol, *args, **kwargs)
        graph = json.loads(symbol.tojson(remove_amp_cast=False))
        poolings = [node for node in graph["nodes"] if node["op"] == "Pooling"]
        for node in poolings:
            node["attrs"].setdefault("pool_type", "max")  # stock needs it spelled out
        dot = stock(mx.sym.load_json(json.dumps(graph)), *args, **kwargs)
        for node in poolings:  # a later statement about a node overrides an earlier one
            dot.node(node["name"], label=_label(PoolingParams.parse(visible(node["attrs"]))))
        return dot

    return plot
