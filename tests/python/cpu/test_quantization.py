"""MXNet's quantization gives a channels-last model the int8 graph of the channels-first one."""

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, last, noise, operators, randomize, values_for
from mxnet.contrib import quantization as stock
from mxnet.gluon import nn
from processes import script

import mxpool
from mxpool.graph import acceleration, estimates
from mxpool.graph.ir import Graph

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # stock's, about its own code

X = noise((4, 8, 8, 8))  # signed, and so that a wrong layout would fit
LAYERS = {"net_stem_fwd", "net_body_fwd", "net_head_fwd"}


class Net(nn.HybridBlock):
    """It gives class scores, and a map that a convolution writes."""

    def __init__(self, layout="NCHW"):
        super().__init__(prefix="net_")
        self.layout = layout
        with self.name_scope():
            self.stem = nn.Conv2D(8, 3, padding=1, layout=layout, prefix="stem_")
            self.body = nn.Conv2D(8, 3, padding=1, layout=layout, prefix="body_")
            self.head = nn.Conv2D(4, 1, layout=layout, prefix="head_")
            self.norm = nn.BatchNorm(layout.index("C"), prefix="norm_")
            self.dense = nn.Dense(5, prefix="dense_")

    def hybrid_forward(self, F, x):
        x = F.Activation(self.stem(x), "relu")
        x = F.Activation(self.norm(self.body(x)) + x, "relu")
        x = F.Pooling(x, kernel=(2, 2), stride=(2, 2), layout=self.layout)
        pooled = F.Pooling(x, kernel=(1, 1), global_pool=True, pool_type="avg", layout=self.layout)
        return self.dense(pooled), self.head(x)


def original():
    return randomize(Net(), mx.nd.array(X))


def hand_written():
    net, values = Net("NHWC"), original().collect_params()
    for name, parameter in net.collect_params().items():
        value = values[name].data().asnumpy()
        parameter._load_init(mx.nd.array(last(value) if value.ndim == 4 else value), mx.cpu())
    return net


#: Each model, and whether its input and its map are channels-last.
MODELS = {
    "converted": (lambda: mxpool.to_channels_last(original()), True, True),
    "input": (lambda: mxpool.to_channels_last(original(), output_layout="NCHW"), True, False),
    "output": (lambda: mxpool.to_channels_last(original(), input_layout="NCHW"), False, True),
    "hand-written": (hand_written, True, True),
}


@pytest.fixture(params=MODELS)
def model(request):
    """The network, its input, and what puts the original's outputs in its layout."""
    build, takes_last, gives_last = MODELS[request.param]

    def arranged(outputs):
        scores, image = (each.asnumpy() for each in outputs)
        return scores, last(image) if gives_last else image

    return build(), mx.nd.array(last(X) if takes_last else X), arranged


def batches(x):
    return mx.io.NDArrayIter(x, batch_size=2)


def checkpoint(net):
    graph, values = mx.sym.Group(list(net(mx.sym.var("data")))), net.collect_params()
    names = (set(graph.list_arguments()) - {"data"}, graph.list_auxiliary_states())
    return graph, *({name: values[name].data() for name in each} for each in names)


def block_of(graph, arguments, states):
    net = nn.SymbolBlock(graph, mx.sym.var("data"))
    for name, value in (arguments | states).items():
        net.params[name]._load_init(value, mx.cpu(), cast_dtype=True, dtype_source="saved")
    return net


def of_block(function):
    def quantize(net, x, mode="naive", layers=(), **options):
        return function(
            net, calib_data=batches(x), calib_mode=mode, exclude_layers=list(layers), **options
        )

    return quantize


def of_symbol(function):
    def quantize(net, x, mode="naive", layers=(), **options):
        options |= {"calib_data": batches(x), "excluded_sym_names": list(layers)}
        return block_of(*function(*checkpoint(net), label_names=None, calib_mode=mode, **options))

    return quantize


