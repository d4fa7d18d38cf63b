import json

import mxnet as mx
import pytest
from arrays import assert_close
from exporting import run
from onnx import TensorProto, helper
from porting import RECORDED, input_for, rows

import mxpool


def onnx_operator(name):
    def evaluate(x, **attributes):
        ends = ([helper.make_tensor_value_info(end, TensorProto.FLOAT, None)] for end in "xy")
        graph = helper.make_graph([helper.make_node(name, ["x"], ["y"], **attributes)], name, *ends)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return run(model.SerializeToString(), x)[0]

    return evaluate


@pytest.mark.parametrize(
    ("framework", "theirs", "ours"),
    [(framework, *row) for framework in ("PyTorch", "Keras", "ONNX") for row in rows(framework)],
)
def test_row(framework, theirs, ours):
    x = input_for(framework)
    if framework == "ONNX":
        name = theirs.split("(")[0]
        expected = eval(theirs, {name: onnx_operator(name), "x": x})
    else:
        expected = json.loads(RECORDED.read_text())[framework]["outputs"][theirs]
    names = {"Pooling": mx.nd.Pooling, "nn": mxpool.gluon.nn, "mxpool": mxpool, "x": mx.nd.array(x)}
    assert_close(eval(ours, names), expected)
