"""The families that GluonCV lacks, as symbols."""

from __future__ import annotations

from typing import Any

import mxnet as mx


def _layer(
    x: Any, width: int, kernel: int = 1, stride: int = 1, groups: int = 1, act: str = ""
) -> Any:
    """A padded convolution, BatchNorm, and "relu", "prelu" or no activation."""
    window = {"kernel": (kernel,) * 2, "stride": (stride,) * 2, "pad": (kernel // 2,) * 2}
    x = _norm(mx.sym.Convolution(x, num_filter=width, num_group=groups, no_bias=True, **window))
    if act == "prelu":
        return mx.sym.LeakyReLU(x, act_type="prelu")
    return mx.sym.Activation(x, act_type=act) if act else x


def _norm(x: Any) -> Any:
    return mx.sym.BatchNorm(x, fix_gamma=False, eps=1e-5)


def shufflenet_v2(x: Any, widths: tuple[int, int, int]) -> Any:
    def branch(x: Any, width: int, stride: int) -> Any:
        x = _layer(_layer(x, width, act="relu"), width, 3, stride, groups=width)
        return _layer(x, width, act="relu")

    def shuffled(left: Any, right: Any) -> Any:
        halves = mx.sym.concat(left, right, dim=1).reshape((0, -4, 2, -1, -2))
        return halves.swapaxes(1, 2).reshape((0, -3, -2))

    before = 24
    x = _layer(x, before, 3, 2, act="relu")
    x = mx.sym.Pooling(x, pool_type="max", kernel=(3, 3), stride=(2, 2), pad=(1, 1))
    for width, units in zip(widths, (4, 8, 4), strict=True):
        left = _layer(_layer(x, before, 3, 2, groups=before), width // 2, act="relu")
        x, before = shuffled(left, branch(x, width // 2, 2)), width
        for _ in range(units - 1):
            left, right = mx.sym.split(x, num_outputs=2, axis=1)
            x = shuffled(left, branch(right, width // 2, 1))
    x = mx.sym.Pooling(_layer(x, 1024, act="relu"), pool_type="avg", global_pool=True)
    return mx.sym.FullyConnected(x, num_hidden=1000)


def mobilefacenet(x: Any) -> Any:
    """For 112x112 faces."""

    def bottleneck(x: Any, wide: int, width: int, stride: int) -> Any:
        x = _layer(_layer(x, wide, act="prelu"), wide, 3, stride, groups=wide, act="prelu")
        return _layer(x, width)

    x = _layer(_layer(x, 64, 3, 2, act="prelu"), 64, 3, groups=64, act="prelu")
    for first, wide, width, units in (128, 128, 64, 4), (256, 256, 128, 6), (512, 256, 128, 2):
        x = bottleneck(x, first, width, 2)
        for _ in range(units):
            x = x + bottleneck(x, wide, width, 1)
    x = _layer(x, 512, act="prelu")
    x = mx.sym.Convolution(x, num_filter=512, num_group=512, kernel=(7, 7))
    return mx.sym.FullyConnected(x, num_hidden=128)


def face_resnet(x: Any, units: tuple[int, ...]) -> Any:
    """The residual network of ArcFace, with BatchNorm before each unit and PReLU within it."""
    x = _layer(x, 64, 3, act="prelu")
    for width, count in zip((64, 128, 256, 512), units, strict=True):
        for stride in (2, *[1] * (count - 1)):
            y = _layer(_layer(_norm(x), width, 3, act="prelu"), width, 3, stride)
            x = y + (x if stride == 1 else _layer(x, width, 1, stride))
    return mx.sym.FullyConnected(_norm(x), num_hidden=512)