def step_by_step(graph, arguments, states, calib_data, label_names, **options):
    """The user runs the calibration, on the graph as it was given."""
    quantized, *_, collector = stock.quantize_graph(
        graph, arguments, states, quantize_mode="smart", **options
    )
    module = mx.mod.Module(graph, label_names=label_names)
    module.bind(calib_data.provide_data, for_training=False)
    module.set_params(arguments, states)
    module._exec_group.execs[0].set_monitor_callback(collector.collect, monitor_all=True)
    module.predict(calib_data)
    return stock.calib_graph(quantized, arguments, states, collector, options["calib_mode"])


FUSING = {
    "quantize_net": of_block(stock.quantize_net),
    "quantize_net_v2": of_block(stock.quantize_net_v2),
    "quantize_model_mkldnn": of_symbol(stock.quantize_model_mkldnn),
}
#: On a channels-first model these two give a convolution that refuses signed data.
WAYS = FUSING | {
    "quantize_model": of_symbol(stock.quantize_model),
    "quantize_graph": of_symbol(step_by_step),
}


def int8_layers(net):
    """Each int8 convolution's name, and its calibrated range."""
    nodes = Graph.of(net._cached_graph[1]).nodes
    return {
        inner.name: [float(node.attrs.get(f"{end}_calib_range", "nan")) for end in ("min", "max")]
        for node in nodes
        for inner in node.nested()
        if inner.op == "Convolution" and node.flag("quantized")
    }


def assert_outputs(actual, expected, tolerance):
    for each, wanted in zip(actual, expected, strict=True):
        assert_near(each, wanted, tolerance)


@pytest.mark.parametrize("way", FUSING)
def test_the_result_is_the_channels_first_models(model, way):
    net, x, arranged = model
    ours, theirs = FUSING[way](net, x), FUSING[way](original(), mx.nd.array(X))
    assert int8_layers(ours).keys() == LAYERS and int8_layers(ours) == int8_layers(theirs)
    assert_outputs(ours(x), arranged(theirs(mx.nd.array(X))), 0)


@pytest.mark.parametrize("way", ["quantize_model", "quantize_graph"])
def test_calibrating_on_the_channels_last_graph_finds_the_same_ranges(model, way):
    net, x, arranged = model
    ours, theirs = WAYS[way](net, x), WAYS["quantize_model_mkldnn"](original(), mx.nd.array(X))
    assert int8_layers(ours).keys() == LAYERS
    for name, ends in int8_layers(theirs).items():
        assert int8_layers(ours)[name] == pytest.approx(ends, rel=1e-4, nan_ok=True)
    (entry,) = (n for n in Graph.of(ours._cached_graph[1]).nodes if n.op == "_contrib_quantize_v2")
    assert float(entry.attrs["max_calib_range"]) == pytest.approx(X.max())
    assert_outputs(ours(x), arranged(original()(mx.nd.array(X))), 0.06)


@pytest.mark.parametrize("mode", ["none", "entropy"])
@pytest.mark.parametrize("way", ["quantize_net_v2", "quantize_model"])
def test_the_other_calibration_modes(way, mode):
    net, x = mxpool.to_channels_last(original()), mx.nd.array(last(X))
    ours = WAYS[way](net, x, mode)
    twin = FUSING.get(way, WAYS["quantize_model_mkldnn"])(original(), mx.nd.array(X), mode)
    assert int8_layers(ours).keys() == LAYERS
    scores, image = twin(mx.nd.array(X))
    assert_outputs(ours(x), [scores, last(image.asnumpy())], 0 if way in FUSING else 0.03)


@pytest.mark.parametrize("way", ["quantize_net", "quantize_model_mkldnn", "quantize_model"])
@pytest.mark.parametrize("layer", ["net_stem_fwd", "net_head_fwd"])
def test_a_layer_is_excluded_by_its_own_name(model, layer, way):
    net, x, arranged = model
    quantized = WAYS[way](net, x, layers=[layer])
    assert int8_layers(quantized).keys() == LAYERS - {layer}
    assert_outputs(quantized(x), arranged(original()(mx.nd.array(X))), 0.06)


