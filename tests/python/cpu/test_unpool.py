import mxnet as mx
import numpy as np
import pytest
from arrays import FLOATS, LAYOUTS, assert_close, numbers, sample, shape_in
from driving import attach_ones, ndarray

import mxpool
from mxpool.gluon import nn


def planes(array, layout):
    array = np.moveaxis(array, -1, 1) if layout.endswith("C") else array
    return array.reshape(*array.shape[:2], -1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("channels", "grad_req"), [(3, "write"), (70, "add")])
def test_values_and_gradient(layout, dtype, channels, grad_req):
    rank, spatial = len(layout) - 2, (5, 12, 30)[-(len(layout) - 2) :]
    x = ndarray(sample(shape_in(layout, 1 + channels % 2, channels, spatial)), dtype)
    window = {"kernel": (3,) * rank, "stride": (2,) * rank, "pad": (0,) * (rank - 1) + (3,)}
    y, indices = mx.nd.Pooling(x, return_indices=True, layout=layout, **window)
    attach_ones(y, grad_req, dtype)
    with mx.autograd.record():
        restored = mxpool.max_unpool(y, indices, spatial, layout)
    d_restored = sample(x.shape, seed=1)
    restored.backward(ndarray(d_restored, dtype))

    where = planes(indices.asnumpy(), layout)
    assert (where == -1).any()
    expected = np.zeros((*where.shape[:2], np.prod(spatial) + 1))  # index -1 lands on the spare end
    np.put_along_axis(expected, where, planes(numbers(y), layout), axis=-1)
    assert_close(planes(numbers(restored), layout), expected[..., :-1], dtype)
    gathered = np.take_along_axis(planes(d_restored, layout), where, axis=-1) * (where >= 0)
    assert_close(planes(numbers(y.grad), layout), gathered + (grad_req == "add"), dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("hybridized", [False, True])
@pytest.mark.parametrize("numpy_mode", [False, True])
def test_blocks_keep_each_maximum_in_place(layout, hybridized, numpy_mode):
    rank = len(layout) - 2

    class RoundTrip(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.pool = getattr(nn, f"MaxPool{rank}D")(layout=layout, return_indices=True)
            self.unpool = getattr(nn, f"MaxUnpool{rank}D")(layout=layout)

        def hybrid_forward(self, F, x):
            return self.unpool(*self.pool(x))

    shape = shape_in(layout, 2, 3, (4, 6, 8))
    values = 1 + np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype("f")
    mx.npx.set_np(numpy_mode, numpy_mode)
    try:
        x, block = mx.np.array(values) if numpy_mode else ndarray(values), RoundTrip()
        block.hybridize(hybridized, inline_limit=0)
        x.attach_grad()
        with mx.autograd.record():
            y = block(x)
        y.backward()
    finally:
        mx.npx.reset_np()
    kept = y.asnumpy() != 0
    assert type(y) is type(x) and kept.sum() == kept.size // 2**rank
    assert_close(y, values * kept)
    assert_close(x.grad, kept)


def test_symbol():
    y, indices = mx.sym.Pooling(mx.sym.var("x"), kernel=2, stride=2, return_indices=True)
    graph = mx.sym.load_json(mxpool.max_unpool(y, indices, 5).tojson())
    (result,) = graph.eval(x=mx.nd.array([[[1, 2, 4, 3, 9]]]))
    assert result.asnumpy().tolist() == [[[0, 2, 4, 0, 0]]]


@pytest.mark.parametrize("index", [4, -2, 2**31 - 1, -(2**31)])
def test_an_index_out_of_range_is_an_error_and_no_write(index):
    indices = mx.nd.array([[[0, index], [1, 2]]], dtype="int32")
    whole = mx.nd.full((3, 2, 4), 7)
    with pytest.raises(mx.MXNetError, match="indices has an entry"):
        mx.nd.contrib.MaxUnpool(mx.nd.ones((1, 2, 2)), indices, output_size=4, out=whole[1:2])
        whole.wait_to_read()
    assert whole.asnumpy()[::2].tolist() == [[[7] * 4] * 2] * 2


@pytest.mark.parametrize(
    ("shape", "dtype", "size", "message"),
    [
        ((1, 2, 3), "int32", 4, "indices has shape"),
        ((1, 2, 2), "float32", 4, "indices has dtype float32"),
        ((1, 2, 2), "int32", (4, 4), "output_size is"),
        ((1, 2, 2), "int32", 0, "output_size is"),
        ((1, 2, 2), "int32", None, "output_size is missing"),
    ],
)
def test_bad_arguments(shape, dtype, size, message):
    with pytest.raises(mx.MXNetError, match=message):
        mxpool.max_unpool(mx.nd.ones((1, 2, 2)), mx.nd.zeros(shape, dtype=dtype), size)
