"""Small inputs with their right values. Those with a `stock` field are ones that stock gets wrong.

Non-finite values are strings, and {"runs": [[count, value], ...]} abbreviates a long array. `input`
says that the array is a view, made before (`*_view`) or inside (`recorded_*`) autograd.record.
"""

import json
from pathlib import Path

import mxnet as mx
import numpy as np
from arrays import assert_close
from driving import attach_ones, ndarray

CASES = json.loads((Path(__file__).parent / "cases.json").read_text())


def _array(values, shape):
    if isinstance(values, dict):
        values = np.repeat(*zip(*((value, count) for count, value in values["runs"]), strict=True))
    return np.array(values, np.float64).reshape(shape)


def uses_numpy_shapes(case):
    return case.get("np_shape", False) or case["op"] == "npx.pooling"


def data_of(case):
    return ndarray(_array(case["data"], case["shape"]), case["dtype"])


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
    dy = ndarray(_array(case["out_grad"], case["out_shape"]), case["dtype"])
    y.backward(dy, train_mode=case.get("train_mode", True))
    gradient = x.grad[1:] if kind == "recorded_slice" else x.grad
    assert_close(y, _array(case["expected_out"], case["out_shape"]), case["dtype"])
    assert_close(gradient, _array(case["expected_grad"], case["shape"]), case["dtype"])
