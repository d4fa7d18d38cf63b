"""Stock MXNet."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from case import Case, Timed, Unsupported

from . import mxnet_networks

VERSION = f"MXNet {mx.__version__}"


class _Layer(mx.gluon.HybridBlock):
    def __init__(self, name: str, params: dict[str, Any]) -> None:
        super().__init__()
        self.operator, self.settings = name, params

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return _operator(F, self.operator)(x, **self.settings)


def _operator(F: Any, name: str) -> Any:
    return F.Pooling if name == "Pooling" else getattr(F.contrib, name)


def array_of(case: Case) -> Any:
    x = mx.nd.array(data := case.data(), dtype=data.dtype)
    if case.dtype == "bfloat16":
        return mx.nd.amp_cast(x, dtype=np.dtype([("bfloat16", np.uint16)]))
    if case.interface == "onednn":
        channels, ones = case.shape[1], (1,) * case.rank
        weight = mx.nd.eye(channels).reshape(channels, channels, *ones)
        x = mx.nd.Convolution(x, weight, kernel=ones, num_filter=channels, no_bias=True)
    return x


def differentiated(case: Case, x: Any, forward: Any) -> Timed:
    y = forward()
    if not case.train:
        return Timed(forward, mx.nd.waitall)
    x.attach_grad()
    dy = y[0] if isinstance(y, list) else y

    def step() -> None:
        with mx.autograd.record():
            y = forward()
        (y[0] if isinstance(y, list) else y).backward(dy)

    return Timed(step, mx.nd.waitall)


def through_interface(case: Case, name: str, params: dict[str, Any]) -> Timed:
    x = array_of(case)
    if case.interface == "executor":
        graph = _operator(mx.sym, name)(mx.sym.var("x"), **params)
        gradients = [mx.nd.zeros_like(x)] if case.train else None
        executor = graph.bind(mx.cpu(), [x], gradients, "write" if case.train else "null")
        dy = executor.forward()[0].copy()
        if case.train:
            return Timed(lambda: (executor.forward(True), executor.backward(dy)), mx.nd.waitall)
        return Timed(executor.forward, mx.nd.waitall)
    if case.interface == "hybrid":
        layer = _Layer(name, params)
        layer.hybridize(static_alloc=True, static_shape=True)
        return differentiated(case, x, lambda: layer(x))
    operator = _operator(mx.nd, name)
    if case.interface == "npx" and name == "Pooling":
        x, operator = x.as_np_ndarray(), mx.npx.pooling
    return differentiated(case, x, lambda: operator(x, **params))


def prepare(case: Case, **settings: Any) -> Timed:
    if case.is_network:
        if case.dtype != "float32":
            raise Unsupported
        return mxnet_networks.prepare(case, **settings)
    name, params = "Pooling", {**case.params, "layout": case.layout}
    if case.interface in ("numpy", "unpool"):
        raise Unsupported
    if "output_size" in params:
        if params["pool_type"] == "avg" and case.layout == "NCHW":
            name, params = "AdaptiveAvgPooling2D", {"output_size": case.output_size}
        elif set(case.output_size) == {1}:
            params.update(output_size=mx.base._Null, global_pool=True)
        else:
            raise Unsupported
    try:
        timed = through_interface(case, name, params)
        timed.step(), timed.wait()
    except mx.MXNetError as error:
        raise Unsupported from error
    return timed
