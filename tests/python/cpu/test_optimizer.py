"""An optimizer's step must give stock's bits, whether mxpool takes it or leaves it."""

import copy

import mxnet as mx
import numpy as np
import pytest

import mxpool
from mxpool.native import updater

STOCK = mx.optimizer.Updater.__call__.__wrapped__
#: Around a vector, around a row, and enough for several threads.
SHAPES = [(1,), (15,), (16,), (17, 1), (255,), (256,), (3, 86), (8, 4, 3, 3), (301, 299)]
RULES = {
    "sgd": ("sgd", {}),
    "momentum": ("sgd", {"momentum": 0.9}),
    "nag": ("nag", {"momentum": 0.87654321}),
    "nag without momentum": ("nag", {}),
    "adam": ("adam", {"beta1": 0.8, "epsilon": 3.3e-7}),
}
SETTINGS = {
    "defaults": {},
    "scaled": {"wd": 1.2345e-2, "rescale_grad": 1 / 3e4, "learning_rate": 37.1},
    "clipped": {"wd": 1e-1, "rescale_grad": 1 / 3, "clip_gradient": 0.3},
    "unclipped": {"clip_gradient": -1, "learning_rate": np.float32(0.1), "multi_precision": True},
    "scheduled": {
        "lr_scheduler": mx.lr_scheduler.FactorScheduler(1, 0.7, base_lr=1e-4 / 3),
        "begin_num_update": 2,
    },
}


@pytest.fixture
def taken(monkeypatch):
    """The rule of each step that mxpool has taken."""
    rules, invoke = [], updater._invoke
    monkeypatch.setattr(updater, "_invoke", lambda *a: (rules.append(a[0]), invoke(*a)))
    return rules


def on_both(monkeypatch, program):
    """Runs a program that gives arrays, with mxpool's updates and with stock's."""
    actual = [each.asnumpy() for each in program()]
    monkeypatch.setattr(mx.optimizer.Updater, "__call__", STOCK)
    for ours, stock in zip(actual, program(), strict=True):
        stock = stock.asnumpy()
        np.testing.assert_array_equal(ours, stock)
        np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(stock[stock == 0]))


def noise(random, shape, dtype="float32"):
    return mx.nd.array(random.standard_normal(shape), dtype=dtype)


def stepped(optimizer, steps=3, dtype="float32", edit=lambda step, arrays: arrays):
    """The weights and the states after some steps. `edit` changes a step's arguments."""
    random, update = np.random.RandomState(0), mx.optimizer.get_updater(optimizer)
    weights = [noise(random, shape, dtype) for shape in SHAPES]
    for step in range(steps):
        grads = [noise(random, shape, dtype) for shape in SHAPES]
        update(*edit(step, (list(range(len(SHAPES))), grads, weights)))
    states = (each if isinstance(each, tuple) else [each] for each in update.states.values())
    counts = mx.nd.array([optimizer.num_update, *optimizer._index_update_count.values()])
    return [*weights, *(state for each in states for state in each if state is not None), counts]


def create(rule, **settings):
    name, own = RULES[rule]
    return mx.optimizer.create(name, **own, **copy.deepcopy(settings))


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("rule", RULES)
def test_steps_give_stocks_bits(monkeypatch, taken, rule, settings):
    def program():
        optimizer = create(rule, **SETTINGS[settings])
        optimizer.set_lr_mult({1: 0.0, 8: 0.3})
        optimizer.set_wd_mult({2: 0.0, 7: 7.7})
        return stepped(optimizer)

    on_both(monkeypatch, program)
    assert len(taken) == 2


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("rule", RULES)
def test_special_values(monkeypatch, taken, rule, clip):
    values = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-42, 3e38, 1.0]

    def edit(step, arrays):
        _, grads, weights = arrays
        grads[5][:64], weights[5][:64] = np.repeat(values, 8), np.tile(values, 8)
        return arrays

    on_both(monkeypatch, lambda: stepped(create(rule, clip_gradient=clip), edit=edit))
    assert taken


@pytest.mark.parametrize("rule", RULES)
def test_a_schedule_with_weights_that_skip_steps(monkeypatch, taken, rule):
    """The scheduler then gives the first weights of a step another rate than the last."""

    def edit(step, arrays):
        return [each[5:] for each in arrays] if step in (1, 2) else arrays

    on_both(monkeypatch, lambda: stepped(create(rule, **SETTINGS["scheduled"]), 5, edit=edit))
    assert len(taken) == 4


def sparse(step, arrays):
    indices, grads, weights = arrays
    return indices, [*grads[:-1], grads[-1].tostype("row_sparse")], weights


