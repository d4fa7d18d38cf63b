"""Convolutions that compute in bfloat16 inside a model that is float32 to all that is around it."""

from dataclasses import replace

import mxnet as mx
import numpy as np
import pytest
import routes
from arrays import assert_close, sample
from convolving import LAST
from driving import ndarray
from models import assert_near, last, noise, operators, randomize, run_symbol, values_for
from mxnet.contrib import amp
from mxnet.gluon import nn
from processes import python
from sklearn.datasets import load_digits

import mxpool
from mxpool.core.routine import Pass
from mxpool.graph import acceleration
from mxpool.graph.context import Context
from mxpool.graph.ir import Graph, Ref
from mxpool.graph.pipeline import fit
from mxpool.jit import isa

needs_bfloat16 = pytest.mark.skipif(not isa.target().has_bfloat16, reason="no such instructions")
IMAGES = noise((4, 3, 48, 48))


class Net(nn.HybridBlock):
    """An image's three channels, a residual block, a depthwise layer, and box arithmetic."""

    def __init__(self):
        super().__init__(prefix="")
        self.stem, self.body = (
            nn.Conv2D(16, 3, activation="relu", prefix="stem_"),
            nn.HybridSequential(""),
        )
        self.body.add(nn.Conv2D(16, 3, padding=1, groups=16, prefix="depthwise_"))
        self.body.add(
            nn.BatchNorm(momentum=1, prefix="norm_"),
            nn.Swish(),
            nn.Conv2D(16, 1, prefix="project_"),
        )
        self.head = nn.Conv2D(4, 3, prefix="head_")

    def hybrid_forward(self, F, x):
        x = F.Pooling(self.stem(x), kernel=(2, 2), stride=(2, 2))
        return self.head(F.concat(self.body(x) + x, x)) / 8 + 1000


@pytest.fixture
def net():
    yield randomize(Net(), mx.nd.array(IMAGES), gain=1)
    mxpool.accelerate(False)


def results(net, x):
    """Predictions without the offset, and then those of training and a gradient."""
    net.hybridize()
    predicted = net(mx.nd.array(x)) - 1000
    with mx.autograd.record():
        trained = net(mx.nd.array(x)) - 1000
        loss = trained.square().sum()
    loss.backward()
    return [
        each.asnumpy() for each in (predicted, trained, net.collect_params()["stem_weight"].grad())
    ]


def assert_rounded(actual, expected):
    """Near, but not as near as float32 would be."""
    assert actual.dtype == np.float32
    assert_near(actual, expected, 0.03)
    assert np.abs(actual - expected).max() > 5e-4 * np.abs(expected).max()


@needs_bfloat16
@pytest.mark.parametrize("way", ["accelerated", "converted"])
def test_inference_and_training(net, way, tmp_path):
    expected, x = results(net, IMAGES), IMAGES
    acceleration.outcomes.clear()
    if way == "accelerated":
        mxpool.accelerate(dtype="bfloat16")
    else:
        net, x = mxpool.to_channels_last(net, dtype="bfloat16"), last(IMAGES)
        expected[:2] = map(last, expected[:2])
    for actual, right in zip(results(net, x), expected, strict=True):
        assert_rounded(actual, right)
    assert "in bfloat16: 3, in float32: 1" in str(mxpool.acceleration_report())
    net.export(str(tmp_path / "net"))
    assert all(
        a.dtype == np.float32 for a in mx.nd.load(str(tmp_path / "net-0000.params")).values()
    )
    assert "_contrib_" not in (tmp_path / "net-symbol.json").read_text()


def fitted(symbol, *passes):
    context = Context(
        False, {"data": last(IMAGES).shape}, {"data": "float32"}, forward_passes=passes
    )
    graph = fit(Graph.of(symbol), context)
    return graph, context.types(graph)


@needs_bfloat16
def test_feature_maps_stay_bfloat16_and_stock_never_sums_their_gradients(net):
    graph, types = fitted(mxpool.to_channels_last(net(mx.sym.var("data")), dtype="bfloat16"))
    found = [(n.op.split("_")[-1], types[Ref(n)].dtype[0]) for n in graph.nodes if n.inputs]
    assert [f"{op.removeprefix('Fused')}:{dtype}" for op, dtype in found] == [
        *(
            "Convolution:f",
            "Elementwise:b",
            "Pooling:b",
            "Fork:b",
            "Convolution:b",
            "Elementwise:b",
        ),
        *("Convolution:b", "ConcatChannels:b", "Convolution:b", "Elementwise:f"),
    ]


