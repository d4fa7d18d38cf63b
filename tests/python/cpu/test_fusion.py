"""What a channels-last graph becomes when it is compiled."""

from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, assert_same_symbol, last, operators, values_for
from mxnet import sym as F

import mxpool
from mxpool.graph import patterns
from mxpool.graph.context import Context, Types
from mxpool.graph.ir import Graph
from mxpool.graph.pipeline import fit

SHAPE = (4, 4, 4, 4)


def conv(x, rank=2, **params):
    return F.Convolution(x, kernel=(3,) * rank, pad=(1,) * rank, num_filter=4, **params)


def norm(x, **params):
    return F.BatchNorm(x, **{"fix_gamma": False, "eps": 0.1, "momentum": 0.5, **params})


def fitted(symbol, shape=SHAPE, on_gpu=False, dtype="float32"):
    return fit(Graph.of(symbol), Context(on_gpu, {"data": shape}, {"data": dtype}))


def shared(x):
    y = conv(x)
    return F.relu(norm(y)) + y


def statistics(x):
    y, mean, _ = norm(conv(x), output_mean_var=True)
    return F.broadcast_add(y, F.BlockGrad(mean).reshape((1, -1, 1, 1)))


#: Graphs, and the operators that run them, less "_contrib_".
CHAINS = {
    "norm and relu": (lambda x: F.relu(norm(conv(x))), "FusedConvolution"),
    "stock's defaults": (lambda x: F.BatchNorm(conv(x, no_bias=True)), "FusedConvolution"),
    "frozen norm": (lambda x: norm(conv(x), use_global_stats=True), "FusedConvolution"),
    "clip": (lambda x: F.clip(conv(x), 0, 6), "FusedConvolution"),
    "leaky": (lambda x: F.LeakyReLU(norm(conv(x)), slope=0.1), "FusedConvolution"),
    "residual": (lambda x: F.Activation(norm(conv(x)) + x, "relu"), "FusedConvolution"),
    "residual first": (lambda x: x + norm(conv(x)), "FusedConvolution"),
    "projection": (lambda x: norm(conv(x)) + norm(conv(x)), "FusedConvolution FusedConvolution"),
    "pre-activation": (lambda x: conv(F.relu(norm(x))), "FusedBatchNorm Convolution"),
    "norm after relu": (lambda x: norm(F.relu(conv(x))), "FusedConvolution FusedBatchNorm"),
    "sum after relu": (lambda x: F.relu(conv(x)) + x, "FusedConvolution elemwise_add"),
    "two activations": (lambda x: F.clip(F.relu(conv(x)), 1, 2), "FusedConvolution clip"),
    "negative slope": (lambda x: F.LeakyReLU(conv(x), slope=-1), "Convolution LeakyReLU"),
    "sigmoid": (lambda x: F.Activation(conv(x), "sigmoid"), "Convolution Activation"),
    "read twice": (shared, "Convolution FusedBatchNorm elemwise_add"),
    "doubled": (lambda x: (y := conv(x)) + y, "Convolution elemwise_add"),
    "also an output": (lambda x: F.Group([y := conv(x), F.relu(y)]), "Convolution relu"),
    "would reorder variables": (
        lambda x: F.LayerNorm(x, axis=1) + conv(x),
        "LayerNorm Convolution elemwise_add",
    ),
    "concat": (
        lambda x: F.concat(F.concat(conv(x), x), F.concat(x, x), dim=2),
        "Convolution ConcatChannels ConcatChannels Concat",
    ),
    "transposes": (
        lambda x: F.Pooling_v1(conv(x), kernel=(1, 1)),
        "Convolution MoveChannels Pooling_v1 MoveChannels",
    ),
    "deconvolution": (
        lambda x: F.relu(norm(F.Deconvolution(x, kernel=(2, 2), num_filter=4))),
        "FusedDeconvolution",
    ),
    "statistics": (statistics, "Convolution BatchNorm BlockGrad Reshape Reshape FusedElementwise"),
}