class Doubling(mx.optimizer.SGD):
    def update_multi_precision(self, index, weights, grads, states):
        super().update_multi_precision(index, weights, [2 * each for each in grads], states)


def with_own_method():
    optimizer = create("adam")
    optimizer.update = lambda index, weight, grad, state: weight.__isub__(grad)
    return optimizer


LEFT_TO_STOCK = {
    "sparse": lambda: stepped(create("momentum"), edit=sparse),
    "float64": lambda: stepped(create("adam"), dtype="float64"),
    "multi-precision": lambda: stepped(create("momentum", multi_precision=True), dtype="float16"),
    "another optimizer": lambda: stepped(mx.optimizer.RMSProp()),
    "a subclass": lambda: stepped(Doubling()),
    "a replaced method": lambda: stepped(with_own_method()),
    "small": lambda: stepped(create("sgd"), edit=lambda _, arrays: [each[:3] for each in arrays]),
}


@pytest.mark.parametrize("name", LEFT_TO_STOCK)
def test_other_steps_are_stocks(monkeypatch, taken, name):
    on_both(monkeypatch, LEFT_TO_STOCK[name])
    assert not taken


def test_a_gradient_of_another_shape_is_refused():
    def edit(step, arrays):
        return (arrays[0], arrays[1][::-1], arrays[2]) if step else arrays

    with pytest.raises(mx.MXNetError, match=r"grad0 has shape \(301, 299\), but must have \(1,\)"):
        stepped(create("sgd"), edit=edit)


def test_the_operator_refuses_what_it_cannot_update():
    table, x = mx.nd.zeros((1, 7), dtype="float64"), mx.nd.zeros(3, dtype="float64")
    with pytest.raises(mx.MXNetError, match="must be float32"):
        mx.nd.contrib.UpdateWeights(table, x, x, rule="sgd_update", num_weights=1)
    with pytest.raises(mx.MXNetError, match=r"settings has shape \(3,\), but must have \(1, 7\)"):
        mx.nd.contrib.UpdateWeights(x, x, x, rule="sgd_update", num_weights=1)


def network():
    mx.random.seed(0)
    net = mx.gluon.nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(mx.gluon.nn.Conv2D(64, 3), mx.gluon.nn.BatchNorm(), mx.gluon.nn.Conv2D(128, 3))
    return net


def images():
    return noise(np.random.RandomState(1), (2, 16, 8, 8))


@pytest.mark.parametrize("converted", [False, True])
def test_predictions_between_steps_see_each_update(monkeypatch, taken, tmp_path, converted):
    """A prediction leaves weights in oneDNN's format on stock, and caches them packed in mxpool."""

    def program():
        net, x = network(), images()
        net.initialize()
        net(x)
        if converted:
            net, x = mxpool.to_channels_last(net), x.transpose((0, 2, 3, 1))
        net.hybridize(static_alloc=True)
        trainer = mx.gluon.Trainer(net.collect_params(), "adam", {"wd": 0.1})
        for step in range(4):
            with mx.autograd.record():
                loss = net(x).square()
            loss.backward()
            yield net(x).copy()
            mx.nd.waitall()
            if step == 2:
                trainer.save_states(str(tmp_path / "states"))
                trainer.load_states(str(tmp_path / "states"))
            trainer.step(2)
            yield net(x).copy()

    on_both(monkeypatch, program)
    assert taken == ["adam_update"] * 2  # stock makes the states, and moves loaded ones


@pytest.mark.parametrize(("devices", "kvstore"), [(1, None), (2, "local"), (2, "device")])
def test_module(monkeypatch, taken, devices, kvstore):
    def program():
        loss = mx.sym.make_loss(mx.sym.square(network()(mx.sym.var("data"))))
        module = mx.mod.Module(loss, label_names=None, context=[*map(mx.cpu, range(devices))])
        module.bind([("data", images().shape)])
        module.init_params()
        module.init_optimizer(kvstore, "sgd", {"momentum": 0.9, "wd": 0.1, "learning_rate": 1e-3})
        for _ in range(3):
            module.forward_backward(mx.io.DataBatch([images()]))
            module.update()
        return module.get_params()[0].values()

    on_both(monkeypatch, program)
    assert len(taken) == 2


def test_numpy_arrays(monkeypatch, taken):
    def edit(step, arrays):
        indices, *others = arrays
        return indices, *([array.as_np_ndarray() for array in each] for each in others)

    with mx.util.np_shape(), mx.util.np_array():
        on_both(monkeypatch, lambda: stepped(create("adam"), edit=edit))
    assert len(taken) == 2
