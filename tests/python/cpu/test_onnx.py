import mxnet as mx
import numpy as np
import onnx
import pytest
from arrays import assert_close, sample
from exporting import export, run
from hypothesis import given
from mxnet.gluon import nn as stock
from reference import Reference
from strategies import problems, seeded

import mxpool
from mxpool.gluon import nn


def pooling(**params):
    return mx.sym.Pooling(mx.sym.var("x"), **params)


def operators(model):
    return [node.op_type for node in onnx.load_from_string(model).graph.node]


@seeded(600)
@given(problems(["float32", "float32", "float16", "float64", "int8", "int32"]))
def test_known_shapes(problem):
    params, x = problem.params, sample(problem.shape, problem.dtype, problem.seed)
    if params["pool_type"] == "lp" and params["p_value"] == 3:
        x = np.abs(x) * (-1) ** problem.seed  # a cube root magnifies what cancelling leaves over
    try:
        model = export(pooling(**params), problem.shape, problem.dtype)
    except NotImplementedError as refusal:
        is_integer_average = "int" in problem.dtype and params["pool_type"] == "avg"
        assert is_integer_average or "return_indices" in str(refusal)
        return
    reference = Reference(x, params, problem.dtype)
    y, *indices = run(model, x.astype(problem.dtype))
    assert y.dtype == problem.dtype
    assert_close(y, reference.y, problem.dtype)
    if params.get("return_indices"):
        np.testing.assert_array_equal(indices[0], reference.indices)


@seeded(300)
@given(problems(["float32"], ["max", "avg", "sum"]))
def test_dynamic_shapes_are_right_at_another_size_or_refused(problem):
    try:
        model = export(pooling(**problem.params), problem.shape, "float32", dynamic=True)
    except NotImplementedError as refusal:
        assert "pooling" in str(refusal)
        return
    for growth in (0, 1, 4):
        x = sample(np.add(problem.shape, growth))
        assert_close(run(model, x.astype(np.float32))[0], Reference(x, problem.params).y)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"kernel": (3, 3), "stride": (2, 2), "pooling_convention": "full"}, "MaxPool"),
        (
            {"kernel": (3, 3), "pad": (1, 1), "pool_type": "avg", "count_include_pad": 1},
            "AveragePool",
        ),
        ({"global_pool": True, "pool_type": "avg"}, "GlobalAveragePool"),
    ],
)
def test_ordinary_pooling_is_one_onnx_operator(params, expected, dynamic):
    x = sample((1, 2, 8, 9))
    model = export(pooling(**params), x.shape, "float32", dynamic=dynamic)
    assert operators(model) == [expected, "Identity"]
    assert_close(run(model, x.astype(np.float32))[0], Reference(x, params).y)


@pytest.mark.parametrize(
    "options", [{}, {"dynamic": True, "dynamic_input_shapes": [(None, 3, 20, 22)]}]
)
def test_a_network(options):
    net = stock.HybridSequential()
    net.add(stock.Conv2D(8, 3), stock.BatchNorm(), stock.Activation("relu"))
    net.add(
        stock.HybridLambda(lambda F, x: F.contrib.AdaptiveAvgPooling2D(x, output_size=(13, 11)))
    )
    net.add(stock.HybridLambda(lambda F, x: x.transpose((0, 2, 3, 1))))
    net.add(nn.MaxPool2D(3, 2, "same", "NHWC"), nn.AdaptiveAvgPool2D(3, "NHWC"), stock.Dense(5))
    net.initialize(mx.init.Xavier())
    x = mx.nd.random.normal(shape=(2, 3, 20, 22))
    expected = net(x)
    weights = {name: value.data() for name, value in net.collect_params().items()}
    model = export(net(mx.sym.var("x")), x.shape, "float32", weights, **options)
    assert_close(run(model, x.asnumpy())[0], expected)


def test_refusals_name_the_node_and_the_cause():
    shape = (1, 2, 8, 8)
    with pytest.raises(NotImplementedError, match=r"Pooling node head: .* dynamic"):
        export(pooling(output_size=3, name="head"), shape, "float32", dynamic=True)
    y, indices = pooling(kernel=(2, 2), return_indices=True)
    with pytest.raises(NotImplementedError, match="MaxUnpool node up"):
        export(mxpool.max_unpool(y, indices, 8, name="up"), shape, "float32")
