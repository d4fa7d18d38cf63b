"""Arrays that a convolution left in one of oneDNN's own formats."""

import os

import mxnet as mx
import numpy as np
import pytest
from arrays import assert_close, sample
from driving import Layer, attach_ones, check_pooling, ndarray
from processes import python, script
from reference import Reference

import mxpool  # noqa: F401

PARAMS = [
    {"kernel": 3, "stride": 2, "pad": 1},
    {"kernel": 2, "stride": 2, "pool_type": "avg"},
    {"kernel": 2, "pool_type": "lp", "p_value": 2},
    {"kernel": 2, "return_indices": True},
    {"output_size": 3, "pool_type": "avg"},
    {"global_pool": True},
    {"global_pool": True, "pool_type": "avg"},
]


def in_rank(params, rank):
    return {k: (v,) * rank if k in ("kernel", "stride", "pad") else v for k, v in params.items()}


def convolved(x):
    """The same values, and on the way back the same gradient, in the format that oneDNN likes."""
    channels, ones = x.shape[1], (1,) * (x.ndim - 2)
    weight = mx.nd.eye(channels).reshape(channels, channels, *ones)
    return mx.nd.Convolution(x, weight, kernel=ones, num_filter=channels, no_bias=True)


@pytest.mark.parametrize("params", PARAMS, ids=str)
@pytest.mark.parametrize("shape", [(2, 32, 9), (2, 16, 9, 10), (1, 24, 9, 10), (2, 64, 4, 5, 6)])
@pytest.mark.parametrize("formatted", ["x", "dy", "both"])
def test_values_and_gradients(params, shape, formatted, backend):
    params = in_rank(params, len(shape) - 2)

    def pool(x):
        outputs = mx.nd.Pooling(x if formatted == "dy" else convolved(x), **params)
        if formatted == "x" or "return_indices" in params:
            return outputs
        return convolved(outputs)

    check_pooling(sample(shape), params, pool=pool)


@pytest.mark.parametrize("params", PARAMS[:3], ids=str)
@pytest.mark.parametrize("gradient_is_formatted", [False, True])
@pytest.mark.parametrize("x_is_formatted", [False, True])
def test_adding_to_a_gradient_in_any_format(params, x_is_formatted, gradient_is_formatted):
    params, values = in_rank(params, 2), sample((2, 32, 9, 10))
    x, dx = ndarray(values), ndarray(values)
    x, dx = convolved(x) if x_is_formatted else x, convolved(dx) if gradient_is_formatted else dx
    mx.autograd.mark_variables([x], [dx], "add")
    with mx.autograd.record():
        y = mx.nd.Pooling(x, **params)
    y.backward(y)
    reference = Reference(values, params)
    assert_close(dx, values + reference.gradient(reference.y))


def test_views_of_a_formatted_array():
    params, values = in_rank(PARAMS[0], 2), sample((3, 32, 9, 10))
    x = convolved(ndarray(values))
    assert_close(mx.nd.Pooling(x[1:], **params), Reference(values[1:], params).y)
    reshaped = values.reshape(6, 16, 10, 9)
    assert_close(mx.nd.Pooling(x.reshape(reshaped.shape), **params), Reference(reshaped, params).y)
    expected, whole = Reference(values, params).y, mx.nd.zeros((4, 32, 5, 5))
    mx.nd.Pooling(x, out=whole[1:], **params)
    assert_close(whole[1:], expected)


def test_writing_over_the_formatted_input():
    params, values = {"kernel": (3, 3), "pad": (1, 1)}, sample((2, 32, 9, 10))
    x = convolved(ndarray(values))
    mx.nd.Pooling(x, out=x, **params)
    assert_close(x, Reference(values, params).y)


def test_a_formatted_array_read_as_channels_last():
    params = {"kernel": (2, 2), "layout": "NHWC"}
    check_pooling(
        sample((2, 32, 9, 10)), params, pool=lambda x: mx.nd.Pooling(convolved(x), **params)
    )


@pytest.mark.parametrize("flags", [{}, {"static_alloc": True, "static_shape": True}], ids=str)
def test_a_network_whose_buffers_are_reused(flags):
    def network(F, x):
        for params in PARAMS[:3]:
            weight = F.eye(32).reshape((32, 32, 1, 1))
            x = F.Convolution(x, weight, kernel=(1, 1), num_filter=32, no_bias=True)
            x = F.Pooling(x, **in_rank(params, 2))
        return x.flatten()

    values = np.abs(sample((2, 32, 19, 18)))
    references = [Reference(values, in_rank(PARAMS[0], 2))]
    for params in PARAMS[1:3]:
        references.append(Reference(references[-1].y, in_rank(params, 2)))
    gradient = np.ones(references[-1].y.shape)
    for reference in reversed(references):
        gradient = reference.gradient(gradient)
    layer, x = Layer(network), ndarray(values)
    layer.hybridize(**flags)
    attach_ones(x, "write")
    for _ in range(2):
        with mx.autograd.record():
            y = layer(x)
        y.backward()
        assert_close(y, references[-1].y.reshape(2, -1))
        assert_close(x.grad, gradient)


def test_pooling_adds_no_reorder_and_keeps_the_format():
    source = """
        import sys, mxpool, mxnet as mx
        x = mx.nd.ones((2, 32, 12, 12))
        weight = mx.nd.ones((32, 32, 3, 3))
        for _ in range(2):
            x = mx.nd.Convolution(x, weight, kernel=(3, 3), pad=(1, 1), num_filter=32, no_bias=True)
            if sys.argv[1] == "pool":
                x = mx.nd.Pooling(x, kernel=(3, 3), pad=(1, 1))
        x.wait_to_read()
    """
    plain, pooled = (script(source, mode, DNNL_VERBOSE=1) for mode in ("plain", "pool"))
    assert pooled.count("exec,cpu,convolution") == 2
    assert pooled.count("exec,cpu,reorder") <= plain.count("exec,cpu,reorder")


def test_training_puts_back_a_weight_that_stocks_inference_has_formatted():
    source = """
        import mxnet as mx, mxpool
        net, x = mx.gluon.nn.Conv2D(32, 3, in_channels=32), mx.nd.ones((1, 32, 32, 32))
        net.initialize()
        expected = net(x).transpose((0, 2, 3, 1)).asnumpy()
        net = mxpool.to_channels_last(net)
        net.hybridize()
        for _ in range(2):
            print("step", flush=True)
            with mx.autograd.record():
                y = net(x)
            y.backward()
            mx.nd.waitall()
            assert abs(y.asnumpy() - expected).max() < 1e-4
    """
    _, first, second = script(source, MKLDNN_VERBOSE=1).split("step")
    stocks_reorder = "dnnl_verbose,exec,cpu,reorder"
    assert stocks_reorder in first and stocks_reorder not in second


@pytest.mark.skipif("DNNL_MAX_CPU_ISA" in os.environ, reason="this is the rerun")
def test_other_formats():
    """oneDNN picks its format by the instruction set."""
    python("-m", "pytest", "-q", "-pno:cacheprovider", __file__, DNNL_MAX_CPU_ISA="AVX2")
