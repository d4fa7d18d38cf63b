"""One model of each family in full, and every model's graph. tests/python/models runs them all."""

import hashlib

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, first, last, noise, randomize
from mxnet.gluon.model_zoo import model_store, vision
from zoo import FAMILIES, NAMES, assert_same_predictions, both_models, images_for

import mxpool
from mxpool.gluon.model_zoo import get_model


@pytest.mark.parametrize("name", NAMES)
def test_no_feature_map_is_transposed_except_to_flatten_it(name):
    report = mxpool.layout_report(get_model(name, channels_last=True))
    assert report.inputs == {"data": "NHWC"} and set(report.layers.values()) == {"NHWC"}
    assert [each.readers for each in report.transposes] in (
        [],
        [("FullyConnected",)],
        [("Flatten",)],
    )
    assert not (report.transposes and name.startswith(("resnet", "mobilenet")))


def training_pass(net, x):
    """The output, the input's gradient, and each parameter's gradient or new statistics."""
    x = mx.nd.array(x)
    x.attach_grad()
    with mx.autograd.record():
        y = net(x)
    y.backward(mx.nd.array(noise(y.shape, 1)))
    parameters = net._collect_params_with_prefix().items()
    state = {k: v.grad().asnumpy() for k, v in parameters if v.grad_req != "null"}
    state.update({k: v.data().asnumpy() for k, v in parameters if "running" in k})
    return y.asnumpy(), x.grad.asnumpy(), state


class Tapped(mx.gluon.HybridBlock):
    """Gives the output of each of a model's activations, in the order of their calls."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def hybrid_forward(self, F, x):
        taps = []

        def tapping(function):
            return lambda *args, **kwargs: taps.append(function(*args, **kwargs)) or taps[-1]

        with pytest.MonkeyPatch.context() as patch:
            for name in ("Activation", "clip"):
                patch.setattr(F, name, tapping(getattr(F, name)))
            return self.model(x), taps


def channels_last_activations(model, x):
    """In a training pass. An activation ends a fused chain, so reading it unfuses nothing."""
    net = mxpool.to_channels_last(Tapped(model), output_layout="channels_first")
    net.hybridize()
    statistics = {each: each.data().copy() for each in model.collect_params(".*running").values()}
    with mx.autograd.record():
        y, taps = net(mx.nd.array(last(x)))
    for parameter, values in statistics.items():
        parameter.set_data(values)
    return y.asnumpy(), [tap.detach() for tap in taps]


def following(function, taps):
    """The activation, which checks its result against the next tap and then takes its branches."""

    def activation(x, *args, **kwargs):
        tap = taps.pop(0)
        with mx.autograd.pause():
            error = (function(x, *args, **kwargs) - tap).abs().max()
            assert error <= 1e-4 * tap.max()
            if function.__name__ == "clip":  # which passes the gradient at its very bounds
                tap = tap - (tap == 0) + (tap == 6)
        return function(x - x.detach() + tap, *args, **kwargs)

    return activation


@pytest.mark.parametrize("name", FAMILIES)
def test_outputs_gradients_and_statistics(name, tmp_path, monkeypatch):
    """Rounding moves a few values across the corner of a ReLU or a maximum, which changes all the
    gradients before it by up to a few percent. So stock's model goes on from the channels-last
    model's activations, layer by layer. Every max pooling reads those, so it chooses alike too.
    """
    x = images_for(name, batch=2)
    stock, net = both_models(name, x, tmp_path)
    assert_same_predictions(stock, net, x)
    y_tapped, taps = channels_last_activations(stock, x)
    y_last, dx_last, state_last = training_pass(net, last(x))
    np.testing.assert_array_equal(y_last, y_tapped)
    stock.hybridize(False)
    with monkeypatch.context() as patch:
        for function in ("Activation", "clip"):
            patch.setattr(mx.nd, function, following(getattr(mx.nd, function), taps))
        y, dx, state = training_pass(stock, x)
    assert not taps
    assert_near(y_last, y)
    statistics = [key for key in state if "running" in key]
    for key in statistics:
        assert_near(state_last.pop(key), state.pop(key))
    state["data"], state_last["data"] = dx, first(dx_last)
    floor = 1e-3 * max(map(np.linalg.norm, state.values()))
    errors = {
        key: np.linalg.norm(state_last[key] - value) / max(np.linalg.norm(value), floor)
        for key, value in state.items()
    }
    assert np.median(list(errors.values())) < 2e-5, errors
    assert max(errors.values()) < 1e-3, errors  # a sum that nearly cancels magnifies rounding
    assert_same_predictions(stock, net, x)  # now with the new statistics


def test_pretrained_reads_stocks_model_folder(tmp_path, monkeypatch):
    name, x = "mobilenet0.25", noise((1, 3, 32, 48))
    stock = randomize(vision.get_model(name), mx.nd.array(x))
    stock.save_parameters(str(tmp_path / "draft"))
    checksum = hashlib.sha1((tmp_path / "draft").read_bytes()).hexdigest()
    (tmp_path / "draft").rename(tmp_path / f"{name}-{checksum[:8]}.params")
    monkeypatch.setitem(model_store._model_sha1, name, checksum)
    net = get_model(name, channels_last=True, pretrained=True, root=str(tmp_path), ctx=mx.cpu())
    assert_same_predictions(stock, net, x)


def test_it_is_stocks_model_unless_asked():
    assert type(get_model("resnet18_v1", classes=7)) is vision.ResNetV1
    with pytest.raises(ValueError, match="Model resnet19 is not supported"):
        get_model("resnet19", channels_last=True)


def test_fine_tuning_with_a_new_head():
    x = noise((3, 3, 32, 48))
    net = get_model("mobilenet0.25", channels_last=True)
    randomize(net, mx.nd.array(last(x))).hybridize()
    assert net(mx.nd.array(last(x))).shape == (3, 1000)
    with net.name_scope():
        net.output = mx.gluon.nn.Dense(5)
    net.output.initialize()
    assert_near(net(mx.nd.array(last(x))), net.output(net.features(mx.nd.array(x))))
