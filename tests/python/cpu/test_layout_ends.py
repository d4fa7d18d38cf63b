"""The ends of a converted graph: its inputs, its labels and its outputs."""

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, assert_same_symbol, first, last, noise, run_symbol, values_for
from mxnet import sym as F
from mxnet.gluon import nn

from mxpool import layout_report, to_channels_first, to_channels_last
from mxpool.graph.layout.loss_rules import REGRESSIONS

SHAPE = (2, 3, 5, 7)
TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def conv(x, name="conv", **params):
    return F.Convolution(x, kernel=(1, 1), num_filter=4, name=name, **params)


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("shape", [(2, 140), (2, 4, 35), (2, 4, 5, 7)], ids=str)
@pytest.mark.parametrize("op", REGRESSIONS)
def test_a_label_is_an_image_if_it_has_the_rank_of_one(op, shape, declared):
    label = F.BlockGrad(F.var("label", shape=shape if declared else None))
    original = getattr(F, op)(conv(F.var("data")), label)
    shapes, images = {"data": SHAPE, "label": shape}, ["data", *["label"] * (len(shape) == 4)]
    converted = to_channels_last(original)
    assert_same_symbol(original, converted, shapes, images)
    assert_same_symbol(original, to_channels_first(converted), shapes, move=np.asarray)


@pytest.mark.parametrize("labels", [(2, 140), (2, 5, 7, 4), None], ids=str)
def test_module_needs_no_head_gradient_for_a_loss(labels):
    graph = to_channels_last(F.LinearRegressionOutput(conv(F.var("data")), F.var("label")))
    module = mx.mod.Module(graph, label_names=["label"])
    module.bind([("data", (2, 5, 7, 3))], labels and [("label", labels)])
    module.init_params(mx.init.Zero())
    batch = mx.io.DataBatch([mx.nd.ones((2, 5, 7, 3))], labels and [mx.nd.ones(labels)])
    module.forward_backward(batch)
    gradient = module._exec_group.execs[0].grad_dict["conv_bias"]
    assert_near(gradient, np.full(4, -0.5 if labels else 0), floor=1)


def _there_and_back(x, name):
    return F.transpose(F.transpose(x, TO_LAST), TO_FIRST, name=name)


#: Outputs that are one array once their transposes cancel, and which of them are images.
TWINS = {
    "a transpose": (lambda x, y: [y, F.transpose(y, TO_LAST, name="t")], [True, False]),
    "a transpose first": (lambda x, y: [F.transpose(y, TO_LAST, name="t"), y], [False, True]),
    "three": (lambda x, y: [_there_and_back(y, "a"), y, _there_and_back(y, "b")], [True] * 3),
    "an input": (lambda x, y: [y, F.transpose(x, TO_LAST, name="t")], [True, False]),
    "an input twice": (
        lambda x, y: [y, *(F.transpose(x, TO_LAST, name=name) for name in "ab")],
        [True, False, False],
    ),
    "a part": (lambda x, y: [F.transpose(F.split(y, 2)[1], TO_LAST, name="t")], [False]),
    "parts": (lambda x, y: [*(s := F.split(y, 2)), _there_and_back(s[0], "t")], [True] * 3),
    "fused": (lambda x, y: [z := F.relu(F.BatchNorm(y)), _there_and_back(z, "t")], [True] * 2),
}


@pytest.mark.parametrize("case", TWINS)
def test_outputs_keep_their_names_and_their_gradients(case):
    build, spatial = TWINS[case]
    original = F.Group(build(x := F.var("data"), conv(x)))
    converted = to_channels_last(original)
    assert converted.list_outputs() == original.list_outputs()
    assert_same_symbol(original, converted, {"data": SHAPE}, spatial=spatial)
    assert to_channels_first(converted).list_outputs() == original.list_outputs()
    predictor = converted.simple_bind(mx.cpu(), "null", data=(2, 5, 7, 3))
    assert list(predictor.arg_dict) == original.list_arguments()
    assert [y.shape for y in predictor.forward()] == converted.infer_shape(data=(2, 5, 7, 3))[1]


def test_an_output_that_is_listed_twice_takes_both_gradients():
    y = conv(F.var("data"))
    graph = to_channels_last(F.Group([y, y]))
    assert graph.list_outputs() == ["conv_output"] * 2
    heads = [np.full((2, 5, 7, 4), value) for value in (1, 10)]
    _, gradients = run_symbol(graph, values_for(graph, data=(2, 5, 7, 3)), heads)
    assert gradients["conv_bias"].tolist() == [11 * 70] * 4


