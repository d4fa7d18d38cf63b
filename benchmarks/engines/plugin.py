"""mxpool."""

from __future__ import annotations

import mxnet as mx
from case import Case, Timed

import mxpool

from . import stock

VERSION = f"mxpool {mxpool.__version__}"


def prepare(case: Case) -> Timed:
    mxpool.accelerate(case.interface == "script")
    if case.interface == "script":
        return stock.plain_script(case)
    if case.interface == "model" and case.channels_last:
        net = mxpool.gluon.model_zoo.get_model(case.params["model"], channels_last=True)
        net, x = stock.initialized(net, case)
        net.hybridize(static_alloc=True, static_shape=True)
        return stock.network_step(case, net, x)
    if case.interface == "model":
        return stock.whole_model(case)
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
