"""A small converted model, against the original run layer by layer in float64 on the CPU."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

from mxpool.gluon.models import to_channels_last
from mxpool.ops.pooling.cases import difference

_SHAPE, _CLASSES = (4, 3, 32, 40), 10
#: A gradient's allows for the odd value that rounding moves across the corner of a ReLU.
_TOLERANCES = {"inference": 1e-4, "output": 1e-4, "gradient": 2e-2}


def _network(dtype: str, context: Any) -> Any:
    """A stem, a residual block, a depthwise and a pointwise layer and a head, with fixed values."""
    net = nn.HybridSequential()
    net.add(
        nn.Conv2D(64, 3, padding=1, use_bias=False, in_channels=_SHAPE[1]),
        nn.BatchNorm(in_channels=64),
        nn.Activation("relu"),
        nn.MaxPool2D(3, 2, 1),
        mx.gluon.model_zoo.vision.BasicBlockV1(64, 1, in_channels=64),
        nn.Conv2D(64, 3, 2, groups=64),
        nn.Conv2D(32, 1, activation="relu"),
        nn.GlobalAvgPool2D(),
        nn.Dense(_CLASSES),
    )
    net.infer_shape(mx.nd.empty(_SHAPE))
    net.cast(dtype)
    net.initialize(mx.init.Zero(), context)
    random = np.random.default_rng(0)
    for name, parameter in net.collect_params().items():
        values = random.uniform(-1, 1, parameter.shape)
        values *= np.sqrt(6 / values[0].size) if name.endswith("weight") else 0.2
        values += name.endswith(("gamma", "var"))
        parameter.set_data(mx.nd.array(values.astype(np.float32), context, dtype))
    return net


def _results(net: Any, images: np.ndarray, dtype: str, context: Any) -> dict[str, list[np.ndarray]]:
    x = mx.nd.array(images, context, dtype)
    dy = np.random.default_rng(1).standard_normal((len(images), _CLASSES), np.float32)
    inferred = net(x).asnumpy()
    with mx.autograd.record():
        y = net(x)
    y.backward(mx.nd.array(dy, context, dtype))
    learnt = (each for each in net.collect_params().values() if each.grad_req != "null")
    gradients = [each.grad().asnumpy() for each in learnt]
    return {"inference": [inferred], "output": [y.asnumpy()], "gradient": gradients}


def errors_on(context: Any) -> dict[str, tuple[float, float]]:
    """The largest error of each kind of result, and the most that it may be."""
    images = np.random.default_rng(2).standard_normal(_SHAPE, np.float32)
    expected = _results(_network("float64", mx.cpu()), images, "float64", mx.cpu())
    net = to_channels_last(_network("float32", context))
    net.hybridize()
    actual = _results(net, np.moveaxis(images, 1, -1), "float32", context)
    return {
        name: (float(np.max(list(map(difference, actual[name], expected[name])))), most)
        for name, most in _TOLERANCES.items()
    }
