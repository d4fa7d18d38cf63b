"""Stock MXNet."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import mxnet as mx
import numpy as np
from case import Case, Timed, Unsupported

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


def whole_model(case: Case) -> Timed:
    net, x = mx.gluon.model_zoo.vision.get_model(case.params["model"]), array_of(case)
    net.initialize()
    net.hybridize(static_alloc=True, static_shape=True)
    return differentiated(case, x, lambda: net(x))


def network_step(case: Case, net: Any, x: Any) -> Timed:
    """A prediction, or a whole training step: forward, loss, backward and an SGD update.

    Each takes a NumPy array, and reads the scores or the loss back.
    """
    images = x.asnumpy()
    if not case.train:
        return Timed(lambda: net(mx.nd.array(images)).asnumpy())
    loss, labels = mx.gluon.loss.SoftmaxCrossEntropyLoss(), mx.nd.arange(case.shape[0])
    loss.hybridize()
    # So slow that the weights stay as they are drawn, and clear of subnormal numbers.
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-9})

    def step() -> None:
        with mx.autograd.record():
            value = loss(net(mx.nd.array(images)), labels)
        value.backward()
        trainer.step(case.shape[0])
        value.asnumpy()

    return Timed(step, mx.nd.waitall)


def initialized(net: Any, case: Case) -> tuple[Any, Any]:
    """The network with weights that keep its activations of order 1, and an input for it."""
    net.initialize(mx.init.MSRAPrelu("in", slope=0))
    x = array_of(case) / 100
    net(x[:1]).wait_to_read()
    return net, x


def best_channels_first(case: Case) -> Timed:
    """The quickest way that stock has to run a network: static, and fused for inference."""
    net = mx.gluon.model_zoo.vision.get_model(case.params["model"])
    net, x = initialized(net, replace(case, channels_last=False))
    if case.train:
        net.hybridize(static_alloc=True, static_shape=True)
    else:
        net.optimize_for(x, backend="MKLDNN", static_alloc=True, static_shape=True)
    return network_step(case, net, x)


def plain_script(case: Case) -> Timed:
    net, x = initialized(mx.gluon.model_zoo.vision.get_model(case.params["model"]), case)
    net.hybridize()
    return network_step(case, net, x)


def prepare(case: Case) -> Timed:
    if case.interface == "script":
        return plain_script(case)
    if case.interface == "model":
        return best_channels_first(case) if case.channels_last else whole_model(case)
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
