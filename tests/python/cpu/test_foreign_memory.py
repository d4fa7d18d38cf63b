"""Arrays that are sparse, or whose memory others can write."""

import ctypes
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, noise

import mxpool

HALVE = {"kernel": (2, 2), "stride": (2, 2)}
POINTWISE = {"kernel": (1, 1), "num_filter": 16, "no_bias": True}


def convolved(x, **params):
    return mx.nd.Convolution(x, mx.nd.array(noise((16, 16, 1, 1))), **POINTWISE, **params)


OPERATORS = {
    "avg": lambda x, **k: mx.nd.Pooling(x, pool_type="avg", **HALVE, **k),
    "max": lambda x, **k: mx.nd.Pooling(x, pool_type="max", **HALVE, **k),
    "in oneDNN's format": lambda x, **k: mx.nd.Pooling(convolved(x), **HALVE, **k),
    "convolution": lambda x, **k: convolved(x, layout="NHWC", weight_layout="OIHW", **k),
    "transpose": lambda x, **k: mx.nd.contrib.MoveChannels(x, to="last", **k),
}
#: One that runs on the caller's thread, and one that goes to the engine's.
SIZES = pytest.mark.parametrize("shape", [(2, 16, 4, 16), (32, 16, 128, 16)], ids=str)


@SIZES
@pytest.mark.parametrize("storage", ["default", "row_sparse"])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_sparse_gradient(name, storage, shape):
    gradients = []
    for data, gradient in (("default", "default"), (storage, "row_sparse")):
        x = mx.nd.array(noise(shape)).tostype(data)
        x.attach_grad(stype=gradient)
        with mx.autograd.record():
            y = OPERATORS[name](x)
        y.backward(mx.nd.array(noise(y.shape, 1)))
        gradients.append(x.grad)
    assert gradients[1].stype == "row_sparse"
    assert_near(*gradients)


@SIZES
@pytest.mark.parametrize("name", OPERATORS)
def test_a_sparse_out(name, shape):
    x = mx.nd.array(noise(shape))
    expected = OPERATORS[name](x)
    out = mx.nd.sparse.zeros("row_sparse", expected.shape)
    OPERATORS[name](x, out=out)
    assert_near(out, expected)


def test_a_sparse_gradient_of_data_in_onednns_format():
    gradients = []
    for storage in ("default", "row_sparse"):
        x = convolved(mx.nd.array(noise((2, 16, 4, 6))))
        x.attach_grad(stype=storage)
        with mx.autograd.record():
            y = mx.nd.Pooling(x, **HALVE)
        y.backward(mx.nd.array(noise(y.shape, 1)))
        gradients.append(x.grad)
    assert_near(*gradients)


def test_numpys_memory_stays_in_numpys_order():
    x, result = convolved(mx.nd.array(noise((2, 16, 4, 6)))), np.zeros((2, 16, 2, 3), np.float32)
    mx.nd.Pooling(x, out=mx.nd.from_numpy(result), **HALVE).wait_to_read()
    assert_near(result, mxpool.ops.pool(x.asnumpy(), **HALVE))


def test_the_checks_in_mxnets_headers_cannot_abort_the_bridge():
    library = Path(mxpool.native.loader.bridge()._name).read_bytes()
    assert b"Check failed" in library and b"\0abort\0" not in library


def pointer_in(capsule):
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.cast(tensor, ctypes.POINTER(ctypes.POINTER(ctypes.c_float)))[0]


@pytest.mark.parametrize("export", ["to_dlpack_for_write", "to_dlpack_for_read"])
def test_a_weight_that_is_written_through_dlpack(export):
    x, weight = mx.nd.ones((1, 2, 2, 16)), mx.nd.zeros((16, 1, 1, 16))

    def total():
        return mx.nd.Convolution(x, weight, layout="NHWC", **POINTWISE).sum().asscalar()

    assert total() == 0
    capsule = getattr(weight[:8], export)()
    for value in (1, 2, 3):
        pointer_in(capsule)[0] = value
        assert total() == 4 * value
    pointer_in(capsule)[0] = 4
    del capsule
    assert total() == total() == 16