@pytest.mark.parametrize("fusion", ["1", "0"])
@pytest.mark.parametrize("case", CHAINS)
def test_chains(case, fusion, monkeypatch):
    monkeypatch.setenv("MXPOOL_FUSION", fusion)
    build, expected = CHAINS[case]
    original = build(F.var("data"))
    converted = mxpool.to_channels_last(original)
    running = [op.removeprefix("_contrib_") for op in operators(fitted(converted))]
    assert running == (expected.split() if fusion == "1" else operators(converted))
    assert fitted(converted).symbol().list_outputs() == original.list_outputs()
    assert_same_symbol(original, converted, {"data": SHAPE})
    values = values_for(original, data=SHAPE)
    for one, other in zip(
        predict(converted, {**values, "data": last(values["data"])}),
        predict(original, values),
        strict=True,
    ):
        assert_near(one, last(other.asnumpy()))


def predict(symbol, values):
    outputs = mx.nd.CachedOp(symbol)(*(mx.nd.array(values[k]) for k in symbol.list_inputs()))
    return outputs if isinstance(outputs, list) else [outputs]


def test_channels_first_graphs_are_left_to_stock():
    graph = F.relu(norm(conv(F.var("data")))).transpose((0, 2, 3, 1))
    assert "_contrib_" not in graph.simple_bind(mx.cpu(), data=SHAPE).debug_str()


def test_executors_and_hand_written_graphs_are_fused_too():
    graph = F.relu(norm(conv(F.var("data"), layout="NHWC"), axis=-1))
    executor = graph.simple_bind(mx.cpu(), data=SHAPE)
    assert "Op:_contrib_FusedConvolution" in executor.debug_str()
    assert list(executor.arg_dict) == graph.list_arguments()
    wider = executor.reshape(allow_up_sizing=True, data=(2, 5, 9, 4))
    assert wider.forward()[0].shape == (2, 5, 9, 4)


def test_a_monitor_sees_every_layer_and_training_goes_on():
    graph = F.relu(conv(F.var("data"), layout="NHWC", name="conv"), name="relu")
    executor, seen = graph.simple_bind(mx.cpu(), data=SHAPE), []
    executor.set_monitor_callback(lambda name, array: seen.append(name.decode()))
    executor.arg_dict["conv_bias"][:] = 1
    assert executor.forward(is_train=True)[0].mean() == 1
    assert seen == ["conv_output", "relu_output"]
    executor.backward(mx.nd.ones(SHAPE))
    assert executor.grad_dict["conv_bias"].asnumpy().tolist() == [64] * 4


def test_a_hook_sees_every_layer():
    net = mx.gluon.nn.Conv2D(4, 3, activation="relu")
    net, seen = mxpool.to_channels_last(net), []
    net.initialize()
    net.hybridize(static_alloc=False)
    net.register_op_hook(lambda name, op, array: seen.append(op))
    net(mx.nd.ones(SHAPE)).wait_to_read()
    assert [op.decode() if isinstance(op, bytes) else op for op in seen] == [
        "Convolution",
        "Activation",
    ]


def test_a_wrong_shape_is_blamed_on_the_users_layer_and_forgotten():
    net = mxpool.to_channels_last(mx.gluon.nn.Conv2D(4, 3, in_channels=3, prefix="stem_"))
    net.initialize()
    net.hybridize()
    with pytest.raises(mx.MXNetError, match="stem_fwd"):
        net(mx.nd.ones((1, 3, 8, 8)))
    assert net(mx.nd.ones((1, 8, 8, 3))).shape == (1, 6, 6, 4)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_graph_for_a_gpu_has_stocks_operators_only(rank):
    """It is run on the CPU here."""
    shape = (4,) * (rank + 2)
    x = F.relu(norm(conv(F.var("data"), rank, num_group=2)))
    original = F.Deconvolution(x, kernel=(2,) * rank, num_filter=6)
    lowered = fitted(mxpool.to_channels_last(original), shape, on_gpu=True).symbol()
    assert not any(word in lowered.tojson() for word in ("weight_layout", "_contrib_"))
    assert_same_symbol(original, lowered, {"data": shape})


@pytest.mark.parametrize(
    "build",
    [
        statistics,
        lambda x: norm(conv(x), axis=2),
        lambda x: F.Deconvolution(x, kernel=(2, 2), num_filter=4, num_group=2),
    ],
)
def test_what_a_gpu_runs_channels_first_computes_the_same(build):
    original = build(F.var("data"))
    lowered = fitted(mxpool.to_channels_last(original), on_gpu=True)
    for node in lowered.nodes:
        if node.op in ("BatchNorm", "Deconvolution"):
            assert node.attrs.get("axis") == "1" or node.attrs["layout"] == "NCHW"
    assert_same_symbol(original, lowered.symbol(), {"data": SHAPE})


