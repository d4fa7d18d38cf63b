"""Runs the cases of `case_data` through MXNet."""

import mxnet as mx
from arrays import assert_close
from case_data import array_of
from driving import attach_ones, ndarray


def uses_numpy_shapes(case):
    return case.get("np_shape", False) or case["op"] == "npx.pooling"


def data_of(case):
    return ndarray(array_of(case["data"], case["shape"]), case["dtype"])


def call(case, x, F=mx.nd):
    if case["op"] == "npx.pooling":
        return F.npx.pooling(x.as_np_ndarray(), **case["params"]).as_nd_ndarray()
    operator = F.Pooling if case["op"] == "Pooling" else F.contrib.AdaptiveAvgPooling2D
    return operator(x, **case["params"])


def check(case, pool):
    x, kind = data_of(case), case.get("input")
    if kind == "reshape_view":
        x = x.flatten().copy().reshape(case["shape"])
    elif kind in ("slice_view", "recorded_slice"):
        x = mx.nd.concat(x * 0, x, dim=0)
        x = x[1:] if kind == "slice_view" else x
    attach_ones(x, case["grad_req"], case["dtype"])
    with mx.autograd.record(train_mode=case.get("train_mode", True)):
        y = pool(x[1:] if kind == "recorded_slice" else x)
    dy = ndarray(array_of(case["out_grad"], case["out_shape"]), case["dtype"])
    y.backward(dy, train_mode=case.get("train_mode", True))
    gradient = x.grad[1:] if kind == "recorded_slice" else x.grad
    assert_close(y, array_of(case["expected_out"], case["out_shape"]), case["dtype"])
    assert_close(gradient, array_of(case["expected_grad"], case["shape"]), case["dtype"])
