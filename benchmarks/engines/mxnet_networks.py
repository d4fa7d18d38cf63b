"""Whole networks in MXNet, with the plugin or without. A step takes and gives NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from case import Case, Timed, Unsupported
from networks import store
from networks.build import loss_of

_SGD = {"learning_rate": store.LEARNING_RATE, "momentum": store.MOMENTUM, "wd": store.WEIGHT_DECAY}
#: Gives a step's outputs or its loss, and a parameter's gradient by name.
_Runner = tuple[Callable[[], list[Any]], Callable[[str], Any]]


def network(case: Case) -> tuple[Any, dict[str, Any]]:
    """The symbol, and its weights and statistics."""
    weights = {name: mx.nd.array(x) for name, x in np.load(store.weights_file(case)).items()}
    return mx.sym.load(str(store.symbol_file(case))), weights


def _gluon(case: Case, images: np.ndarray, convert: Any, interface: str) -> _Runner:
    symbol, weights = network(case)
    net = mx.gluon.SymbolBlock(symbol, mx.sym.var("data", dtype="float32"))
    net.collect_params().load_dict(weights, mx.cpu())
    net = convert(net) if convert else net
    flags = {} if interface == "plain" else {"static_alloc": True, "static_shape": True}
    if interface == "fused":
        net.optimize_for(mx.nd.array(images), backend="MKLDNN", **flags)
    else:
        net.hybridize(**flags)
    parameters = net.collect_params()

    def predict() -> list[Any]:
        outputs = net(mx.nd.array(images))
        return [outputs] if isinstance(outputs, mx.nd.NDArray) else outputs

    if not case.train:
        return predict, parameters.get
    variables = [mx.sym.var(f"output{index}", dtype="float32") for index in range(len(symbol))]
    loss = mx.gluon.SymbolBlock(loss_of(variables), variables)
    trainer = mx.gluon.Trainer(parameters, "sgd", _SGD)

    def train() -> list[Any]:
        with mx.autograd.record():
            value = loss(*predict())
        value.backward()
        trainer.step(1)
        return [value]

    return train, lambda name: parameters[name].grad()


def _module(case: Case, images: np.ndarray, convert: Any) -> _Runner:
    symbol, weights = network(case)
    symbol = convert(symbol) if convert else symbol
    symbol = mx.sym.make_loss(loss_of(symbol)) if case.train else symbol
    module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", images.shape)], for_training=case.train)
    module.set_params(weights, weights, allow_extra=True)
    if case.train:
        module.init_optimizer(optimizer="sgd", optimizer_params={**_SGD, "rescale_grad": 1})

    def step() -> list[Any]:
        module.forward(mx.io.DataBatch([mx.nd.array(images)]))
        if case.train:
            module.backward()
            module.update()
        return module.get_outputs()

    return step, lambda name: module._exec_group.execs[0].grad_dict[name]


def prepare(case: Case, interface: str = "static", convert: Any = None) -> Timed:
    """`convert` makes a model channels-last. `interface` is one of:

    - "static": Gluon, hybridized with static memory and shapes;
    - "plain": Gluon, hybridized without;
    - "fused": "static" after optimize_for("MKLDNN"), which is for inference only;
    - "module": Module, where stock fuses for inference by itself.
    """
    if interface == "fused" and case.train:
        raise Unsupported
    images = store.images(case, channels_last=bool(convert))
    if interface == "module":
        run, gradient = _module(case, images, convert)
    else:
        run, gradient = _gluon(case, images, convert, interface)

    def step() -> list[np.ndarray]:
        return [each.asnumpy() for each in run()]

    def results() -> list[np.ndarray]:
        if case.train:
            return [*step(), gradient(store.reference(case).first_weight).asnumpy()]
        return [np.moveaxis(y, -1, 1) if convert and y.ndim == 4 else y for y in step()]

    return Timed(step, mx.nd.waitall, results)
