"""GluonCV's models call operators directly, hide backbones in SymbolBlocks, and reshape a lot."""

import gluoncv
import mxnet as mx
import numpy as np
import pytest
from models import assert_near, last, noise, randomize

import mxpool

_SCRATCH = {"pretrained_base": False}
_SEGMENTER = {**_SCRATCH, "height": 64, "width": 96}
#: Each model's arguments and input.
MODELS = {
    "resnet50_v1d": ({}, (3, 3, 64, 96)),
    "se_resnext50_32x4d": ({}, (3, 3, 64, 96)),
    "resnest14": ({}, (2, 3, 64, 96)),
    "shufflenet_v1": ({}, (2, 3, 224, 224)),
    "shufflenet_v2": ({}, (2, 3, 224, 224)),
    "psp_resnet50_ade": (_SEGMENTER, (2, 3, 64, 96)),
    "deeplab_resnet50_ade": (_SEGMENTER, (2, 3, 64, 96)),
    "i3d_resnet50_v1_kinetics400": (_SCRATCH, (3, 3, 8, 64, 96)),
}
DETECTORS = {
    "ssd_300_vgg16_atrous_voc": (1, 3, 300, 332),
    "ssd_512_mobilenet1.0_voc": (3, 3, 288, 320),
    "yolo3_darknet53_voc": (3, 3, 96, 128),
    "center_net_resnet18_v1b_voc": (3, 3, 64, 96),
}


def both_models(name, shape, **options):
    x = noise(shape)
    stock = gluoncv.model_zoo.get_model(name, **options)
    randomize(stock, mx.nd.array(x), gain=2 if "darknet" in name else 4)
    net = mxpool.to_channels_last(stock)
    net.hybridize()
    return stock, net, x


def assert_same_outputs(stock, net, x, tolerance=1e-4):
    flat = mx.gluon.block._flatten
    actual, nesting = flat(net(mx.nd.array(last(x))), "output")
    expected, expected_nesting = flat(stock(mx.nd.array(x)), "output")
    report = mxpool.layout_report(net)
    assert nesting == expected_nesting and set(report.inputs.values()) <= {"NHWC", "NDHWC"}
    assert all(layout.endswith("C") for layout in report.layers.values())
    for one, other, layout in zip(actual, expected, report.outputs.values(), strict=True):
        assert_near(one, last(other.asnumpy()) if layout else other, tolerance)
    return report


@pytest.mark.parametrize("name", MODELS)
def test_model(name):
    options, shape = MODELS[name]
    report = assert_same_outputs(*both_models(name, shape, **options))
    assert set(report.outputs.values()) == {"NHWC" if name.endswith("ade") else None}
    if name.startswith(("resnet", "se_")):
        assert not report.transposes


@pytest.mark.parametrize("name", DETECTORS)
def test_detector(name):
    stock, net, x = both_models(name, DETECTORS[name], **_SCRATCH)
    # Near ties may be ranked either way, so compare the ranked scores, and the best box.
    ids, scores, boxes = (y.asnumpy() for y in stock(mx.nd.array(x)))
    ids_last, scores_last, boxes_last = (y.asnumpy() for y in net(mx.nd.array(last(x))))
    assert_near(scores_last[:, :10], scores[:, :10])
    np.testing.assert_array_equal(ids_last[:, 0], ids[:, 0])
    assert_near(boxes_last[:, 0], boxes[:, 0])
    # In training they give every prediction, unranked.
    for parameter in stock.collect_params().values():
        parameter.grad_req = "null"
    with mx.autograd.train_mode():
        assert_same_outputs(stock, net, x, 1e-3)  # the statistics of a few pixels magnify rounding


@pytest.mark.parametrize("name", ["fcn_resnet50_ade", "psp_resnet50_ade"])
def test_predict_follows_each_images_size(name):
    stock, _, _ = both_models(name, (1, 3, 64, 96), **_SEGMENTER)
    net = mxpool.to_channels_last(stock)
    for size in (48, 80), (64, 96):
        x = mx.nd.array(noise((1, 3, *size)))
        y = net.predict(x)
        assert y.shape == (1, 150, *size)
        assert_near(y, stock.predict(x))
        assert_near(net.demo(x), y)
    expected = stock.evaluate(x)
    for _ in ("imperative", "hybridized"):
        assert_near(net.evaluate(x), expected)
        assert_near(net(x.transpose((0, 2, 3, 1)))[0], last(expected.asnumpy()))
        net.hybridize()