@needs_bfloat16
@pytest.mark.parametrize(
    ("op", "shape", "params"),
    [
        ("Convolution", (2, 9, 8, 18), {"kernel": (3, 3), "stride": (2, 1), "num_filter": 50}),
        ("Convolution", (2, 9, 8, 20), {"kernel": (3, 5), "num_filter": 20, "num_group": 20}),
        ("Convolution", (2, 4, 3, 5, 8), {"kernel": (2, 2, 3), "num_filter": 7}),
        ("Convolution", (3, 2, 2, 5, 8), {"kernel": (3, 3, 3), "pad": (1, 1, 1), "num_filter": 3}),
        ("Convolution", (2, 7, 1, 3, 24), {"kernel": (5, 5, 3), "pad": (2, 2, 1), "num_filter": 3}),
        (
            "Convolution",
            (2, 1, 10),
            {"kernel": (5,), "stride": (2,), "pad": (2,), "num_filter": 16},
        ),
        ("Deconvolution", (2, 11, 16), {"kernel": (4,), "stride": (2,), "num_filter": 12}),
    ],
)
def test_float32_weights_get_float32_gradients(op, shape, params):
    """On values that bfloat16 holds exactly, only the feature maps are rounded."""
    params = {**params, "layout": LAST[len(shape) - 2], "no_bias": False}
    shapes = getattr(mx.sym, op)(mx.sym.var("data"), **params).infer_shape(data=shape)[0]
    found = {}
    for dtype in ("float32", "bfloat16"):
        x, *weights = (sample(each, seed=seed) for seed, each in enumerate(shapes))
        arrays = [ndarray(x, dtype), *map(ndarray, weights)]
        for array in arrays:
            array.attach_grad()
        with mx.autograd.record():
            y = getattr(mx.nd.contrib, f"Fused{op}")(*arrays, weight_dtype="float32", **params)
        y.backward(ndarray(sample(y.shape, seed=5), dtype))
        found[dtype] = [y, *(array.grad for array in arrays)]
    dtypes = ("bfloat16", "bfloat16", "float32", "float32")
    for actual, expected, dtype in zip(found["bfloat16"], found["float32"], dtypes, strict=True):
        assert_close(actual, expected, dtype)


@needs_bfloat16
def test_digits_are_learnt_as_well_as_in_float32():
    digits, accuracy = load_digits(), {}
    x, label = mx.nd.array(digits.images[:, None] / 16), mx.nd.array(digits.target)
    for dtype in ("float32", "bfloat16"):
        mx.random.seed(0)
        net = nn.HybridSequential()
        for stride in (1, 1, 2):
            net.add(nn.Conv2D(16, 3, stride, 1), nn.BatchNorm(), nn.Activation("relu"))
        net.add(nn.Dense(10))
        net = mxpool.to_channels_last(net, input_layout="unchanged", dtype=dtype)
        net.initialize(mx.init.Xavier())
        net.hybridize()
        trainer = mx.gluon.Trainer(
            net.collect_params(), "sgd", {"momentum": 0.9, "learning_rate": 0.05}
        )
        for start in [*range(0, 1400, 50)] * 5:
            with mx.autograd.record():
                loss = mx.nd.softmax_cross_entropy(
                    net(x[start : start + 50]), label[start : start + 50]
                )
            loss.backward()
            trainer.step(50)
        accuracy[dtype] = (net(x[1400:]).argmax(1) == label[1400:]).mean().asscalar()
    assert accuracy["bfloat16"] > max(accuracy["float32"] - 0.025, 0.9)


@needs_bfloat16
def test_a_sum_that_float32_arithmetic_reads_too_is_not_rounded():
    params = {"kernel": (1, 1), "num_filter": 8}
    moved = mx.sym.Convolution(mx.sym.var("data"), **params) + 300
    graph = mx.sym.Group([moved - 300, mx.sym.Convolution(moved, **params)])
    x, *weights = values_for(graph, data=(2, 8, 4, 4)).values()
    expected = mx.nd.CachedOp(graph)(*map(mx.nd.array, (x, *weights)))[0]
    lowered = mxpool.to_channels_last(graph, dtype="bfloat16")
    actual = mx.nd.CachedOp(lowered)(*map(mx.nd.array, (last(x), *weights)))[0]
    assert_rounded(actual.asnumpy(), last(expected.asnumpy()))