def _pooled_last(x):
    return F.Pooling(x, kernel=(1, 1), layout="NHWC")


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("build", "layout"),
    [
        (lambda x: [conv(F.BatchNorm(x, axis=3))], "NCHW"),
        (lambda x: [F.BatchNorm(x, axis=3), conv(F.relu(x))], "NCHW"),
        (lambda x: [F.BatchNorm(x), _pooled_last(F.relu(x))], "NHWC"),
        (lambda x: [_pooled_last(x), conv(F.relu(x))], "NCHW"),
        (lambda x: [conv(x, "other", layout="NHWC"), conv(x)], "NCHW"),
        (lambda x: [F.BatchNorm(x, axis=3) + conv(F.var("image"))], "NCHW"),
        (lambda x: [conv(x.swapaxes(1, 3) + F.relu(F.relu(x)))], "NCHW"),
        (lambda x: [F.BatchNorm(x, axis=3)], "NHWC"),
    ],
)
def test_an_inputs_layout_weighs_all_its_readers(build, layout, step):
    shape = (4, 4, 4, 4)
    original = F.Group(build(F.var("data", shape=shape))[::step])
    assert layout_report(original).inputs["data"] == layout
    converted = to_channels_last(original, output_layout="unchanged")
    images = ["image", *["data"] * (layout == "NCHW")]
    shapes = {name: shape for name in ("data", "image") if name in original.list_inputs()}
    assert_same_symbol(original, converted, shapes, images, [False] * len(original))


def test_inputs_that_are_summed_get_one_layout():
    left, right = (F.var(name, shape=SHAPE) for name in ("left", "right"))
    original = F.BatchNorm(left, axis=3) + F.BatchNorm(right)
    assert layout_report(original).inputs == {"left": "NCHW", "right": "NCHW"}
    assert_same_symbol(original, to_channels_last(original), {}, ["left", "right"])


def test_a_block_that_first_normalizes_its_last_axis():
    net, x = nn.HybridSequential(), noise((2, 1, 20, 16))
    net.add(nn.BatchNorm(axis=3), nn.Conv2D(4, 3))
    net.initialize()
    expected = net(mx.nd.array(x)).asnumpy()
    converted = to_channels_last(net, input_layout="NHWC")
    converted.hybridize()
    assert_near(converted(mx.nd.array(last(x))), last(expected))


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_a_state_whose_batch_is_inferred_backwards(kind):
    cell = getattr(mx.gluon.contrib.rnn, f"Conv2D{kind}Cell")((3, 5, 7), 4, 3, 3, i2h_pad=1)
    x = F.var("data")
    original = cell.unroll(2, [x, x], merge_outputs=False)[0][-1]
    assert_same_symbol(original, to_channels_last(original), {"data": SHAPE})


def test_the_report_counts_layers_that_it_cannot_change():
    fused = F.relu(conv(F.var("data"), "first")).get_backend_symbol("MKLDNN")
    looped, _ = F.contrib.foreach(lambda x, _: (conv(x, "body"), []), fused.expand_dims(0), [])
    report = layout_report(to_channels_last(conv(looped.squeeze(0), "last")))
    assert sorted(report.layers.values()) == ["NCHW", "NCHW", "NHWC"]
    assert "convolutions and poolings: 1 of 3" in str(report)
    quantized = F.contrib.quantized_pooling(F.var("data"), kernel=(2, 2), name="pool")[0]
    assert layout_report(quantized).layers == {"pool": "NCHW"}


@pytest.mark.parametrize("dtype", ["float16", "int8", "int64"])
def test_a_twin_keeps_its_dtype_and_values(dtype):
    x, values = F.var("data"), np.full((1, 2, 2, 2), 2**60 + 1 if dtype == "int64" else 7, dtype)
    graph = F.Group([F.Pooling(x, kernel=(1, 1)), F.transpose(x, TO_LAST)])
    twin = to_channels_last(graph)[1].eval(data=mx.nd.array(values, dtype=dtype))[0].asnumpy()
    assert twin.dtype == dtype and (twin == values).all()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("in_gluon", [False, True])
def test_channels_last_weights_get_their_shapes_through_the_transposes(in_gluon, size):
    x, window = F.var("data"), {"kernel": (size, size), "num_filter": 4, "layout": "NHWC"}
    original = nn.Conv2D(4, size, layout="NHWC")(x) if in_gluon else F.Convolution(x, **window)
    converted = to_channels_first(original)
    assert converted.simple_bind(mx.cpu(), data=SHAPE).arg_arrays[1].shape == (4, size, size, 3)
    assert_same_symbol(original, converted, {"data": (2, 5, 7, 3)}, move=first)
