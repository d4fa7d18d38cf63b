"""Runs a whole network and real networks' pooling layers, and saves results and times.

Run as a script, so that it does not import mxpool by itself: ``measure.py OUTPUT [--mxpool]``.
"""

import importlib
import pickle
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

BATCH = 4
MODEL = "resnet18_v1"
LAYERS: dict[str, tuple[tuple[int, int, int], dict[str, Any]]] = {
    "ResNet stem, max 3/2": ((64, 112, 112), {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}),
    "VGG, max 2/2": ((256, 56, 56), {"kernel": (2, 2), "stride": (2, 2)}),
    "Inception, avg 3/1": ((288, 35, 35), {"kernel": (3, 3), "pad": (1, 1), "pool_type": "avg"}),
    "DenseNet, avg 2/2": ((128, 56, 56), {"kernel": (2, 2), "stride": (2, 2), "pool_type": "avg"}),
    "ResNet head, global avg": ((2048, 7, 7), {"global_pool": True, "pool_type": "avg"}),
}


def milliseconds(step: Callable[[], object], wait: Callable[[], None]) -> float:
    samples = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(3):
            step()
        wait()
        samples.append((time.perf_counter() - start) / 3 * 1e3)
    return statistics.median(samples)


def measure(mx: Any, shape: tuple[int, ...], params: dict[str, Any]) -> tuple[Any, ...]:
    """The output, the gradient, and the time of the forward pass and of both passes."""
    random = np.random.default_rng(0)
    x = mx.nd.array(random.standard_normal(shape, np.float32))
    x.attach_grad()
    y = mx.nd.Pooling(x, **params)
    dy = mx.nd.array(random.standard_normal(y.shape, np.float32))

    def train() -> None:
        with mx.autograd.record():
            output = mx.nd.Pooling(x, **params)
        output.backward(dy)

    times = [
        milliseconds(step, mx.nd.waitall) for step in (lambda: mx.nd.Pooling(x, **params), train)
    ]
    return y.asnumpy(), x.grad.asnumpy(), *times


def measure_model(mx: Any) -> tuple[Any, ...]:
    """The same for a script that knows nothing of layouts, with its last layer's gradient."""
    mx.random.seed(0)
    net = mx.gluon.model_zoo.vision.get_model(MODEL)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    images = np.random.default_rng(0).standard_normal((BATCH, 3, 224, 224), np.float32)

    def predict() -> Any:
        return net(mx.nd.array(images)).asnumpy()

    def train() -> None:
        with mx.autograd.record():
            scores = net(mx.nd.array(images))
        scores.backward()

    scores = predict()
    train()
    gradient = net.output.weight.grad().asnumpy()
    return scores, gradient, *(milliseconds(step, mx.nd.waitall) for step in (predict, train))


def main() -> None:
    if "--mxpool" in sys.argv:
        importlib.import_module("mxpool").accelerate()
    mx = importlib.import_module("mxnet")
    results = {(f"All of {MODEL}", "NCHW"): measure_model(mx)}
    for name, ((channels, *plane), params) in LAYERS.items():
        for layout, shape in (("NCHW", (channels, *plane)), ("NHWC", (*plane, channels))):
            results[name, layout] = measure(mx, (BATCH, *shape), {**params, "layout": layout})
    with open(sys.argv[1], "wb") as file:
        pickle.dump(results, file)


if __name__ == "__main__":
    main()
