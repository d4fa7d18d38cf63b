import json

import mxnet as mx
import numpy as np
import pytest
from arrays import assert_close
from exporting import run
from onnx import TensorProto, helper, numpy_helper
from porting import RECORDED, ROIS, input_for, rows

import mxpool


def onnx_operator(name):
    def evaluate(x, *others, **attributes):
        ends = ([helper.make_tensor_value_info(end, TensorProto.FLOAT, None)] for end in "xy")
        given = {f"c{n}": np.array(each) for n, each in enumerate(others) if each is not None}
        inputs = ["x", *(f"c{n}" * (f"c{n}" in given) for n in range(len(others)))]
        node = helper.make_node(name, inputs, ["y"], **attributes)
        constants = [numpy_helper.from_array(array, key) for key, array in given.items()]
        graph = helper.make_graph([node], name, *ends, constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return run(model.SerializeToString(), x)[0]

    return evaluate


@pytest.mark.parametrize(
    ("framework", "theirs", "ours"),
    [
        (framework, *row)
        for framework in ("PyTorch", "torchvision", "Keras", "ONNX")
        for row in rows(framework)
    ],
)
def test_row(framework, theirs, ours):
    x = input_for(framework)
    if framework == "ONNX":
        name = theirs.split("(")[0]
        expected = eval(theirs, {name: onnx_operator(name), "x": x, "rois": ROIS})
    else:
        expected = json.loads(RECORDED.read_text())[framework]["outputs"][theirs]
    names = {"Pooling": mx.nd.Pooling, "nn": mxpool.gluon.nn, "mxpool": mxpool, "x": mx.nd.array(x)}
    assert_close(eval(ours, names | {"mx": mx, "rois": mx.nd.array(ROIS)}), expected)
