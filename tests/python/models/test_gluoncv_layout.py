"""GluonCV's families transpose a feature map only to enter, to leave or to flatten it."""

import gluoncv
import mxnet as mx
import pytest

import mxpool
from mxpool.core.routine import Pass
from mxpool.graph.acceleration import accelerate
from mxpool.graph.context import Context
from mxpool.graph.ir import Graph

_OWN = "the model itself transposes it"
#: Each model's outputs that are images, and the operators that read a map once it is flattened.
MODELS = {
    "resnest14": (0, []),
    "shufflenet_v1": (0, []),
    "shufflenet_v2": (0, []),
    "ssd_300_vgg16_atrous_voc": (0, []),
    "ssd_512_mobilenet1.0_voc": (0, []),
    "yolo3_darknet53_voc": (0, []),
    "faster_rcnn_resnet50_v1b_voc": (0, []),
    "faster_rcnn_fpn_resnet50_v1b_coco": (0, ["FullyConnected"]),
    "psp_resnet50_ade": (2, []),
    "deeplab_resnet50_ade": (2, []),
}


def graph_of(name):
    options = {} if name.startswith(("resnest", "shufflenet")) else {"pretrained_base": False}
    outputs = gluoncv.model_zoo.get_model(name, **options)(mx.sym.var("data"))
    return mx.sym.Group(mx.gluon.block._flatten(outputs, "output")[0])


@pytest.mark.parametrize("name", MODELS)
def test_converted(name):
    (images, flattening), original = MODELS[name], graph_of(name)
    before, after = map(mxpool.layout_report, (original, mxpool.to_channels_last(original)))
    added = [each for each in after.transposes if each.reason != _OWN]
    assert [reader for each in added for reader in each.readers] == flattening
    assert len(added) == len(flattening) and len(after.transposes) - len(added) <= len(
        before.transposes
    )
    assert after.inputs == {"data": "NHWC"}
    assert [layout for layout in after.outputs.values() if layout] == ["NHWC"] * images


@pytest.mark.parametrize("name", MODELS)
def test_accelerated(name):
    images, flattening = MODELS[name]
    context = Context(False, {"data": (1, 3, 480, 480)}, {"data": "float32"})
    context.forward_passes = (Pass.INFER,)  # in training, dropout draws its mask channels-first
    original = Graph.of(graph_of(name))
    rewritten = accelerate(original, context)
    assert rewritten is not original
    transposes = mxpool.layout_report(rewritten.symbol()).transposes
    entering, *others = (each for each in transposes if each.reason != _OWN)
    assert entering.readers == ("Convolution",)
    assert [each.readers for each in others] == [()] * images + [(op,) for op in flattening]
