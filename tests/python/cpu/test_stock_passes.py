"""MXNet's own fusion and quantization passes leave channels-last nodes right."""

import mxnet as mx
import numpy as np
import pytest
from arrays import assert_close
from mxnet.contrib.quantization import quantize_model, quantize_model_mkldnn

import mxpool  # noqa: F401

SHAPE = (4, 4, 4, 4)  # every axis could pass for the channels


def convolution(x, name, **params):
    return mx.sym.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=4, name=name, **params)


def residual_block(x, axis, **params):
    y = mx.sym.BatchNorm(convolution(x, "a", **params), axis=axis, fix_gamma=False, name="norm")
    y = mx.sym.Dropout(mx.sym.Activation(y + x, act_type="relu"), p=0.5)
    return mx.sym.Dropout(convolution(y, "b", **params), p=0.5)


def branching(x):
    y = convolution(x, "a")
    return mx.sym.BatchNorm(y, axis=3, name="norm") * mx.sym.Activation(y, act_type="relu")


GRAPHS = {
    "NHWC": lambda x: residual_block(x, -1, layout="NHWC"),
    "NHWC with OIHW": lambda x: residual_block(x, 3, layout="NHWC", weight_layout="OIHW"),
    "NCHW, then axis -1": lambda x: residual_block(x, -1),
    "NCHW, then axis 3": lambda x: residual_block(x, 3),
    "NCHW, branching to axis 3": branching,
}


class Model:
    def __init__(self, graph):
        self.graph, random = graph, np.random.default_rng(0)
        arguments, _, states = graph.infer_shape(data=SHAPE)
        self.arguments, self.states = (
            {
                name: mx.nd.array(random.uniform(low, 1, shape))
                for name, shape in zip(*pair, strict=True)
            }
            for low, pair in (
                (-1, (graph.list_arguments(), arguments)),
                (0.2, (graph.list_auxiliary_states(), states)),
            )
        )
        self.data = self.arguments.pop("data")

    def run(self, graph, arguments=None, states=None):
        """Node by node: no pass sees a CachedOp's graph."""
        arrays = {"data": self.data, **(arguments or self.arguments), **(states or self.states)}
        return mx.nd.CachedOp(graph)(*map(arrays.get, graph.list_inputs())).asnumpy()

    def batches(self):
        return mx.io.NDArrayIter(self.data, batch_size=SHAPE[0])


@pytest.fixture(params=GRAPHS)
def model(request, monkeypatch):
    monkeypatch.setenv("MXPOOL_FUSION", "0")  # or MXNet's pass would find nothing to misread
    return Model(GRAPHS[request.param](mx.sym.var("data")))


def test_inference_bind(model):
    arguments = {"data": model.data, **model.arguments}
    executor = model.graph.bind(mx.cpu(), arguments, aux_states=model.states)
    assert_close(executor.forward()[0], model.run(model.graph))


def test_module(model):
    module = mx.mod.Module(model.graph, label_names=None)
    module.bind([("data", SHAPE)], for_training=False)
    module.set_params(model.arguments, model.states)
    assert_close(module.predict(model.batches()), model.run(model.graph))


@pytest.mark.parametrize("backend", ["MKLDNN", "MKLDNN_QUANTIZE"])
def test_optimize_for(model, backend):
    assert_close(model.run(model.graph.optimize_for(backend)), model.run(model.graph))


@pytest.mark.parametrize("quantize", [quantize_model, quantize_model_mkldnn])
def test_quantization(model, quantize):
    # With no channels-last node in sight, stock gets these wrong on a mix of int8 and uint8, and
    # a channels-first convolution wrong unless it was fused first.
    excluded = ["elemwise_add", "elemwise_mul"]
    if quantize is quantize_model and "NHWC" not in model.graph.tojson():
        excluded.append("Convolution")
    quantized = quantize(
        *(model.graph, model.arguments, model.states),
        label_names=None,
        calib_mode="naive",
        calib_data=model.batches(),
        quantized_dtype="auto",
        excluded_op_names=excluded,
        quantize_mode="full",
    )
    expected = model.run(model.graph)
    assert np.abs(model.run(*quantized) - expected).max() < 0.1 * np.abs(expected).max()


def test_channels_first_is_still_fused_and_quantized():
    model = Model(residual_block(mx.sym.var("data"), 1))
    assert "sg_mkldnn_conv_bn_add_act" in model.graph.optimize_for("MKLDNN").tojson()
    quantized = quantize_model(
        model.graph, model.arguments, model.states, calib_mode="none", quantize_mode="full"
    )[0]
    assert "_contrib_quantized_conv" in quantized.tojson()
    assert "_contrib_quantized_batch_norm" in quantized.tojson()
