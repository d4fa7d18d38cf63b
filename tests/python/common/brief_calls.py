"""Every way in which a call may run on its caller's thread. The stage `valgrind` watches this."""

import math

import mxnet as mx

import mxpool  # noqa: F401

AVERAGE = {"kernel": (2, 2), "stride": (2, 2), "pool_type": "avg"}

for storage in ("default", "row_sparse"):
    for pending in (False, True):  # then the engine may have to queue the call
        x = mx.nd.ones((1, 2, 4, 4)).tostype(storage)
        x.attach_grad()
        if not pending:
            mx.nd.waitall()
        assert mx.nd.Pooling(x, **AVERAGE).sum() == 8
        assert mx.nd.Pooling(x, out=mx.nd.zeros((1, 2, 2, 2), stype=storage), **AVERAGE).sum() == 8
        with mx.autograd.record():
            y = mx.nd.Pooling(x, **AVERAGE)
            (dx,) = mx.autograd.grad(y.sin(), [x], create_graph=True)
        dx.backward()
        assert math.isclose(x.grad.asnumpy().sum(), -8 * math.sin(1), rel_tol=1e-5)
mx.nd.waitall()
