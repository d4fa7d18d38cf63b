"""Each network's symbol. A detector ends at its raw predictions, before boxes are decoded."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import mxnet as mx

from . import written

_WRITTEN = {
    "shufflenetv2_1.0": partial(written.shufflenet_v2, widths=(116, 232, 464)),
    "shufflenetv2_1.5": partial(written.shufflenet_v2, widths=(176, 352, 704)),
    "mobilefacenet": written.mobilefacenet,
    "face_resnet18": partial(written.face_resnet, units=(2, 2, 2, 2)),
}


def symbol_of(name: str, size: tuple[int, ...]) -> Any:
    """`name` is one of those above, `psp_BACKBONE`, or a name in GluonCV's model zoo."""
    data = mx.sym.var("data", dtype="float32")
    if name in _WRITTEN:
        return _WRITTEN[name](data)
    from gluoncv import model_zoo

    if name.startswith("psp_"):
        options = {"aux": False, "pretrained_base": False, "height": size[0], "width": size[1]}
        return model_zoo.PSPNet(21, name.removeprefix("psp_"), **options)(data)[0]
    if name.startswith("ssd_"):
        with mx.autograd.train_mode():
            classes, boxes, _ = model_zoo.get_model(name, pretrained_base=False)(data)
        return mx.sym.Group([classes, boxes])
    if name.startswith("yolo3_"):
        layers = model_zoo.get_model(name, pretrained_base=False)(data)[0].get_internals()
        heads = [each for each in layers if re.search(r"yolooutputv3\d+_conv0_fwd", each.name)]
        return mx.sym.Group(heads)
    return model_zoo.get_model(name)(data)
