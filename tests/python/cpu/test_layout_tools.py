"""MXNet's own tools on a converted model, and stock's on one that has been converted back."""

import logging

import mxnet as mx
import pytest
from exporting import export, run
from models import HAS_AVX512, assert_near, last, noise, operators, randomize
from mxnet.contrib import amp
from mxnet.contrib.quantization import quantize_net
from mxnet.gluon import nn
from processes import script

import mxpool

X = abs(noise((4, 4, 4, 4)))  # so that a wrong layout would fit


class Net(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        with self.name_scope():
            self.conv, self.norm = nn.Conv2D(4, 3, padding=1), nn.BatchNorm()
            self.wide, self.dense = nn.Conv2D(16, 1, activation="relu"), nn.Dense(5)

    def hybrid_forward(self, F, x):
        x = self.wide(F.Activation(self.norm(self.conv(x)) + x, "relu"))
        return self.dense(F.Pooling(x, kernel=(2, 2), stride=(2, 2), pool_type="max"))


@pytest.fixture
def model():
    """The converted network, its input, and the original's output."""
    original = randomize(Net(), mx.nd.array(X))
    net, x = mxpool.to_channels_last(original), mx.nd.array(last(X))
    net.hybridize()
    net(x)
    return net, x, original(mx.nd.array(X))


def test_optimize_for(model):
    net, x, expected = model
    net.optimize_for(x, backend="MKLDNN", static_alloc=True, static_shape=True)
    assert_near(net(x), expected)
    assert "_sg_mkldnn_fully_connected" in operators(net._cached_graph[1])


def test_quantize_net(model):
    net, x, expected = model
    data = mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(x, x), len(x))
    quantized = quantize_net(net, calib_data=data, calib_mode="naive", logger=logging.getLogger())
    assert_near(quantized(x), expected, 0.05)


@pytest.mark.skipif(not HAS_AVX512, reason="a bfloat16 convolution needs it")
def test_bfloat16_amp(model):
    net, x, expected = model
    converted = amp.convert_hybrid_block(net, target_dtype="bfloat16", ctx=mx.cpu())
    assert_near(mx.nd.amp_cast(converted(x), dtype="float32"), expected, 0.05)


def test_onnx_export_keeps_the_layout_of_the_ends(model):
    net, x, expected = model
    params = {name: parameter.data() for name, parameter in net.collect_params().items()}
    exported = export(net(mx.sym.var("data")), x.shape, "float32", params)
    assert_near(run(exported, x.asnumpy())[0], expected)


def test_stock_exports_and_quantizes_what_is_converted_back(model, tmp_path):
    net, _, expected = model
    graph = mxpool.to_channels_first(net(mx.sym.var("data")))
    graph.save(str(tmp_path / "back-symbol.json"))
    net.collect_params().save(str(tmp_path / "back.params"))
    mx.nd.save(str(tmp_path / "arrays"), [mx.nd.array(X), expected])
    source = """
        import _mxpool_numpy_aliases, sys, mxnet as mx
        from exporting import export, run
        from models import assert_near
        from mxnet.contrib.quantization import quantize_net
        x, expected = mx.nd.load("arrays")
        graph, params = mx.sym.load("back-symbol.json"), mx.nd.load("back.params")
        assert_near(run(export(graph, x.shape, "float32", params), x.asnumpy())[0], expected)
        net = mx.gluon.SymbolBlock.imports("back-symbol.json", "data", "back.params")
        data = mx.io.NDArrayIter(x, batch_size=len(x))
        quantized = quantize_net(net, calib_data=data, calib_mode="naive")
        assert_near(quantized(x), expected, 0.05)
        print("quantized_sg_mkldnn_conv" in quantized._cached_graph[1].tojson())
        print("mxpool" in sys.modules)
    """
    assert script(source, cwd=tmp_path) == "True\nFalse\n"
