"""The real mxnet-cu112 on stand-in CUDA libraries: region pooling and resizing launch stock's
kernels, between transposes if they are channels-last. Nothing is computed on the "GPU"."""

import ctypes

import mxnet as mx
import pytest
from arrays import assert_close
from map_cases import KINDS, case, function, in_layout, run

import mxpool  # noqa: F401


def kernels_launched():
    mx.nd.waitall()
    return ctypes.c_int.in_dll(ctypes.CDLL("libcudart.so.11.0"), "kernels_launched").value


def launches(given, layout, flags):
    """Of the forward pass and of the backward pass; and the output's shape."""
    inputs = [mx.nd.array(x, mx.gpu()) for x in given.arranged(given.inputs, layout)]
    inputs[0].attach_grad()
    variables = (mx.sym.var(f"x{slot}") for slot in range(len(inputs)))
    graph = function(mx.sym, given.op)(*variables, **given.params, layout=layout)
    start = kernels_launched()
    with mx.autograd.record():
        if flags is None:
            y = function(mx.nd, given.op)(*inputs, **given.params, layout=layout)
        else:
            y = mx.nd.CachedOp(graph, flags)(*inputs)
    middle = kernels_launched()
    y.backward(mx.nd.empty(y.shape, mx.gpu()))
    return middle - start, kernels_launched() - middle, y.shape


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "flags", [None, [], [("static_alloc", True), ("static_shape", True)]], ids=str
)
def test_stocks_kernels_are_launched(kind, flags):
    given = case(kind, 0)
    first, last = (launches(given, layout, flags) for layout in ("NCHW", "NHWC"))
    assert 0 < first[0] <= last[0] - 2 and 0 < first[1] <= last[1] - 2
    output = run(given).output
    assert (first[2], last[2]) == (output.shape, in_layout(output, "NHWC").shape)


def test_what_stocks_kernels_cannot_take_is_refused_at_the_call():
    x, weight = mx.nd.empty((1, 2, 3, 3), mx.gpu()), mx.nd.empty((2, 1, 4, 4), mx.gpu())
    with pytest.raises(mx.MXNetError, match="num_filter is 0, but must be the number of channels"):
        mx.nd.UpSampling(x, weight, scale=2, sample_type="bilinear")
    with pytest.raises(mx.MXNetError, match="int32, which stock's GPU code does not take"):
        mx.nd.UpSampling(x.astype("int32"), scale=2, sample_type="nearest")


def test_the_cpu_works_with_this_wheel():
    given = case("ROIPooling", 0)
    assert_close(run(given, layout="NHWC").output, in_layout(run(given).output, "NHWC"))
