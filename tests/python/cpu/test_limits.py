"""Past a limit, a refusal that allocates nothing. Below it, the right result."""

import mxnet as mx
import numpy as np
import pytest
from arrays import assert_close, sample
from processes import script
from reference import Reference

from mxpool import ops
from mxpool.ops.pooling.params import MAX_WINDOW

PAST_THE_LIMITS = {
    "pad is": {"kernel": (2, 2), "pad": (2**30, 0)},
    "pad_end is": {"kernel": (2, 2), "pad_end": (2**27, 0)},
    "stride is": {"kernel": (2, 2), "stride": (2**31 - 1, 1)},
    "kernel is": {"kernel": (2**31 - 1, 1), "pooling_convention": "same"},
    "dilate is": {"kernel": (2**15, 1), "dilate": (2**15, 1), "pooling_convention": "same"},
    "output_size is": {"output_size": 10**9},
    "one image of either": {"output_size": 10**5},
}


def test_refusals_come_at_the_call_and_take_no_memory():
    source = f"""
        import resource, numpy as np, mxpool, mxnet as mx, pytest
        x = mx.nd.ones((2, 8, 8, 8))
        mx.nd.Pooling(x, kernel=(2, 2)).wait_to_read()
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        before = peak()
        for message, params in {PAST_THE_LIMITS}.items():
            with pytest.raises(mx.MXNetError, match=message):
                mx.nd.Pooling(x, **params)
            with pytest.raises(ValueError, match=message):
                mxpool.ops.pool(x.asnumpy(), **params)
        with pytest.raises(mx.MXNetError, match="an array of MXNet's may hold"):
            mx.nd.Pooling(x, output_size=20_000)
        with pytest.raises(mx.MXNetError, match="an array of MXNet's may hold"):
            mxpool.max_unpool(x, x.astype("int32"), 20_000)
        print(peak() - before)
    """
    assert float(script(source)) < 20


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("pool_type", ["max", "avg"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel": (2, 2), "stride": (MAX_WINDOW, MAX_WINDOW)},
        {"kernel": (2, 2), "stride": (MAX_WINDOW - 1,) * 2, "pad": (MAX_WINDOW,) * 2},
        {"kernel": (2, 2), "dilate": (MAX_WINDOW - 1,) * 2, "pooling_convention": "same"},
        {"kernel": (2, 3), "dilate": (MAX_WINDOW - 1, 2**26), "pad": (2**27, 2**26)},
    ],
    ids=str,
)
def test_windows_at_the_limit(window, pool_type, layout):
    values, params = sample((2, 20, 21, 22)), {**window, "pool_type": pool_type, "layout": layout}
    reference = Reference(values, params)
    y, pull_back = ops.pool_vjp(values.astype(np.float32), **params)
    assert_close(y, reference.y)
    dy = sample(y.shape, seed=1)
    assert_close(pull_back(dy), reference.gradient(dy))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_tensor_over_2_gib(layout):
    params = {"kernel": (4, 4), "stride": (4, 4), "layout": layout}
    x = mx.nd.zeros((2060, 64, 64, 64))
    assert 4 * x.size > 2**31
    last = sample((1, *x.shape[1:]))
    x[-1:] = mx.nd.array(last)
    x.attach_grad()
    with mx.autograd.record():
        y = mx.nd.Pooling(x, **params)
    y.backward(y)
    reference = Reference(last, params)
    assert_close(y[-1:], reference.y)
    assert_close(x.grad[-1:], reference.gradient(reference.y))
    assert not y[:-1].asnumpy().any()
