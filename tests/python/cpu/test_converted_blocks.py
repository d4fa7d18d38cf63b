"""A converted block does what its original does, whatever is done to it."""

import copy
import inspect
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, noise, randomize
from mxnet.gluon import nn

from mxpool import layout_report, to_channels_first, to_channels_last
from mxpool.gluon import tracing
from mxpool.graph import GraphError

both_ways = pytest.mark.parametrize("hybridized", [False, True])


@pytest.fixture
def x():
    return mx.nd.array(noise((4, 4, 4, 4)))  # so that a wrong layout would fit


def nhwc(x):
    return x.transpose((0, 2, 3, 1))


def sequence(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def nested(x, *more):
    inner = sequence(nn.Conv2D(4, 3, padding=1), nn.BatchNorm(), *more)
    return randomize(sequence(inner, nn.Activation("tanh")), x)


def converted(block, hybridized, **options):
    net = to_channels_last(block, **options)
    if hybridized:
        net.hybridize()
    return net


def toggle(net):
    for request in ("null", "write"):
        net.collect_params().setattr("grad_req", request)


@both_ways
@pytest.mark.parametrize(
    "change",
    [
        toggle,
        lambda net: net.collect_params().reset_ctx(mx.cpu()),
        lambda net: net.cast("float32"),
        lambda net: net.initialize(mx.init.One(), force_reinit=True),
    ],
)
def test_gradients_follow_a_parameters_new_arrays(change, hybridized):
    net = converted(nn.Conv2D(3, 1, in_channels=3), hybridized)
    net.initialize()
    for step in range(1, 4):
        with mx.autograd.record():
            y = net(mx.nd.full((1, 3, 3, 3), step))
        y.backward()
        assert (net.weight.grad().asnumpy() == 9 * step).all()
        change(net)


@pytest.mark.parametrize("route", ["imperative", "hybridized", "imported"])
def test_a_later_call_leaves_a_returned_gradient_alone(x, route):
    original = randomize(nn.Conv2D(4, 3), x)
    data, params = mx.sym.var("data"), original.collect_params()
    block = nn.SymbolBlock(original(data), data, params) if route == "imported" else original
    results = []
    for net, images in (original, x), (converted(block, route == "hybridized"), nhwc(x)):
        results.append([])
        for n in range(2):
            with mx.autograd.record():
                y = net(images[n : n + 1]).sum()
            results[-1] += mx.autograd.grad(y, [original.weight.data()])
    for expected, actual in zip(*results, strict=True):
        assert_near(actual, expected)


def test_hybridize_is_stocks(x):
    original = nested(x)
    net = to_channels_last(original)
    assert inspect.signature(net.hybridize) == inspect.signature(original.hybridize)
    for flags in {}, {"static_alloc": True}, {"static_alloc": True, "static_shape": True}:
        stock = nested(x)
        for block, images in (stock, x), (net, nhwc(x)):
            block.hybridize(**flags)
            block(images)
        assert net._cached_op._flags[2:] == stock._cached_op._flags[2:]
        assert to_channels_last(stock)._flags == stock._flags
    assert not original._active and not original[0]._active


class Resizing(nn.Conv2D):
    size = (8, 8)

    def hybrid_forward(self, F, x, **params):
        y = super().hybrid_forward(F, x, **params)
        return F.contrib.BilinearResize2D(y, height=self.size[0], width=self.size[1])

    def predict(self, x):
        self.size = x.shape[2:]
        return self.forward(x)


def test_it_follows_its_own_attributes(x):
    net = to_channels_last(Resizing(2, 1))
    net.initialize()
    for net.size in (8, 8), (12, 10):
        assert net(x).shape == (4, *net.size, 2)


@both_ways
def test_its_other_methods_have_the_originals_layout(x, hybridized):
    original = randomize(Resizing(2, 1), x)
    net = converted(original, hybridized)
    for size in [(5, 7)] if hybridized else [(5, 7), (9, 3)]:
        images = mx.nd.array(noise((1, 4, *size)))
        assert_near(net.predict(images), original.predict(images))
        assert_near(net(nhwc(images)), nhwc(original(images)))
    assert layout_report(net).inputs == {"data": "NHWC"}


ENDINGS = {
    "image": lambda y: y,
    "scores": lambda y: y.flatten(),
    "both": lambda y: (y.flatten(), y),
    "not an image": lambda y: y.reshape((4, 4, 4, 4)),
}
GLOBALS = {"ending": "image"}


class Ending(nn.HybridBlock):
    ending = "image"

    def __init__(self, choose):
        super().__init__()
        self.choose, self.options = choose, {"config": SimpleNamespace(ending="image")}

    def hybrid_forward(self, F, y):
        return ENDINGS[self.choose(self)](y)


@pytest.mark.parametrize("place", ["attribute", "class", "object", "closure", "child", "global"])
def test_a_deep_change_to_what_the_outputs_are(x, place, monkeypatch):
    tail = Ending(
        {"object": lambda self: self.options["config"].ending, "closure": lambda _: name}.get(
            place, lambda self: GLOBALS["ending"] if place == "global" else self.ending
        )
    )
    name = "image"
    original = nested(x, tail)
    original = sequence(original[0])
    net = to_channels_last(original)
    for name in ("image", "not an image", "both", "not an image", "scores", "image")[
        2 * (place == "global") :
    ]:
        if place == "child":
            original[0].register_child(Ending(lambda _, name=name: name), "2")
        elif place == "global":
            monkeypatch.setitem(GLOBALS, "ending", name)
        elif place != "closure":
            owner = {"attribute": tail, "class": Ending, "object": tail.options["config"]}[place]
            monkeypatch.setattr(owner, "ending", name)
        actual, expected = net(nhwc(x)), original(x)
        if name == "both":
            assert isinstance(actual, tuple)
            assert_near(actual[0], expected[0])
            actual, expected = actual[1], expected[1]
        assert_near(actual, nhwc(expected) if name in ("image", "both") else expected)


def test_it_is_traced_once_while_nothing_changes(x, monkeypatch):
    net, trace, traces = to_channels_last(nested(x)), tracing.trace, []
    monkeypatch.setattr(tracing, "trace", lambda *a, **k: traces.append(a) or trace(*a, **k))
    for images in x, x[:2], x[:, :3], x:
        net(images)
        with mx.autograd.record():
            net(images)
    assert len(traces) == 2


def test_arguments_and_results_that_are_not_arrays(x):
    class Named(nn.Conv2D):
        def hybrid_forward(self, F, x, ending, **params):
            return {"y": ENDINGS[ending](super().hybrid_forward(F, x, **params)), "kind": ending}

    original = Named(4, 1)
    net = to_channels_last(original)
    net.initialize()
    for ending, move in ("image", nhwc), ("not an image", lambda y: y):
        result = net(nhwc(x), ending)
        assert result["kind"] == ending
        assert_near(result["y"], move(original(x, ending)["y"]))


def test_hooks_fire_once_a_call_with_arrays(x):
    original, seen = nested(x), []
    original[0][0].register_forward_hook(lambda _, inputs, y: seen.append(y))
    net = to_channels_last(original)
    net.register_forward_pre_hook(lambda block, inputs: seen.append(block))
    for scale in 1, 2:
        expected = original[0][0](x * scale)
        seen.clear()
        net(nhwc(x) * scale)
        block, y = seen
        assert block is net
        assert_near(y, expected)


def test_tracing_leaves_no_trace(x):
    class Counting(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.calls, self.log = 0, []

        def hybrid_forward(self, F, x):
            self.calls += 1
            self.log.append(np.random.rand())
            return x

    original = sequence(nn.Conv2D(4, 1, in_channels=4), sequence(Counting()))
    original.initialize()
    np.random.seed(0)
    net = to_channels_last(original)
    for _ in range(2):
        net(x)
    assert original[1][0].calls == 2 and original[0].weight._var is None
    assert original[1][0].log == list(np.random.RandomState(0).rand(2))


def test_a_hybridized_child_keeps_its_graph(x):
    tail = Ending(lambda self: self.ending)
    original = nested(x, tail)
    original[0].hybridize()
    expected = original(x)
    tail.ending = "not an image"
    net = to_channels_last(original)
    assert_near(net(nhwc(x)), nhwc(expected))
    original[0].hybridize()
    assert_near(net(nhwc(x)), expected)


def test_hybridize_false_reaches_the_children_for_this_block_only(x):
    original, seen = nested(x), []
    original.hybridize()
    original(x)
    original[0][0].register_forward_hook(lambda *_: seen.append(1))
    net = to_channels_last(original)
    net.hybridize(False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_near(net(nhwc(x)), nhwc(original(x)))
    assert seen == [1] and original[0]._active


@both_ways
def test_converting_a_converted_block(x, hybridized):
    original = nested(x)
    net, y = converted(original, hybridized), original(x)
    assert_near(to_channels_first(net)(x), y)
    assert_near(to_channels_first(net, input_layout="unchanged")(nhwc(x)), y)
    assert_near(to_channels_last(net, output_layout="unchanged")(nhwc(x)), nhwc(y))
    again = to_channels_last(to_channels_first(net))
    for block in again, copy.copy(again), pickle.loads(pickle.dumps(again)):
        assert_near(block(nhwc(x)), nhwc(y))


@both_ways
def test_a_blocks_own_infer_shape_sees_its_own_layout(hybridized):
    class Scaled(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.gamma = self.params.get("gamma", shape=(1, 0, 1, 1), allow_deferred_init=True)

        def infer_shape(self, x):
            self.gamma.shape = (1, x.shape[1], 1, 1)

        def hybrid_forward(self, F, x, gamma):
            return F.broadcast_mul(F.Pooling(x, kernel=(2, 2)), gamma)

    net = converted(Scaled(), hybridized)
    net.initialize()
    assert net(mx.nd.ones((1, 5, 6, 3))).shape == (1, 4, 5, 3)


@both_ways
def test_a_stack_of_recurrent_cells(x, hybridized):
    original = mx.gluon.rnn.HybridSequentialRNNCell()
    original.add(mx.gluon.contrib.rnn.Conv2DRNNCell((4, 4, 4), 4, 3, 3, i2h_pad=1))
    original.initialize()
    net = converted(original, hybridized)
    y, (state,) = net(nhwc(x), [nhwc(-x)])
    expected, _ = original(x, [-x])
    assert_near(y, nhwc(expected))
    assert_near(state, nhwc(expected))
    assert_near(net.unroll(2, [x, x])[0][1], original.unroll(2, [x, x])[0][1])


@both_ways
def test_threads_in_different_modes(x, hybridized):
    class Modal(nn.Conv2D):
        def hybrid_forward(self, F, x, **params):
            return super().hybrid_forward(F, x, **params) * 0 + int(mx.autograd.is_training())

    net, interval = converted(randomize(Modal(4, 1), x), hybridized), sys.getswitchinterval()

    def values(mode):
        with mode():
            return {net(x).asnumpy().mean() for _ in range(300)}

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor() as pool:
            found = list(pool.map(values, (mx.autograd.predict_mode, mx.autograd.train_mode)))
    finally:
        sys.setswitchinterval(interval)
    assert found == [{0}, {1}]


@both_ways
@pytest.mark.parametrize("inside_another", [False, True])
def test_save_and_load_under_other_prefixes(x, hybridized, inside_another, tmp_path):
    def make():
        original = sequence(nn.Conv2D(4, 3, padding=1), nn.BatchNorm())
        original.initialize()
        net = converted(original, hybridized)
        return original, sequence(net) if inside_another else net

    original, saved = make()
    expected = saved(nhwc(x))
    saved.save(str(tmp_path / "model"))
    other, net = make()
    net.load(str(tmp_path / "model"))
    assert_near(net(nhwc(x)), expected)
    with mx.autograd.record():
        assert_near(net(nhwc(x)), nhwc(original(x)))
    if not inside_another:
        assert net._active == hybridized
        other.hybridize()
        assert_near(other(x), original(x))


def test_export_needs_hybridize_as_on_stock(x, tmp_path):
    net = to_channels_last(nn.Conv2D(4, 1))
    net.initialize()
    net(x)
    with pytest.raises(RuntimeError, match=r"first call block\.hybridize"):
        net.export(str(tmp_path / "model"))


def test_channels_first_data_is_told_the_layout():
    net = to_channels_last(nn.Conv2D(4, 3, in_channels=3))
    net.initialize()
    with pytest.raises(mx.MXNetError, match=r"takes the input of shape \(1, 3, 8, 8\) as NHWC"):
        net(mx.nd.ones((1, 3, 8, 8)))


def test_a_block_that_gives_symbols_other_outputs_is_refused(x):
    tail = nn.HybridLambda(lambda F, y: y if F is mx.sym else (y, y))
    with pytest.raises(GraphError, match="did not compute on arrays what it did on symbols"):
        to_channels_last(sequence(nn.MaxPool2D(), tail))(x)


class HoldsItsMethod(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.pool, self.factor, self.step = nn.MaxPool2D(1), 1, self.scale

    def scale(self, x):
        return x * self.factor * self.sign

    def hybrid_forward(self, F, x):
        self.sign = -1
        return self.step(self.pool(x))


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_method_that_a_block_holds_sees_the_blocks_attributes(clone, hybridize):
    net = clone(to_channels_last(HoldsItsMethod()))
    net.factor = 3
    net.hybridize(hybridize)
    assert (net(mx.nd.ones((1, 2, 3, 4))).asnumpy() == -3).all()


class Cropping(nn.Conv2D):
    def __call__(self, x, channels=2):
        return super().__call__(x.slice_axis(1, 0, channels)).slice_axis(3, 1, None)


@both_ways
def test_a_classes_own_call_sees_the_originals_layout(x, hybridized):
    original = randomize(Cropping(4, 1), x[:, :2])
    net = converted(original, hybridized)
    assert_near(net(nhwc(x), channels=2), nhwc(original(x)))
    parent = sequence(net)
    parent.hybridize()
    assert_near(parent(nhwc(x)), nhwc(original(x)))
