"""Running the operator through MXNet, and checking it against the reference."""

import mxnet as mx
import numpy as np
from arrays import BFLOAT16, INTEGERS, assert_close, sample
from reference import Reference


def ndarray(values, dtype="float32", ctx=None):
    if dtype == "bfloat16":
        return mx.nd.amp_cast(mx.nd.array(values, ctx), dtype=BFLOAT16)
    return mx.nd.array(values, ctx, dtype)


def first(outputs):
    return outputs[0] if isinstance(outputs, list | tuple) else outputs


def attach_ones(x, grad_req, dtype="float32"):
    """Give `x` a gradient that starts at 1, which shows what was written and what was added."""
    mx.autograd.mark_variables([x], [ndarray(np.ones(x.shape), dtype, x.context)], grad_req)


def check_pooling(values, params, dtype="float32", grad_req="write", ctx=None, pool=None):
    """`pool` is a function of an NDArray, by default the imperative operator."""
    pool = pool or (lambda x: mx.nd.Pooling(x, **params))
    reference, x = Reference(values, params, dtype), ndarray(values, dtype, ctx)
    outputs = pool(x)
    assert_close(first(outputs), reference.y, dtype)
    if params.get("return_indices"):
        assert outputs[1].dtype == np.int32
        np.testing.assert_array_equal(outputs[1].asnumpy(), reference.indices)
    if dtype in INTEGERS:
        return
    attach_ones(x, grad_req, dtype)
    with mx.autograd.record():
        y = first(pool(x))
    dy = sample(y.shape, seed=1)
    y.backward(ndarray(dy, dtype, ctx))
    assert_close(y, reference.y, dtype)
    assert_close(x.grad, reference.gradient(dy) + (grad_req == "add"), dtype)


class Layer(mx.gluon.HybridBlock):
    """A block for any function of (F, x)."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def hybrid_forward(self, F, x):
        return self.function(F, x)
