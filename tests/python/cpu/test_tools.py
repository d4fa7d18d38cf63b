"""MXNet's own tools, on small networks with every kind of pooling."""

import json
import logging

import mxnet as mx
import numpy as np
import pytest
from arrays import numbers
from models import HAS_AVX512
from mxnet.contrib import amp
from mxnet.contrib.quantization import quantize_net
from mxnet.gluon import nn as stock
from processes import script

from mxpool.gluon import nn

SHAPE = (4, 3, 16, 18)
POOLINGS = {
    "stock max": (lambda: nn.MaxPool2D(3, 2, ceil_mode=True), True),
    "stock avg": (lambda: nn.AvgPool2D(2), True),
    "stock global": (lambda: nn.GlobalAvgPool2D(), True),
    "avg that sticks out": (lambda: nn.AvgPool2D(3, 2, ceil_mode=True), False),
    "channels-last": (lambda: nn.MaxPool2D(layout="NHWC"), False),
    "adaptive": (lambda: nn.AdaptiveAvgPool2D((3, 5)), False),
    "adaptive channels-last": (lambda: nn.AdaptiveMaxPool2D(3, layout="NHWC"), False),
    "dilated": (lambda: nn.MaxPool2D(3, 1, dilation=2), False),
    "same": (lambda: nn.AvgPool2D(2, 1, padding="same"), False),
    "divisor": (lambda: nn.AvgPool2D(divisor=3), False),
    "lp": (lambda: nn.LpPool2D(), False),
}


@pytest.fixture(params=POOLINGS)
def kind(request):
    return request.param


@pytest.fixture
def network(kind):
    """The network, its input, and its float32 output."""
    mx.random.seed(0)
    net = stock.HybridSequential()
    net.add(stock.Conv2D(16, 3, padding=1), stock.Activation("relu"), POOLINGS[kind][0]())
    net.add(stock.Conv2D(8, 1), stock.Flatten(), stock.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    x = mx.nd.random.uniform(shape=SHAPE)
    return net, x, net(x).asnumpy()


def assert_within(actual, expected, fraction):
    assert np.abs(numbers(actual) - expected).max() <= fraction * np.abs(expected).max()


def graph_of(net):
    return net(mx.sym.var("data"))


@pytest.mark.parametrize("mode", ["full", "smart"])
def test_quantize_net(network, kind, mode):
    net, x, expected = network
    data = mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(x, x), SHAPE[0])
    quantized = quantize_net(
        net, quantize_mode=mode, calib_data=data, calib_mode="naive", logger=logging.getLogger()
    )
    assert_within(quantized(x), expected, 0.05)
    operators = {node["op"] for node in json.loads(quantized._cached_graph[1].tojson())["nodes"]}
    assert ("_contrib_quantized_pooling" in operators) == POOLINGS[kind][1]


def test_optimize_for(network):
    net, x, expected = network
    net.optimize_for(x, backend="MKLDNN", static_alloc=True, static_shape=True)
    assert_within(net(x), expected, 1e-5)


@pytest.mark.skipif(not HAS_AVX512, reason="stock needs it for a bfloat16 convolution")
def test_bfloat16_amp(network):
    net, x, expected = network
    converted = amp.convert_hybrid_block(net, target_dtype="bfloat16", ctx=mx.cpu())
    assert_within(converted(x), expected, 0.05)
    internals = converted._cached_graph[1].get_internals()
    types = dict(
        zip(internals.list_outputs(), internals.infer_type(data="float32")[1], strict=True)
    )
    (pooled,) = (dtype for name, dtype in types.items() if "pool" in name and "cast" not in name)
    assert np.dtype(pooled).names == ("bfloat16",)


@pytest.mark.parametrize("order", ["import mxpool; amp.init()", "amp.init(); import mxpool"])
def test_amp_init_in_either_order(order):
    source = f"""
        import mxnet as mx
        from mxnet.contrib import amp
        {order}
        x = mx.nd.ones((1, 2, 4, 4), dtype="float16")
        for y in (mx.nd.Pooling(x, output_size=2), mx.nd.contrib.AdaptiveAvgPooling2D(x, 2)):
            print(y.shape, y.dtype.__name__)
    """
    assert script(source) == "(1, 2, 2, 2) float16\n" * 2


def test_print_summary(network, capsys):
    net, x, _ = network
    mx.viz.print_summary(graph_of(net), shape={"data": SHAPE})
    pooled = net[2](net[0](x)).shape
    (line,) = (each for each in capsys.readouterr().out.splitlines() if "(Pooling)" in each)
    assert "x".join(map(str, pooled[1:])) in line


@pytest.mark.parametrize(
    ("params", "label"),
    [
        ({"kernel": (3, 2)}, "max, 3x2/1x1"),
        ({"kernel": (3, 3), "dilate": (2, 2)}, "max, 3x3/1x1, dilate 2x2"),
        ({"output_size": (4, None), "pool_type": "avg", "layout": "NHWC"}, "avg, to 4xNone, NHWC"),
        ({"global_pool": True, "return_indices": True}, "max, global"),
    ],
)
def test_plot_network(params, label):
    graph = mx.sym.relu(mx.sym.Pooling(mx.sym.var("data"), **params)[0])
    assert label in mx.viz.plot_network(graph, shape={"data": (1, 8, 8, 8)}).source


def test_the_profiler_shows_the_operator(tmp_path):
    source = """
        import mxpool, mxnet as mx
        mx.profiler.set_config(profile_imperative=True, aggregate_stats=True)
        mx.profiler.set_state("run")
        for size in (4, 400):
            x = mx.nd.ones((1, size, size, 8))
            x.attach_grad()
            with mx.autograd.record():
                y = mx.nd.Pooling(x, output_size=2, layout="NHWC")
            y.backward()
            mx.nd.waitall()
        print(mx.profiler.dumps(format="json"))
    """
    operators = json.loads(script(source, cwd=tmp_path))["Time"]["operator"]
    assert operators["Pooling"]["Count"] == 2
    assert any("_backward_Pooling" in name for name in operators)
