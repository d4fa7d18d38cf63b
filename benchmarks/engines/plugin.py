"""mxpool."""

from __future__ import annotations

from functools import partial
from typing import Any

import mxnet as mx
from case import Case, Timed, Unsupported

import mxpool

from . import mxnet_networks, stock

VERSION = f"mxpool {mxpool.__version__}"


def _network(case: Case, way: str = "imported", dtype: str = "", **settings: Any) -> Timed:
    dtype = dtype or case.dtype
    precision = {} if dtype == "float32" else {"dtype": dtype}
    if way == "accelerated":
        mxpool.accelerate(**precision)
    elif way == "converted":
        settings["convert"] = partial(mxpool.to_channels_last, **precision)
    elif precision:
        raise Unsupported
    return mxnet_networks.prepare(case, **settings)


def prepare(case: Case, **settings: Any) -> Timed:
    if case.is_network:
        return _network(case, **settings)
    params = {**case.params, "layout": case.layout}
    if case.interface == "numpy":
        x = case.data()
        dy = mxpool.ops.pool(x, **params)
        if case.train:
            return Timed(lambda: mxpool.ops.pool_vjp(x, **params)[1](dy))
        return Timed(lambda: mxpool.ops.pool(x, **params))
    if case.interface == "unpool":
        y, indices = mx.nd.Pooling(stock.array_of(case), return_indices=True, **params)
        size = case.shape[2:]
        return stock.differentiated(
            case, y, lambda: mxpool.max_unpool(y, indices, size, case.layout)
        )
    return stock.through_interface(case, "Pooling", params)
