"""A real CUDA wheel on stand-in CUDA libraries, without CuPy: what reaches stock's GPU code.

No pooling is computed on the "GPU". The stage `unittest_gpu_dispatch` gives it its own process.
"""

import ctypes
import sys

import mxnet as mx
import numpy as np
import pytest
from arrays import sample
from driving import Layer, check_pooling

import mxpool

sys.modules["cupy"] = None
SHAPE = (2, 8, 8, 8)
MODES = pytest.mark.parametrize(
    "flags", [None, {"inline_limit": 0}, {"static_alloc": True, "static_shape": True}], ids=str
)


def kernels_launched():
    mx.nd.waitall()
    return ctypes.c_int.in_dll(mx.base._LIB, "kernels_launched").value


def both_passes(function, flags):
    """x is all 3, and dy all 5."""
    layer = Layer(function)
    layer.hybridize(flags is not None, **(flags or {}))
    x = mx.nd.array(np.full(SHAPE, 3), mx.gpu())
    x.attach_grad()
    with mx.autograd.record():
        y = layer(x)
    y.backward(mx.nd.array(np.full(y.shape, 5), mx.gpu()))
    return y.asnumpy().ravel(), x.grad.asnumpy().ravel()


@MODES
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("pool_type", ["max", "avg"])
@pytest.mark.parametrize(
    "window", [{"kernel": (2, 2)}, {"global_pool": True, "kernel": (1, 1)}], ids=str
)
def test_cudnn_gets_the_right_arrays(window, pool_type, layout, flags):
    y, dx = both_passes(
        lambda F, x: F.Pooling(x, pool_type=pool_type, layout=layout, **window), flags
    )
    assert y[0] == 4
    assert dx[:3].tolist() == [3, 4, 5]


@MODES
@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.Pooling(x, kernel=(2, 2), cudnn_off=True),
        lambda F, x: F.Pooling(x, kernel=(2, 2), pool_type="lp", p_value=2),
        lambda F, x: F.Pooling(x, global_pool=True),
        lambda F, x: F.contrib.AdaptiveAvgPooling2D(x, output_size=3),
    ],
)
def test_stocks_own_kernels_are_launched(function, flags):
    before = kernels_launched()
    both_passes(function, flags)
    assert kernels_launched() >= before + 2


@pytest.mark.parametrize(
    "params",
    [
        {"output_size": 3},
        {"kernel": (2, 2), "dilate": (2, 2)},
        {"kernel": (2, 2), "return_indices": True},
    ],
    ids=str,
)
def test_new_features_are_refused_at_the_call(params):
    with pytest.raises(mx.MXNetError, match=f"{list(params)[-1]}=.* but CuPy is not installed"):
        mx.nd.Pooling(mx.nd.empty(SHAPE, mx.gpu()), **params)


def test_unpooling_is_refused_at_the_call():
    x, indices = (mx.nd.empty(SHAPE, mx.gpu(), dtype) for dtype in ("float32", "int32"))
    with pytest.raises(mx.MXNetError, match=r"max_unpool needs .* but CuPy is not installed"):
        mxpool.max_unpool(x, indices, 16)


@pytest.mark.parametrize(
    "params", [{}, {"pool_type": "avg"}, {"pool_type": "lp", "p_value": 2}], ids=str
)
def test_the_cpu_works_with_this_wheel(params):
    check_pooling(sample(SHAPE), {"output_size": 3, "layout": "NHWC", **params})
