"""Layers that are computed on fewer positions, against the original on stock's operators."""

import mxnet as mx
import pytest
from models import assert_near, assert_same_symbol, last, values_for
from mxnet import sym as F

import mxpool
from mxpool.core.routine import Pass
from mxpool.graph.context import Context
from mxpool.graph.ir import Graph, Ref
from mxpool.graph.pipeline import fit

SHAPE = (2, 6, 11, 8)


def conv(x, size=1, stride=(1, 1), name=None):
    pad = (size // 2,) * 2
    return F.Convolution(x, kernel=(size, size), stride=stride, pad=pad, num_filter=6, name=name)


def positions_of(symbol, name, *passes):
    """Those at which the node of this name is computed."""
    shapes = {"data": last(mx.nd.ones(SHAPE).asnumpy()).shape}
    context = Context(False, shapes, {"data": "float32"}, forward_passes=passes)
    graph = fit(Graph.of(mxpool.to_channels_last(symbol)), context)
    (node,) = (each for each in graph.nodes if each.name == name)
    return tuple(context.types(graph)[Ref(node)].lengths[1:3])


@pytest.mark.parametrize(
    ("window", "positions"),
    [
        ({"kernel": (2, 2), "stride": (2, 2)}, (5, 4)),
        ({"kernel": (3, 3), "stride": (1, 2)}, (9, 3)),
        ({"global_pool": True}, (1, 1)),
        ({"kernel": (3, 3)}, (11, 8)),
        ({"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}, (11, 8)),
        ({"kernel": (2, 2), "stride": (2, 2), "pooling_convention": "full"}, (11, 8)),
        ({"kernel": (2, 2), "stride": (2, 2), "pool_type": "sum"}, (11, 8)),
    ],
)
def test_an_average_goes_first_if_it_keeps_the_bias(window, positions):
    pooled = F.Pooling(conv(F.var("data"), name="layer"), **{"pool_type": "avg", **window})
    original = F.cos(pooled)
    assert positions_of(original, "layer") == positions
    converted, values = mxpool.to_channels_last(original), values_for(original, data=SHAPE)
    if (
        "pad" not in window and "pooling_convention" not in window
    ):  # where stock's gradient is right
        assert_same_symbol(original, converted, {"data": SHAPE})
    assert_same_prediction(original, values)


def assert_same_prediction(original, values):
    arrays = [values[name] for name in original.list_inputs()]
    expected = mx.nd.CachedOp(original)(*map(mx.nd.array, arrays))
    compiled = mx.nd.CachedOp(mxpool.to_channels_last(original))
    assert_near(
        compiled(*map(mx.nd.array, [last(arrays[0]), *arrays[1:]])), last(expected.asnumpy())
    )


def stage(reader):
    x = F.var("data")
    y = F.Activation(F.BatchNorm(conv(x, 3)), "relu", name="wide")
    return reader(F.Activation(F.BatchNorm(conv(y)) + x, "relu"))


@pytest.mark.parametrize(
    ("reader", "positions"),
    [
        (lambda y: conv(y, stride=(2, 2)) * conv(y, stride=(2, 2)), (6, 4)),
        (lambda y: conv(conv(y, stride=(2, 1)), stride=(2, 3)), (3, 3)),
        (lambda y: conv(y, stride=(2, 2)) * conv(y, 3, stride=(2, 2)), (11, 8)),
        (lambda y: F.broadcast_mul(conv(y, stride=(2, 2)), conv(y, stride=(11, 2))), (11, 8)),
        (lambda y: conv(y, stride=(2, 2)) * F.Pooling(y, kernel=(1, 1), stride=(2, 2)), (11, 8)),
    ],
)
def test_a_stride_goes_first_if_every_reader_takes_it(reader, positions, monkeypatch):
    monkeypatch.setenv("MXPOOL_FUSION", "layers")
    original = stage(reader)
    assert positions_of(original, "wide", Pass.INFER) == positions
    assert (
        positions_of(original, "wide", Pass.INFER, Pass.TRAIN)
        == positions_of(original, "wide")
        == SHAPE[2:]
    )
    monkeypatch.delenv("MXPOOL_FUSION")
    assert_same_prediction(original, values_for(original, data=SHAPE))


def test_a_residual_of_another_source_keeps_its_shape_rule():
    graph = mxpool.to_channels_last(conv(conv(F.var("data")) + F.var("skip"), stride=(2, 2)))
    executor = graph.simple_bind(mx.cpu(), "null", data=(1, 5, 5, 6))
    assert executor.arg_dict["skip"].shape == (1, 5, 5, 6)
    compiled, arrays = mx.nd.CachedOp(graph), dict(executor.arg_dict)
    assert compiled(*map(arrays.get, graph.list_inputs())).shape == (1, 3, 3, 6)
    arrays["skip"] = mx.nd.ones((1, 6, 6, 6))
    with pytest.raises(mx.MXNetError, match=r"6, ?6, ?6"):
        compiled(*map(arrays.get, graph.list_inputs()))
