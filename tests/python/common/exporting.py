"""Running a symbol through `mx.onnx.export_model` and ONNX Runtime."""

import tempfile

import mxnet as mx
import onnxruntime


def export(graph, shape, dtype, params=None, **options):
    """The model, serialized."""
    with tempfile.NamedTemporaryFile() as file:
        mx.onnx.export_model(graph, params or {}, [shape], [dtype], file.name, **options)
        return file.read()


def run(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options)
    return session.run(None, {session.get_inputs()[0].name: x})