def test_other_ways_to_exclude():
    net, x = mxpool.to_channels_last(original(), output_layout="NCHW"), mx.nd.array(last(X))
    assert "net_head_fwd_inner" in checkpoint(net)[0].tojson()  # where a user may have read it
    for way, options, left in [
        ("quantize_net", {"layers": ["net_head_fwd_inner"]}, LAYERS - {"net_head_fwd"}),
        ("quantize_net", {"exclude_layers_match": ["head", "body"]}, {"net_stem_fwd"}),
        ("quantize_model", {"excluded_op_names": ["Convolution"]}, set()),
    ]:
        assert int8_layers(WAYS[way](net, x, **options)).keys() == left


@pytest.mark.parametrize("way", ["quantize_net", "quantize_model"])
def test_export_and_import(model, way, tmp_path):
    net, x, _ = model
    quantized = WAYS[way](net, x)
    quantized.hybridize(static_alloc=True, static_shape=True)
    expected = quantized(x)
    quantized.export(str(tmp_path / "int8"))
    files = (str(tmp_path / name) for name in ("int8-symbol.json", "int8-0000.params"))
    assert_outputs(nn.SymbolBlock.imports(next(files), "data", next(files))(x), expected, 0)
    graph, arguments, states = mx.model.load_checkpoint(str(tmp_path / "int8"), 0)
    executor = graph.bind(mx.cpu(), {"data": x, **arguments}, aux_states=states)
    assert_outputs(executor.forward(), expected, 0)
    # Only the ends are transposed, not the weights, and by mxpool's kernel.
    assert operators(graph).count("transpose") == executor.debug_str().count("MoveChannels") <= 2


def test_stock_runs_the_export(tmp_path):
    x = mx.nd.array(last(X))
    quantized = WAYS["quantize_net"](mxpool.to_channels_last(original()), x)
    quantized.hybridize()
    mx.nd.save(str(tmp_path / "arrays"), [x, *quantized(x)])
    quantized.export(str(tmp_path / "int8"))
    source = """
        import _mxpool_numpy_aliases, sys, mxnet as mx
        x, *expected = mx.nd.load("arrays")
        net = mx.gluon.SymbolBlock.imports("int8-symbol.json", "data", "int8-0000.params")
        print([(a - b).abs().max().asscalar() for a, b in zip(net(x), expected)])
        print("mxpool" in sys.modules)
    """
    assert script(source, cwd=tmp_path) == "[0.0, 0.0]\nFalse\n"


def test_the_model_is_not_changed(model):
    net, x, arranged = model
    WAYS["quantize_net"](net, x)
    assert "NHWC" in net._cached_graph[1].tojson()
    assert_outputs(net(x), arranged(original()(mx.nd.array(X))), 1e-5)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_accelerate_changes_nothing(way, layout, monkeypatch):
    def results():
        net, x, options = original(), mx.nd.array(X), {}
        if layout == "NHWC":
            net, x = mxpool.to_channels_last(net), mx.nd.array(last(X))
        elif way not in FUSING:
            options = {"excluded_op_names": ["Convolution"]}
        quantized = WAYS[way](net, x, **options)
        return [each.asnumpy() for each in quantized(x)], operators(quantized._cached_graph[1])

    expected, plain = results()
    monkeypatch.setattr(acceleration, "enabled", True)
    monkeypatch.setattr(estimates, "pays", lambda types: True)
    actual, accelerated = results()
    assert accelerated == plain
    assert_outputs(actual, expected, 0)