@pytest.mark.parametrize("by_hand", [False, True])
def test_channels_first_data_is_blamed_on_its_layout(by_hand):
    x = F.var("data")
    graph = conv(x, layout="NHWC") if by_hand else mxpool.to_channels_last(conv(x))
    arrays = {k: mx.nd.array(v) for k, v in values_for(graph, data=(1, 8, 9, 3)).items()}
    wrong = arrays | {"data": mx.nd.ones((1, 3, 8, 9))}
    compiled = mx.nd.CachedOp(graph)
    message = r"'data' has shape \(1, 3, 8, 9\), which fits as NCHW, but the model takes it as NHWC"
    for call in (
        lambda: graph.bind(mx.cpu(), wrong),
        lambda: graph.simple_bind(mx.cpu(), **{k: v.shape for k, v in wrong.items()}),
        lambda: compiled(*wrong.values()),
        lambda: (compiled(*arrays.values()), compiled(*wrong.values())),
    ):
        with pytest.raises(mx.MXNetError, match=message):
            call()
    with pytest.raises(mx.MXNetError) as error:
        graph.bind(mx.cpu(), arrays | {"data": mx.nd.ones((1, 5, 8, 9))})
    assert "fits as" not in str(error.value)


ACTIVATIONS = {
    "Activation": lambda F, x: F.Activation(x, act_type="relu"),
    "relu": lambda F, x: F.relu(x),
    "clip": lambda F, x: F.clip(x, 0, 6),
    "leaky": lambda F, x: F.LeakyReLU(x, slope=0.5),
    "flat leaky": lambda F, x: F.LeakyReLU(x, slope=0),
}


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("size", [1, 3], ids=["oneDNN", "Winograd"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_fused_activation_treats_nan_as_stocks_does(name, size, train):
    x, weight = mx.nd.ones((1, 64, 16, 16)), mx.nd.ones((64, 64, size, size)) / 64
    x[0, 0, 5, 5] = np.nan

    def model(F, x, weight):
        y = F.Convolution(x, weight, kernel=(size, size), num_filter=64, no_bias=True)
        return ACTIVATIONS[name](F, y)

    graph = mxpool.to_channels_last(model(F, F.var("data"), F.var("weight")))
    assert operators(fitted(graph, (1, 16, 16, 64))) == ["_contrib_FusedConvolution"]
    with mx.autograd.train_mode() if train else mx.autograd.predict_mode():
        y = mx.nd.CachedOp(graph)(x.transpose((0, 2, 3, 1)), weight)
    np.testing.assert_allclose(y.asnumpy(), last(model(mx.nd, x, weight).asnumpy()), rtol=1e-4)


def _pooled(x):
    return F.Pooling(F.relu(F.BatchNorm(x)), kernel=(2, 2))


@pytest.mark.parametrize("ends", ["channels_last", "unchanged"])
@pytest.mark.parametrize("build", [_pooled, lambda x: F.Pooling_v1(conv(x), kernel=(1, 1))])
def test_the_reasons_for_transposes_change_nothing(build, ends):
    converted = mxpool.to_channels_last(build(F.var("data")), input_layout=ends, output_layout=ends)
    bare = Graph.of(converted).rebuilt(lambda node, inputs: node.replace(inputs, __reason__=None))
    assert operators(fitted(bare.symbol())) == operators(fitted(converted)) != operators(converted)


def test_a_graph_that_is_converted_back_is_left_to_stock():
    graph = mxpool.to_channels_first(F.relu(conv(F.var("data"), layout="NHWC")))
    assert "transpose" in operators(graph) and operators(fitted(graph)) == operators(graph)


@pytest.mark.parametrize(("dtype", "count"), [("float32", 1), ("float64", 2)])
def test_shapes_are_inferred_again_only_after_a_change(dtype, count, monkeypatch):
    graphs, infer = [], Types.__init__
    monkeypatch.setattr(Types, "__init__", lambda *a: graphs.append(a[1]) or infer(*a))
    fitted(mxpool.to_channels_last(F.relu(norm(conv(F.var("data"))))), dtype=dtype)
    assert len(graphs) == count


@pytest.fixture
def sum_of_any_sizes(monkeypatch):
    """A graph, and a row that fuses its sum only at the sizes at which nothing is broadcast."""
    row = patterns.Pattern(
        "residual",
        ("broadcast_add",),
        lambda c: c.inputs[0].shape == c.inputs[1].shape,
        after=("convolution",),
        sets={"add_residual": True},
    )
    monkeypatch.setattr(patterns, "PATTERNS", (*patterns.PATTERNS, row))
    y = F.Convolution(F.var("data"), kernel=(1, 1), num_filter=4, layout="NHWC", name="conv")
    return F.broadcast_add(y, F.var("other"))


#: Of the two terms.
SIZES = [
    {"data": (1, rows, 3, 4), "other": (1, other_rows, 3, 4)}
    for rows, other_rows in [(5, 5), (5, 1), (2, 2), (2, 1), (5, 5), (1, 5)]
]


def _summed(values):
    return values["data"] @ values["conv_weight"][:, 0, 0].T + values["conv_bias"] + values["other"]


@pytest.mark.parametrize("static", [False, True])
def test_a_pattern_that_reads_lengths_is_right_at_every_size(sum_of_any_sizes, static):
    compiled = mx.nd.CachedOp(
        sum_of_any_sizes, [("static_alloc", static), ("static_shape", static)]
    )
    for shapes in SIZES * 2:
        values = values_for(sum_of_any_sizes, **shapes)
        assert_near(compiled(*map(mx.nd.array, values.values())), _summed(values))
    assert len(set(compiled._variants.values())) == 2  # fused and not


def test_such_a_pattern_is_right_after_an_executor_is_reshaped(sum_of_any_sizes):
    executor = sum_of_any_sizes.simple_bind(mx.cpu(), **SIZES[0])
    weight = executor.arg_dict["conv_weight"]
    for shapes in SIZES:
        executor = executor.reshape(partial_shaping=True, allow_up_sizing=True, **shapes)
        assert ("FusedConvolution" in executor.debug_str()) == (shapes["data"] == shapes["other"])
        values = values_for(sum_of_any_sizes, **shapes)
        weight[:] = values["conv_weight"]
        others = {k: v for k, v in values.items() if k != "conv_weight"}
        assert_near(executor.forward(is_train=True, **others)[0], _summed(values))
        executor.backward(mx.nd.ones_like(executor.outputs[0]))
        assert_near(executor.grad_dict["conv_bias"], np.full(4, executor.outputs[0].size / 4))


def test_otherwise_a_new_size_runs_no_pass():
    graph = mxpool.to_channels_last(F.relu(conv(F.var("data"))))
    compiled, known = mx.nd.CachedOp(graph), []
    for rows in (3, 5):
        compiled(*map(mx.nd.array, values_for(graph, data=(1, rows, 3, 4)).values()))
        known.append(list(compiled._variants))
    assert known[0] == known[1]


def test_a_monitor_sees_every_layer_of_a_reshaped_executor():
    graph = F.relu(conv(F.var("data"), layout="NHWC", name="conv"), name="relu")
    executor, seen = graph.simple_bind(mx.cpu(), data=SHAPE).reshape(data=(2, 4, 4, 4)), []
    executor.set_monitor_callback(lambda name, array: seen.append(name.decode()))
    executor.forward()[0].wait_to_read()
    assert seen == ["conv_output", "relu_output"]


def test_the_stored_graph_is_fused():
    path = Path(__file__).parents[1] / "common/stored/channels-last"
    running = operators(
        fitted(mx.sym.load(f"{path}-symbol.json"), np.load(f"{path}.npz")["data"].shape)
    )
    expected = """
        FusedConvolution Deconvolution FusedElementwise Pooling MaxUnpool
        MoveChannels LRN MoveChannels ConcatChannels Pooling Pooling Pooling Pooling Pooling
        FullyConnected sigmoid Reshape Reshape FusedElementwise Pooling slice mean Convolution
        MoveChannels FullyConnected
    """
    assert [op.removeprefix("_contrib_") for op in running] == expected.split()
