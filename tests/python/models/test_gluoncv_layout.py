"""GluonCV's families transpose a feature map only to enter, to leave or to flatten it."""

import gluoncv
import mxnet as mx
import pytest

import mxpool
from mxpool.graph.context import Context
from mxpool.graph.ir import Graph
from mxpool.graph.layout.builder import REASON
from mxpool.graph.pipeline import fit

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
    context = Context(False, {"data": (1, 3, 480, 480)}, {"data": "float32"}, accelerate=True)
    fitted = fit(Graph.of(graph_of(name)), context)
    assert context.accelerated
    assert sum(REASON in node.attrs for node in fitted.nodes) == 1 + images + len(flattening)