def test_float32_that_was_chosen_or_compiled_stays_under_a_later_switch(net):
    expected = results(net, IMAGES)
    chosen, earlier = (mxpool.to_channels_last(net, dtype=dtype) for dtype in ("float32", None))
    earlier.hybridize()
    compiled = mx.nd.CachedOp(graph := earlier(mx.sym.var("data")))
    mxpool.accelerate(dtype="bfloat16")
    assert_near(results(chosen, last(IMAGES))[0], last(expected[0]), 5e-4)
    weights = (net.collect_params()[name].data() for name in graph.list_inputs()[1:])
    assert_near(compiled(mx.nd.array(last(IMAGES)), *weights) - 1000, last(expected[0]), 5e-4)


@needs_bfloat16
def test_a_split_trains_in_bfloat16_though_one_part_is_not_read():
    params = {"kernel": (1, 1), "num_filter": 32}
    part = mx.sym.split(mx.sym.Convolution(mx.sym.var("data"), **params), 2)[1]
    original = mx.sym.Convolution(part, **params)
    values = values_for(original, data=(2, 8, 5, 5))
    _, expected = run_symbol(original, values)
    converted = mxpool.to_channels_last(
        original, input_layout="unchanged", output_layout="unchanged", dtype="bfloat16"
    )
    assert_rounded(run_symbol(converted, values)[1]["data"], expected["data"])


def test_a_processor_without_the_instructions_runs_float32(net, monkeypatch):
    expected = results(net, IMAGES)[1]
    without = replace(isa.target(), has_bfloat16=False)
    monkeypatch.setattr(isa, "target", lambda: without)
    mxpool.accelerate(dtype="bfloat16")
    assert_near(results(net, IMAGES)[1], expected, 5e-4)
    assert "float32, since this processor cannot" in str(mxpool.acceleration_report()[-1])


@needs_bfloat16
@pytest.mark.parametrize("way", ["accelerated", "converted"])
def test_amps_casts_give_way_to_the_same_graph(net, way):
    x = mx.nd.array(IMAGES if way == "accelerated" else last(IMAGES))
    model = net if way == "accelerated" else mxpool.to_channels_last(net)
    model.hybridize()
    expected = model(x) - 1000
    mxpool.accelerate(way == "accelerated")
    lowered = amp.convert_hybrid_block(model, target_dtype="bfloat16", ctx=mx.cpu())
    assert_rounded((lowered(x) - 1000).asnumpy(), expected.asnumpy())
    if way == "converted":
        graph, _ = fitted(lowered._cached_graph[1], Pass.INFER)
        assert operators(graph) == ["_contrib_FusedSubgraph"]


def test_a_graph_that_goes_back_to_channels_first_is_float32_again(net):
    converted = mxpool.to_channels_last(net(mx.sym.var("data")), dtype="bfloat16")
    assert "bfloat16" in converted.tojson()
    assert "bfloat16" not in mxpool.to_channels_first(converted).tojson()


@pytest.mark.parametrize("dtype", ["float16", "half precision", np.int8, 16])
def test_other_dtypes_are_refused(net, dtype):
    for call in (mxpool.accelerate, lambda dtype: mxpool.to_channels_last(net, dtype=dtype)):
        with pytest.raises(ValueError, match="must be float32 or bfloat16"):
            call(dtype=dtype)
    assert not acceleration.enabled


def test_the_command_line(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("from mxpool.graph import acceleration\nprint(acceleration.dtype)")
    assert (
        python("-m", "mxpool", "run", "--accelerate", "--dtype", "bfloat16", script) == "bfloat16\n"
    )


@needs_bfloat16
def test_random_graphs():
    """The stage `soak` runs more."""
    output = python(routes.__file__, 0, 12, "bfloat16", MXNET_SUBGRAPH_VERBOSE=0)
    assert output.endswith("12 of 12 graphs agree\n")
