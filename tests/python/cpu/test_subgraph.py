"""Runs of nodes that become one in inference, against the original on stock's operators."""

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, last, noise, operators, values_for
from mxnet import sym as F
from processes import script
from switching import on_both

import mxpool
from mxpool.core.routine import Pass
from mxpool.graph import estimates
from mxpool.graph.context import Context
from mxpool.graph.ir import Graph
from mxpool.graph.pipeline import fit
from mxpool.ops.subgraph import placement, plans


def conv(x, filters=16, size=1, **params):
    pad = (size // 2 * params.get("dilate", (1,))[0],) * 2
    return F.Convolution(x, kernel=(size, size), pad=pad, num_filter=filters, **params) / size / 4


def dense_block(x):
    x = conv(x)
    for _ in range(3):
        x = F.concat(
            x, F.Convolution(F.relu(F.BatchNorm(x)), kernel=(3, 3), pad=(1, 1), num_filter=16)
        )
    return F.Pooling(x, kernel=(2, 2), stride=(2, 2))


def inception(x):
    y = conv(x, 5)
    inner = F.concat(conv(y, 3), F.Pooling(y, kernel=(3, 3), pad=(1, 1)))
    return F.concat(y, inner, conv(y, 16, 3, dilate=(2, 2)), conv(inner, 8, 3, num_group=8))


def excited(x):
    y = conv(x)
    return conv(F.broadcast_mul(y, F.sigmoid(conv(F.Pooling(y, global_pool=True)))))


def gated(x, squash):
    y = conv(x)
    gate = F.FullyConnected(F.Pooling(y, global_pool=True), num_hidden=16)
    gate = squash(gate).reshape((0, 0, 1, 1))
    return conv(F.broadcast_mul(y, gate))


def shuffled(x):
    for _ in range(2):
        kept, y = F.split(conv(x), 2)
        x = F.concat(kept, conv(conv(y, 8, 3), 8))
        x = x.reshape((0, -4, 2, -1, -2)).swapaxes(1, 2).reshape((0, -3, -2))
    return x


def late_shortcut(x):
    y = conv(x)
    return F.Convolution(F.cos(conv(y)), kernel=(1, 1), num_filter=16) + conv(conv(y))


def shared_layer(x):
    weight = F.var("weight")
    return conv(F.BatchNorm(conv(F.BatchNorm(conv(x, weight=weight)), weight=weight)))


#: Graphs, and how many subgraphs they have.
GRAPHS = {
    "dense block": (dense_block, 1),
    "nested concatenations": (inception, 1),
    "a tensor that is joined twice": (lambda x: conv(F.concat(y := conv(x), y, F.concat(y, x))), 1),
    "an output that is also joined": (lambda x: F.Group([y := conv(x), F.concat(y, conv(y))]), 1),
    "a gate": (excited, 1),
    "a gate through stock's nodes": (lambda x: gated(x, F.cos), 2),
    "a dense layer and a softmax": (lambda x: gated(x, F.softmax), 1),
    "a normalized dense layer": (lambda x: gated(x, lambda y: F.relu(F.BatchNorm(y)) + 1), 1),
    "joined rows": (
        lambda x: F.concat(*(conv(x, n).transpose((0, 2, 3, 1)).flatten() for n in (3, 4))),
        1,
    ),
    "side outputs": (lambda x: F.Group([F.cos(y := conv(x)), F.cos(y := conv(y)), conv(y)]), 1),
    "repeated pixels": (lambda x: conv(conv(x).repeat(2, axis=-1).repeat(2, axis=-2)), 1),
    "splits and shuffles": (shuffled, 1),
    "slices": (
        lambda x: F.Group(
            [
                conv(F.slice_axis(y := conv(x), 1, 3, -2)),
                F.Pooling(F.slice_axis(y, 1, -7, None), kernel=(2, 2)),
            ]
        ),
        1,
    ),
    "a shortcut between a layer and its weights": (late_shortcut, 1),
    "a shared weight": (shared_layer, 1),
    "prelu": (lambda x: conv(F.LeakyReLU(conv(x), act_type="prelu")), 1),
    "deconvolution": (
        lambda x: conv(
            F.relu(F.BatchNorm(F.Deconvolution(x, kernel=(4, 4), stride=(2, 2), num_filter=5)))
        ),
        1,
    ),
}


def stock_results(symbol, values):
    outputs = mx.nd.CachedOp(symbol)(*(mx.nd.array(values[k]) for k in symbol.list_inputs()))
    return [last(each.asnumpy()) for each in (outputs if isinstance(outputs, list) else [outputs])]


@pytest.mark.parametrize("backend", ["", "onednn"])
@pytest.mark.parametrize("case", GRAPHS)
def test_results(case, backend, monkeypatch):
    """Whole, a few samples at a time, and one by one. Each has sizes of its own, to be planned."""
    monkeypatch.setenv("MXPOOL_BACKEND", backend)
    build, count = GRAPHS[case]
    original = build(F.var("data"))
    converted = mxpool.to_channels_last(original)
    for width, cached in enumerate((1 << 30, 150_000, 1), 20 + 3 * len(backend)):
        monkeypatch.setattr(plans, "_CACHED_BYTES", cached)
        monkeypatch.setattr(plans, "_DATA_PER_WEIGHT", cached / 1e5)
        values = values_for(original, data=(6, 16, 17, width))
        expected, values["data"] = stock_results(original, values), last(values["data"])
        arrays = {name: mx.nd.array(value) for name, value in values.items()}
        executor = converted.simple_bind(mx.cpu(), "null", data=arrays["data"].shape)
        executor.copy_params_from(arrays, arrays, allow_extra_params=True)
        assert executor.debug_str().count("Op:_contrib_FusedSubgraph") == count
        for _ in range(2):  # the second time with packed weights
            for actual, right in zip(executor.forward(), expected, strict=True):
                assert_near(actual, right)


def test_a_section_waits_for_the_one_before_whose_memory_it_takes():
    """Of four threads one is usually late. The second section packs nothing, which would wait."""
    source = """
        import mxnet as mx, mxpool
        from models import assert_near, last, values_for
        F = mx.sym
        y = F.var("data")
        for _ in range(2):
            y = F.relu(F.Convolution(y, kernel=(1, 1), num_filter=32))
        y = F.relu(F.BatchNorm(F.Pooling(y, kernel=(2, 2), stride=(2, 2))))
        y = F.Pooling(y, global_pool=True, pool_type="avg")
        x, *weights = map(values_for(y, data=(8, 16, 96, 96)).get, y.list_inputs())
        expected = last(mx.nd.CachedOp(y)(*map(mx.nd.array, (x, *weights))).asnumpy())
        compiled = mx.nd.CachedOp(mxpool.to_channels_last(y))
        arrays = list(map(mx.nd.array, (last(x), *weights)))
        for _ in range(20):
            assert_near(compiled(*arrays), expected)
    """
    script(source, OMP_NUM_THREADS=4)


@pytest.mark.parametrize(
    "gate",
    [
        F.tanh,
        lambda y: F.split(F.concat(y, y), 2)[0],
        lambda y: F.reshape(F.reshape(y, (0, -4, 2, -1, -2)), (0, -3, -2)),
    ],
)
def test_a_states_batch_follows_from_what_it_is_multiplied_by(gate):
    original = gate(conv(F.zeros((0, 16, 6, 6)))) * conv(F.var("data"))
    converted, values = mxpool.to_channels_last(original), values_for(original, data=(3, 16, 6, 6))
    (expected,), values["data"] = stock_results(original, values), last(values["data"])
    assert_near(mx.nd.CachedOp(converted)(*map(mx.nd.array, values.values())), expected)
    assert converted.simple_bind(mx.cpu(), "null", data=(3, 6, 6, 16)).outputs[0].shape[0] == 3


@pytest.mark.parametrize(
    "build",
    [
        lambda y, noise: F.Group([F.random.normal_like(y), conv(y + noise())]),
        lambda y, noise: noise() * conv(noise() + y),
        lambda y, noise: noise() + F.Convolution(noise() + y, kernel=(1, 1), num_filter=16),
    ],
)
def test_random_nodes_draw_in_stocks_order(build, monkeypatch):
    monkeypatch.setattr(estimates, "pays", lambda _: True)
    graph = build(conv(F.var("data")), lambda: F.random.normal(shape=(2, 16, 5, 5)))
    values = values_for(graph, data=(2, 16, 5, 5))
    for expected, actual in zip(*on_both(lambda: stock_results(graph, values)), strict=True):
        assert_near(actual, expected)
    assert mxpool.acceleration_report()[-1].accelerated


def test_a_change_to_one_weight_or_statistic_is_seen():
    original = shared_layer(F.var("data"))
    compiled = mx.nd.CachedOp(mxpool.to_channels_last(original))
    values = values_for(original, data=(2, 16, 5, 5))
    arrays = {k: mx.nd.array(last(v) if k == "data" else v) for k, v in values.items()}
    for name in original.list_inputs():
        values[name] = values[name] * 1.5
        arrays[name] *= 1.5
        y = compiled(*(arrays[each] for each in original.list_inputs()))
        assert_near(y, *stock_results(original, values), name=name)


def test_train_mode_without_a_gradient_uses_the_batchs_statistics():
    original = dense_block(F.var("data")) * 2 + 1
    values = values_for(original, data=(3, 16, 6, 6))
    converted = mxpool.to_channels_last(original)
    with mx.autograd.train_mode():
        (expected,) = stock_results(original, values)
        values["data"] = last(values["data"])
        arrays = [mx.nd.array(values[name]) for name in original.list_inputs()]
        assert_near(mx.nd.CachedOp(converted)(*arrays), expected)


def test_a_filter_that_a_member_computes_is_packed_on_every_call():
    params = {"kernel": (1, 1), "num_filter": 4, "no_bias": True, "layout": "NHWC"}
    template = F.Pooling(F.var("template"), global_pool=True, pool_type="avg", layout="NHWC")
    graph = F.Convolution(F.var("data"), template, **params)
    context = Context(False, {"data": (4, 2, 2, 3), "template": (4, 2, 2, 3)}, {"data": "float32"})
    context.forward_passes = (Pass.INFER,)
    assert operators(fit(Graph.of(graph), context)) == ["_contrib_FusedSubgraph"]
    compiled, x = mx.nd.CachedOp(graph), mx.nd.ones((4, 2, 2, 3))
    assert [compiled(x, x * k).mean().asscalar() for k in (1, 2)] == [3, 6]


def test_layers_can_be_kept_apart_for_the_profiler(monkeypatch):
    monkeypatch.setenv("MXPOOL_FUSION", "layers")
    graph = mxpool.to_channels_last(conv(conv(F.var("data"))))
    compiled = graph.simple_bind(mx.cpu(), "null", data=(1, 2, 2, 3)).debug_str()
    assert compiled.count("Op:_contrib_FusedConvolution") == 2


def test_a_size_that_does_not_fit_is_blamed_on_its_layer():
    graph = conv(F.Convolution(conv(F.var("data")), kernel=(5, 5), num_filter=4, name="wide"))
    graph = mxpool.to_channels_last(graph)
    compiled = mx.nd.CachedOp(graph)
    x, *weights = map(mx.nd.array, values_for(graph, data=(1, 5, 5, 3)).values())
    assert compiled(x, *weights).shape == (1, 1, 1, 16)
    with pytest.raises(mx.MXNetError, match=r"wide.*leaves no output"):
        compiled(mx.nd.ones((1, 4, 5, 3)), *weights)


def test_things_that_are_needed_at_once_never_overlap_and_others_share():
    random = np.random.default_rng(0)
    sizes = dict(enumerate(random.integers(0, 1000, 60).tolist()))
    needs = [[step, *random.integers(max(step - 4, 0), step + 1, 2).tolist()] for step in sizes]
    offsets, total = placement.arena(needs, sizes)
    for step in sizes:
        live = {each for things in needs[step:] for each in things if each <= step}
        spans = sorted((offsets[each], offsets[each] + sizes[each]) for each in live)
        assert all(a[1] <= b[0] for a, b in zip(spans, [*spans[1:], (total,)], strict=True))
    assert total < sum(sizes.values()) / 5


@pytest.mark.parametrize(
    ("codes", "reverse"),
    [
        *(
            (codes, False)
            for codes in [(0, -1), (-2,), (0, -3, -2), (0, -4, -1, 2, -2), (4, -1, 0)]
        ),
        *((codes, True) for codes in [(-1, 0), (-3, -3), (-2, 2, -1, -4, 0, 0)]),
    ],
)
def test_reshapes_are_stocks(codes, reverse):
    x, weight = mx.nd.array(noise((4, 6, 2, 3))), mx.nd.ones((8, 1, 1, 3))

    def model(F, x, weight):
        y = F.Convolution(x, weight, kernel=(1, 1), num_filter=8, no_bias=True, layout="NHWC")
        return F.flatten(F.expand_dims(F.reshape(y, codes, reverse=reverse), -2) * 2)

    compiled = mx.nd.CachedOp(model(F, F.var("data"), F.var("weight")))
    assert_near(compiled(x, weight), model(mx.nd, x, weight))
