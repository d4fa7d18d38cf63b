"""`to_channels_last` as a user meets it: its options, and blocks."""

import copy
import pickle
import warnings

import mxnet as mx
import pytest
from models import assert_near, assert_same_symbol, first, last, noise, operators, randomize
from mxnet import sym as F
from mxnet.gluon import nn
from processes import script

import mxpool
from mxpool import layout_report, to_channels_first, to_channels_last
from mxpool.graph import GraphError

SHAPE = (4, 4, 4, 4)  # so that a wrong layout would fit


def conv(x, **params):
    return F.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=4, **params)


def sequence(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def features():
    return sequence(nn.Conv2D(4, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"))


def classifier():
    return sequence(features(), nn.MaxPool2D(), nn.Dense(3))


@pytest.fixture
def x():
    return mx.nd.array(noise(SHAPE))


@pytest.fixture(params=["imperative", "hybridized", "static"])
def convert(request):
    def converted(block):
        net, static = to_channels_last(block), request.param == "static"
        if request.param != "imperative":
            net.hybridize(static_alloc=static, static_shape=static)
        return net

    return converted


def nhwc(x):
    return x.transpose((0, 2, 3, 1))


class Masked(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.body = features()

    def hybrid_forward(self, F, x, mask, nothing=None):
        y = F.broadcast_mul(self.body(x), mask)
        return y, [F.mean(y, axis=(2, 3)), F.sigmoid(y)]


@pytest.mark.parametrize("takes", ["channels_last", "NHWC", "channels_first", "unchanged", "NCHW"])
@pytest.mark.parametrize("gives", ["channels_last", "channels_first"])
def test_the_ends_are_as_asked(takes, gives):
    original = F.relu(conv(F.var("data")))
    converted = to_channels_last(original, input_layout=takes, output_layout=gives)
    takes_last, gives_last = takes in ("channels_last", "NHWC"), gives == "channels_last"
    assert_same_symbol(original, converted, {"data": SHAPE}, ["data"] * takes_last, [gives_last])
    report = layout_report(converted)
    assert report.inputs == {"data": "NHWC" if takes_last else "NCHW"}
    assert list(report.outputs.values()) == ["NHWC" if gives_last else "NCHW"]
    assert len(report.transposes) == 2 - takes_last - gives_last


def test_inputs_are_told_from_parameters():
    left, right, skip = F.var("left"), F.var("right"), F.var("skip")
    centred = F.broadcast_sub(F.var("data"), F.var("pixel_mean", shape=(1, 4, 1, 1)))
    y = conv(F.concat(left, right, centred)) + skip + F.var("position_weight")
    original = F.broadcast_mul(y, F.var("scale"))
    images = ["left", "right", "data", "skip"]
    shapes = dict.fromkeys(images, SHAPE) | {"scale": (4, 1, 1)}
    converted = to_channels_last(original)
    assert layout_report(converted).inputs == dict.fromkeys(images, "NHWC") | {"scale": None}
    assert_same_symbol(original, converted, shapes, images)
    converted = to_channels_last(original, input_layout={"right": "unchanged"})
    assert_same_symbol(original, converted, shapes, ["left", "data", "skip"])


@pytest.mark.parametrize("name", ["data", "image", "image_var"])
def test_an_input_that_looks_like_a_parameter(name):
    converted = to_channels_last(conv(F.var(name, lr_mult=0.2)))
    assert layout_report(converted).inputs == {name: "NHWC"}
    assert operators(converted) == ["Convolution"]


def test_a_declared_shape_follows_the_layout():
    converted = to_channels_last(conv(F.var("data", shape=(2, 3, 5, 7))))
    assert converted.infer_shape()[1] == [(2, 5, 7, 4)]


def test_an_input_that_no_layer_takes_as_an_image():
    original = F.FullyConnected(F.var("data"), num_hidden=3)
    with pytest.warns(UserWarning, match="no layer takes 'data' as an image"):
        assert operators(to_channels_last(original)) == ["FullyConnected"]
    converted = to_channels_last(original, input_layout="NHWC")
    assert_same_symbol(original, converted, {"data": SHAPE})
    assert operators(to_channels_first(converted)) == ["FullyConnected"]


def test_an_output_that_is_not_known_to_be_an_image():
    original = conv(F.var("data")).reshape(SHAPE)
    assert_same_symbol(original, to_channels_last(original), {"data": SHAPE}, spatial=[False])
    converted = to_channels_last(original, output_layout=["NHWC"])
    assert_same_symbol(original, converted, {"data": SHAPE})


def test_text_needs_no_transpose_at_all():
    words = F.Embedding(F.BlockGrad(F.var("data")), input_dim=9, output_dim=4).transpose((0, 2, 1))
    original = F.Convolution(words, kernel=(3,), num_filter=4).max(axis=2)
    converted = to_channels_last(original, input_layout="unchanged")
    assert operators(converted) == ["BlockGrad", "Embedding", "Convolution", "max"]
    assert_same_symbol(original, converted, {"data": (4, 6)}, images=[])


def test_what_is_channels_last_already_is_respected():
    x = F.BatchNorm(conv(F.var("data"), layout="NHWC"), axis=3)
    original = F.Pooling(x, kernel=(2, 2), layout="NHWC")
    assert to_channels_last(original).tojson() == original.tojson()
    converted = to_channels_first(original)
    assert_same_symbol(original, converted, {"data": SHAPE}, move=first)
    assert set(layout_report(converted).layers.values()) == {"NCHW"}


def test_a_models_own_transposes_cancel():
    original = conv(F.var("data").transpose((0, 3, 1, 2))).transpose((0, 2, 3, 1))
    converted = to_channels_last(original)
    assert operators(converted) == ["Convolution"]
    assert_same_symbol(original, converted, {"data": SHAPE}, images=[], spatial=[False])


def test_converting_twice_changes_nothing():
    once = to_channels_last(F.flatten(conv(F.Pooling_v1(conv(F.var("data")), kernel=(1, 1)))))
    twice = to_channels_last(once)
    assert operators(twice) == operators(once)
    assert_same_symbol(once, twice, {"data": SHAPE}, images=[])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_layout": "HWC"}, "input_layout is 'HWC', but must be channels_last"),
        ({"output_layout": None}, "output_layout is None"),
        ({"input_layout": "NDHWC"}, "input_layout of 'data' is NDHWC, but it has 4 axes"),
        ({"input_layout": {"image": "NHWC"}}, "names 'image', but there are only data"),
        ({"output_layout": ["NHWC", "NHWC"]}, "has 2 entries, for scores_output"),
        ({"output_layout": ["channels_last"]}, "'scores_output' is channels_last, but it has 2"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(GraphError, match=message):
        to_channels_last(F.flatten(conv(F.var("data")), name="scores"), **options)


def test_a_model_without_a_graph(x):
    with pytest.raises(TypeError, match="is a Sequential, but must be a HybridBlock or a Symbol"):
        to_channels_last(nn.Sequential())
    net = to_channels_last(nn.HybridLambda(lambda F, x: x / x.shape[1]))
    with pytest.raises(GraphError, match=r"HybridLambda must work hybridized.*shape"):
        net(x)


def test_the_report_reads():
    graph = F.Pooling_v1(conv(F.var("data"), name="stem"), kernel=(1, 1), name="norm")
    assert str(layout_report(to_channels_last(graph))).splitlines() == [
        "input data: NHWC",
        "output norm_output: NHWC",
        "channels-last convolutions and poolings: 1 of 2",
        "transposes: 2",
        "  after stem: Pooling_v1 'norm' runs channels-first only",
        "  after norm_inner: output 'norm_output' is NHWC",
    ]


@pytest.mark.parametrize("flags", [None, {}, {"static_alloc": True, "static_shape": True}])
def test_a_block_infers_the_originals_shapes_and_leaves_it_alone(flags):
    original, x = classifier(), mx.nd.array(noise((2, 3, 6, 10)))
    net = to_channels_last(original)
    net.initialize()
    if flags is not None:
        net.hybridize(**flags)
    y = net(nhwc(x))
    assert original[0][0].weight.shape == (4, 3, 3, 3) and not original[0]._active
    assert net.collect_params().keys() == original.collect_params().keys()
    assert isinstance(net, nn.HybridSequential) and len(net) == 3
    assert_near(y, original(x))
    wider = mx.nd.array(noise((5, 3, 7, 11)))
    assert_near(net(nhwc(wider)), original(wider))
    assert_near(y, original(x))  # no later call writes to an earlier output


def train(net, x, steps=3):
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.02})
    for _ in range(steps):
        net(x)  # evaluating in between must not leave stale weights behind
        with mx.autograd.record():
            loss = (net(x) ** 2).mean() + net(x * 2).mean()
        loss.backward()
        trainer.step(1)


def test_what_is_saved_after_training_loads_into_the_stock_model(x, convert, tmp_path):
    stock, net = randomize(classifier(), x), convert(randomize(classifier(), x))
    before = net(nhwc(x))
    stock.hybridize()
    train(stock, x)
    train(net, nhwc(x))
    assert_near(net(nhwc(x)), stock(x))
    assert (net(nhwc(x)) - before).abs().max() > 0.01
    net.save_parameters(str(tmp_path / "trained"))
    fresh = classifier()
    fresh.load_parameters(str(tmp_path / "trained"))
    assert_near(fresh(x), stock(x))
    randomize(classifier(), x).save_parameters(str(tmp_path / "untrained"))
    net.load_parameters(str(tmp_path / "untrained"))
    assert_near(net(nhwc(x)), before)


def test_nested_inputs_and_outputs(x, convert):
    mask = mx.nd.array(noise((4, 1, 4, 4), 1))
    original = randomize(Masked(), x, mask)
    y, (means, z) = convert(original)(nhwc(x), nhwc(mask), None)
    expected = original(x, mask)
    assert_near(y, nhwc(expected[0]))
    assert_near(means, expected[1][0])
    assert_near(z, nhwc(expected[1][1]))
    scale = mx.nd.array(noise((4, 1, 1)))  # of another rank, so no image
    net = convert(original)
    assert layout_report(net, x, scale).inputs == {"data0": "NHWC", "data1": None}
    assert_near(net(nhwc(x), scale)[0], nhwc(original(x, scale)[0]))
    with pytest.raises(GraphError, match="'data1' is broadcast against an image"):
        net(F.var("x"), F.var("mask"))


def test_a_converted_block_inside_another_twice(x):
    class Siamese(nn.HybridBlock):
        def __init__(self, tower):
            super().__init__()
            self.tower = tower

        def hybrid_forward(self, F, x):
            return self.tower(x) * self.tower(-x)

    gradients = []
    for convert, data in ((lambda net: net, x), (to_channels_last, nhwc(x))):
        net = Siamese(convert(randomize(classifier(), x)))
        net.hybridize()
        with mx.autograd.record():
            y = net(data)
        y.backward()
        gradients.append(net.tower[0][0].weight.grad())
    assert_near(*gradients)


def test_a_block_that_differs_in_training(x, convert):
    class Auxiliary(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.body, self.head = features(), nn.Conv2D(2, 1)

        def hybrid_forward(self, F, x):
            return self.head(self.body(x)) if mx.autograd.is_training() else self.body(x)

    net = convert(Auxiliary())
    net.initialize()
    for _ in range(2):
        assert net(x).shape == (4, 4, 4, 4)
        with mx.autograd.record():
            assert net(x).shape == (4, 4, 4, 2)


def test_export_and_import(x, tmp_path):
    original = randomize(classifier(), x)
    original.hybridize()
    expected = original(x)
    net = to_channels_last(original)
    net(nhwc(x))
    for name, model in (("last", net), ("first", original)):
        model.export(str(tmp_path / name))
    imported_last, imported_first = (
        nn.SymbolBlock.imports(
            f"{tmp_path}/{name}-symbol.json", "data", f"{tmp_path}/{name}-0000.params"
        )
        for name in ("last", "first")
    )
    assert "Fused" not in (tmp_path / "last-symbol.json").read_text()
    assert_near(imported_last(nhwc(x)), expected)
    assert_near(to_channels_last(imported_first)(nhwc(x)), expected)
    assert_near(imported_first(x), expected)
    assert_near(to_channels_first(imported_last)(x), expected)
    assert_near(to_channels_first(net)(x), expected)
    assert_near(to_channels_last(net)(nhwc(x)), expected)


def test_a_slice_or_a_copy_is_channels_last_too(x, convert):
    original = randomize(classifier(), x)
    net = convert(original)
    assert_near(net[:2](nhwc(x)), nhwc(original[:2](x)))
    assert_near(net(nhwc(x)), original(x))
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert_near(twin(nhwc(x)), original(x))


def test_float64_runs_on_stocks_convolution(x, convert):
    original = randomize(sequence(nn.Conv2D(4, 3), nn.MaxPool2D()), x)
    net, expected = convert(original), nhwc(original(x))
    assert_near(net(nhwc(x)), expected)
    net.cast("float64")
    y = net(nhwc(x).astype("float64"))
    assert y.dtype.__name__ == "float64"
    assert_near(y.astype("float32"), expected)


def test_a_block_without_convolutions(x, convert):
    original = randomize(sequence(nn.BatchNorm(), nn.GlobalAvgPool2D()), x)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_near(convert(original)(nhwc(x)), nhwc(original(x)))


def test_summary(capsys):
    net = to_channels_last(classifier())
    net.initialize()
    net.summary(mx.nd.ones((2, 6, 10, 3)))
    assert "(2, 4, 3, 5)" in capsys.readouterr().out and net[0][0].weight.shape == (4, 3, 3, 3)


def test_inside_a_loop(x):
    class EachFrame(nn.HybridBlock):
        def __init__(self, body):
            super().__init__()
            self.body = body

        def hybrid_forward(self, F, frames):
            return F.contrib.foreach(lambda frame, _: (self.body(frame), []), frames, [])[0]

    body = randomize(classifier(), x)
    net, frames = EachFrame(to_channels_last(body)), mx.nd.stack(nhwc(x), nhwc(-x))
    net.hybridize(static_alloc=True, static_shape=True)
    expected = mx.nd.stack(body(x), body(-x))
    assert_near(net(frames), expected)
    for_stock = to_channels_first(net, input_layout="unchanged")
    assert_near(for_stock(frames), expected)
    for_stock.hybridize(False)
    assert_near(for_stock(frames), expected)
    assert "weight_layout" not in for_stock(F.var("data")).tojson()


def test_numpy_mode():
    source = """
        import mxnet as mx, mxpool
        from models import assert_near, last, noise
        from mxnet.gluon import nn
        mx.npx.set_np()

        class Net(nn.HybridBlock):
            def __init__(self):
                super().__init__()
                self.conv, self.norm, self.dense = nn.Conv2D(4, 1), nn.BatchNorm(), nn.Dense(3)

            def hybrid_forward(self, F, x):
                y = F.npx.relu(self.norm(self.conv(x)))
                y = F.np.concatenate([y * 2 + x, y - y.mean(axis=1, keepdims=True)], axis=1)
                return y, self.dense(y)

        original, x = Net(), noise((4, 4, 4, 4))
        net = mxpool.to_channels_last(original)
        net.initialize()
        for _ in ("imperative", "hybridized"):
            y, scores = net(mx.np.array(last(x)))
            expected = original(mx.np.array(x))
            assert_near(y, last(expected[0].asnumpy()))
            assert_near(scores, expected[1])
            print(type(y).__name__, len(mxpool.layout_report(net).transposes))
            net.hybridize()
        for layer in nn.Conv1D, nn.Conv1DTranspose:
            layer = layer(4, 3, layout="NWC")
            layer.initialize(mx.init.Xavier())
            print(layer(mx.np.ones((2, 9, 5))).shape)
    """
    assert script(source) == "ndarray 1\nndarray 1\n(2, 7, 4)\n(2, 11, 4)\n"


def test_module_trains_as_the_original_does():
    pooled = F.Pooling(F.relu(F.BatchNorm(conv(F.var("data"), name="c"), name="b")), kernel=(2, 2))
    original = F.SoftmaxOutput(F.FullyConnected(pooled, num_hidden=3, name="d"), name="softmax")
    x, labels, results = noise((8, 3, 5, 7)), mx.nd.array([0, 1, 2, 0, 1, 2, 0, 1]), []
    for graph, images in ((original, x), (mxpool.to_channels_last(original), last(x))):
        mx.random.seed(0)
        module, batches = mx.mod.Module(graph), mx.io.NDArrayIter(images, labels, batch_size=4)
        module.fit(batches, num_epoch=2, initializer=mx.init.Xavier())
        results.append(module.predict(mx.io.NDArrayIter(images, labels, batch_size=8)))
    assert_near(*results)
