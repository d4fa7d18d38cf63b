"""GluonCV's own transforms, losses, metrics and helpers work unedited under `accelerate()`."""

import re

import gluoncv
import mxnet as mx
import numpy as np
import pytest
from gluoncv.data.transforms import pose, presets
from models import assert_near, noise, randomize
from switching import on_both

import mxpool

#: Two boxes, with their classes and difficulties.
BOXES = np.array([[20, 30, 150, 170, 3, 0], [100, 40, 220, 120, 7, 0]], np.float32)


def photo():
    return mx.nd.array(np.random.default_rng(0).integers(0, 256, (200, 240, 3)), dtype="uint8")


def model(name, shape, gain=2, **options):
    net = gluoncv.model_zoo.get_model(name, pretrained_base=False, **options)
    randomize(net, mx.nd.ones(shape), gain=gain)
    net.hybridize()
    return net


def batch(arrays):
    return [mx.nd.array(each).expand_dims(0) for each in arrays]


def trained(net, losses):
    """The losses, and the norm of all the gradients, which a ReLU that flips hardly moves."""
    net.hybridize()  # stock keeps the graph of the mode that it first ran in
    with mx.autograd.record():
        values = losses()
    mx.autograd.backward(values)
    gradients = [p.grad() for p in net.collect_params().values() if p.grad_req != "null"]
    return [*values, mx.nd.add_n(*(each.norm() ** 2 for each in gradients)).sqrt()]


def detected(net, x):
    """Near ties may be ranked either way, so this has the ranked scores and the best box."""
    net.hybridize()
    ids, scores, boxes = net(x)
    metric = gluoncv.utils.metrics.VOC07MApMetric()
    metric.update(boxes[:, :20], ids[:, :20], scores[:, :20], boxes[:, :1], ids[:, :1])
    return [scores[:, :10], boxes[:, 0], np.array([metric.get()[1]])]


def ssd():
    net = model("ssd_512_mobilenet1.0_voc", (1, 3, 288, 320))
    with mx.autograd.train_mode():
        anchors = net(mx.nd.ones((1, 3, 288, 320)))[2]
    transform = presets.ssd.SSDDefaultTrainTransform(320, 288, anchors)
    x, *targets = batch(transform(photo(), BOXES.copy()))
    loss = gluoncv.loss.SSDMultiBoxLoss()
    return detected(net, x) + trained(net, lambda: loss(*net(x)[:2], *targets)[0])


def yolo():
    net = model("yolo3_mobilenet1.0_voc", (1, 3, 160, 192))
    transform = presets.yolo.YOLO3DefaultTrainTransform(192, 160, net)
    x, *targets, boxes = batch(transform(photo(), BOXES.copy()))
    return detected(net, x) + trained(net, lambda: net(x, boxes, *targets))


def faster_rcnn():
    net = model("faster_rcnn_resnet50_v1b_voc", (1, 3, 160, 192), gain=1)
    transform = presets.rcnn.FasterRCNNDefaultTrainTransform(200, 240, net, ashape=net.ashape)
    x, label, *targets = batch(transform(photo(), BOXES.copy()))

    def losses():
        scores, shifts = net(x, label[:, :, :4], label[:, :, 4:5])[5:7]
        classes, offsets, masks = map(mx.nd.reshape_like, targets, (scores, shifts, shifts))
        objectness = mx.gluon.loss.SigmoidBinaryCrossEntropyLoss()(scores, classes, classes >= 0)
        return [objectness, mx.gluon.loss.HuberLoss()(shifts, offsets, masks)]

    return detected(net, x) + trained(net, losses)


def segmenter(name):
    net = model(name, (2, 3, 64, 96), height=64, width=96, aux=True)
    x = presets.segmentation.test_transform(photo()[:64, :96], mx.cpu())
    images, labels = mx.nd.array(noise((4, 3, 64, 96))), mx.nd.ones((4, 64, 96))
    metric = gluoncv.utils.metrics.SegmentationMetric(150)
    metric.update(net(x)[0].argmax(1), net(x)[0])
    results = [net(x)[0], np.array(metric.get())]
    loss = gluoncv.loss.MixSoftmaxCrossEntropyLoss(aux=True)
    results += trained(net, lambda: [loss(*net(images), labels)])
    return [*results, net.predict(x[:, :, :48])]  # last, since it changes the model's output size


def simple_pose():
    net = model("simple_pose_resnet18_v1b", (1, 3, 256, 192))
    x, boxes = pose.detector_to_simple_pose(
        photo().asnumpy(), mx.nd.zeros((1, 2, 1)), mx.nd.ones((1, 2, 1)), *batch([BOXES[:, :4]])
    )
    heatmaps = net(x)
    joints, confidences = pose.heatmap_to_coord(heatmaps, boxes)
    assert joints.shape == (2, 17, 2)
    loss = mx.gluon.loss.L2Loss()
    return [joints, confidences, *trained(net, lambda: [loss(net(x), heatmaps.zeros_like())])]


PROGRAMS = {
    "ssd": ssd,
    "yolo": yolo,
    "faster_rcnn": faster_rcnn,
    "fcn": lambda: segmenter("fcn_resnet50_ade"),
    "psp": lambda: segmenter("psp_resnet50_ade"),
    "simple_pose": simple_pose,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_stocks_results(name):
    for number, (expected, actual) in enumerate(zip(*on_both(PROGRAMS[name]), strict=True)):
        assert_near(actual, expected, 2e-3, name=f"result {number}")
    assert any(outcome.accelerated for outcome in mxpool.acceleration_report())


def test_export_block_writes_stocks_files(tmp_path, monkeypatch):
    # GluonCV removes it and does not put it back, which changes the graphs of later models.
    monkeypatch.setattr(mx.sym.contrib, "box_encode", mx.sym.contrib.box_encode)

    def export():
        net = model("ssd_512_mobilenet1.0_voc", (1, 3, 288, 320))
        gluoncv.utils.export_block(str(tmp_path / "ssd"), net, data_shape=(288, 320, 3))
        parameters, graph = (path.read_bytes() for path in sorted(tmp_path.iterdir()))
        return parameters, re.sub(rb'"__init__".*', b"", graph)  # which has objects' addresses

    expected, actual = on_both(export)
    assert actual == expected and mxpool.acceleration_report()[-1].accelerated