@pytest.mark.parametrize("way", ["quantize_net", "quantize_model"])
def test_3d_is_int8_and_1d_stays_float32(way):
    class Mixed(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.volume, self.line = nn.Conv3D(8, 2, prefix="volume_"), nn.Conv1D(4, 2)

        def hybrid_forward(self, F, x):
            return [self.line(self.volume(x).reshape((0, 0, -1)))]

    x = noise((4, 4, 4, 4, 4))
    net = randomize(Mixed(), mx.nd.array(x))
    quantized = WAYS[way](mxpool.to_channels_last(net), mx.nd.array(last(x)))
    assert int8_layers(quantized).keys() == {"volume_fwd"}
    assert_near(quantized(mx.nd.array(last(x))), last(net(mx.nd.array(x))[0].asnumpy()), 0.05)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("relu_after", [False, True])
@pytest.mark.parametrize("relu_before", [False, True])
def test_a_residual_of_either_sign_in_a_sum_of_either_sign(relu_before, relu_after, layout):
    class Residual(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.first = nn.Conv2D(8, 1, activation="relu" if relu_before else None)
            self.second = nn.Conv2D(8, 3, padding=1)

        def hybrid_forward(self, F, x):
            x = self.first(x)
            x = self.second(x) + x
            return F.Activation(x, "relu") if relu_after else x

    net, x = randomize(Residual(), mx.nd.array(X)), mx.nd.array(X)
    if layout == "NHWC":
        net, x = mxpool.to_channels_last(net), mx.nd.array(last(X))
    expected, quantized = net(x), WAYS["quantize_net"](net, x)
    assert '"with_sum"' in quantized._cached_graph[1].tojson()
    assert_near(quantized(x), expected, 0.03)
    graph = quantized._cached_graph[1]
    assert Graph.of(graph.get_backend_symbol("MKLDNN_QUANTIZE")).json() == Graph.of(graph).json()


@pytest.mark.parametrize("way", ["quantize_net", "quantize_model"])
def test_an_output_that_a_float32_layer_reads_too(way):
    class Twice(Net):
        def hybrid_forward(self, F, x):
            y = self.stem(x)
            return y, F.sin(y)

    net = Twice()
    net.stem.initialize(mx.init.Xavier())
    net, x = mxpool.to_channels_last(net, output_layout="NCHW"), mx.nd.array(last(X))
    expected = net(x)
    assert_outputs(WAYS[way](net, x)(x), expected, 0.1)


@pytest.mark.parametrize("reshape", [lambda x: x.reshape((0, 0, -1)), mx.sym.flatten])
def test_a_3d_convolutions_output_can_be_reshaped_in_place(reshape):
    """Calibration runs such graphs."""
    volume = mx.sym.Convolution(mx.sym.var("data"), kernel=(2, 2, 2), num_filter=16)
    graph = reshape(volume).transpose()
    values = values_for(graph, data=(2, 4, 4, 4, 4))
    arrays = {name: mx.nd.array(value) for name, value in values.items()}
    (actual,) = graph.bind(mx.cpu(), arrays).forward()
    expected = volume.bind(mx.cpu(), arrays).forward()[0].asnumpy()
    assert_near(actual, expected.reshape(actual.shape[::-1]).T)


def test_optimize_for_gives_the_graph_that_quantization_starts_from():
    graph = checkpoint(mxpool.to_channels_last(original()))[0]
    assert operators(graph.optimize_for("MKLDNN_QUANTIZE")).count("_sg_mkldnn_conv") == 3
    assert operators(graph.optimize_for("MKLDNN")).count("Convolution") == 3


def test_a_transposed_weight_has_the_channels_first_values():
    graph, arguments, states = checkpoint(hand_written())
    _, quantized, _ = stock.quantize_model(graph, arguments, states, calib_mode="none")
    assert "net_stem_weight" not in quantized
    expected = original().stem.weight.data().asnumpy()
    assert np.array_equal(quantized["channels_first_net_stem_weight"].asnumpy(), expected)
