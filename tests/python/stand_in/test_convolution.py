"""A real CUDA wheel on stand-in CUDA libraries: channels-last convolution reaches cuDNN."""

import mxnet as mx
import numpy as np
import pytest
from convolving import check_convolution

import mxpool  # noqa: F401

PARAMS = {"kernel": (1, 1), "num_filter": 4, "layout": "NHWC"}


def on_gpu(shape, value):
    array = mx.nd.array(np.full(shape, value), mx.gpu())
    array.attach_grad()
    return array


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "op, operands",
    [("Convolution", [[3, 7], [7, 5], [3, 5]]), ("Deconvolution", [[7, 3], [5, 7], [5, 3]])],
)
def test_cudnn_gets_the_right_arrays(op, operands, compiled):
    x, weight, bias = on_gpu((2, 3, 5, 4), 3), on_gpu((4, 1, 1, 4), 7), on_gpu(4, 1)
    graph = getattr(mx.sym, op)(mx.sym.var("x"), no_bias=False, **PARAMS)
    with mx.autograd.record():
        if compiled:
            y = mx.nd.CachedOp(graph, [("static_alloc", True)])(x, weight, bias)
        else:
            y = getattr(mx.nd, op)(x, weight, bias, no_bias=False, **PARAMS)
    y.backward(on_gpu(y.shape, 5))
    assert [each.asnumpy().ravel()[:2].tolist() for each in (y, x.grad, weight.grad)] == operands


def test_what_cudnn_cannot_take_is_refused_at_the_call():
    x, weight = on_gpu((2, 3, 5, 4), 3), on_gpu((4, 4, 1, 1), 7)
    with pytest.raises(mx.MXNetError, match="weight_layout is 'OIHW', but stock's GPU code"):
        mx.nd.Convolution(x, weight, no_bias=True, weight_layout="OIHW", **PARAMS)
    with pytest.raises(mx.MXNetError, match="CPU only"):
        mx.nd.contrib.MoveChannels(x, to="first")


def test_the_cpu_works_with_this_wheel():
    check_convolution("Convolution", (2, 12, 12, 64), {"kernel": (3, 3), "num_filter": 64})
