"""Comparing a model with its channels-last form."""

import json
import warnings
from pathlib import Path

import mxnet as mx
import numpy as np

HAS_AVX512 = "avx512bw" in Path("/proc/cpuinfo").read_text()


def last(x):
    return np.moveaxis(x, 1, -1)


def first(x):
    return np.moveaxis(x, -1, 1)


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def assert_near(actual, expected, tolerance=1e-4, floor=0.0, name=""):
    """Within a fraction of the largest expected value, or of `floor` if that is larger."""
    actual, expected = (x.asnumpy() if hasattr(x, "asnumpy") else x for x in (actual, expected))
    assert actual.shape == expected.shape and np.isfinite(expected).all()
    scale = max(np.abs(expected).max(), floor)
    if not np.abs(actual - expected).max() <= tolerance * scale:  # NumPy's check is slow to pass
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=name)


def operators(graph):
    """The operators of a Symbol or of a Graph, in order."""
    text = graph.tojson() if hasattr(graph, "tojson") else graph.json()
    return [node["op"] for node in json.loads(text)["nodes"] if node["op"] != "null"]


def randomize(net, *inputs, gain=4):
    """Initialize so that signals neither die nor blow up, and no BatchNorm is the identity."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some models initialize parts of themselves
        net.initialize(mx.init.Zero())
    net.infer_shape(*inputs)
    rng = np.random.default_rng(0)
    pool = rng.random(1_000_003, dtype=np.float32) * 2 - 1
    for name, parameter in net.collect_params().items():
        parameter._finish_deferred_init()
        if isinstance(parameter, mx.gluon.Constant):
            continue
        values = np.resize(pool[rng.integers(1000) :], parameter.shape)
        if name.endswith("weight"):
            values *= np.sqrt(gain / values[0].size)
        else:
            values = values / 5 + name.endswith(("gamma", "var", "scale"))
        parameter.set_data(mx.nd.array(values))
    return net


def run_symbol(symbol, values, head_gradients=None):
    """A training pass: the outputs, and the gradients by name, given those of the outputs."""
    arrays = {name: mx.nd.array(value) for name, value in values.items()}
    arguments = {name: arrays[name] for name in symbol.list_arguments()}
    gradients = {name: mx.nd.zeros_like(array) for name, array in arguments.items()}
    states = {name: arrays[name] for name in symbol.list_auxiliary_states()}
    executor = symbol.bind(mx.cpu(), arguments, gradients, aux_states=states)
    outputs = [output.asnumpy() for output in executor.forward(is_train=True)]
    heads = head_gradients or [noise(output.shape, 1) for output in outputs]
    executor.backward([mx.nd.array(head) for head in heads])
    return outputs, {name: array.asnumpy() for name, array in (gradients | states).items()}


def values_for(symbol, **shapes):
    arguments, _, states = symbol.infer_shape(**shapes)
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    values = {
        name: noise(shape, seed)
        for seed, (name, shape) in enumerate(zip(names, arguments + states, strict=True))
    }
    return {k: np.abs(v) + 0.5 if k.endswith("var") else v for k, v in values.items()}


def assert_same_symbol(original, converted, shapes, images=("data",), spatial=None, move=last):
    """Outputs, gradients and statistics agree, once `images` and `spatial` outputs are moved."""
    assert converted.list_inputs() == original.list_inputs()
    values = values_for(original, **shapes)
    expected, expected_gradients = run_symbol(original, values)
    spatial = spatial or [output.ndim > 2 for output in expected]

    def moved_outputs(arrays):
        return [move(x) if is_moved else x for x, is_moved in zip(arrays, spatial, strict=True)]

    def moved_inputs(arrays):
        return {name: move(x) if name in images else x for name, x in arrays.items()}

    heads = moved_outputs([noise(output.shape, 1) for output in expected])
    outputs, gradients = run_symbol(converted, moved_inputs(values), heads)
    for actual, wanted in zip(outputs, moved_outputs(expected), strict=True):
        assert_near(actual, wanted)
    # A gradient that cancels to zero, as a bias's does before BatchNorm, is all rounding.
    floor = max(np.abs(gradient).max() for gradient in expected_gradients.values())
    for name, wanted in moved_inputs(expected_gradients).items():
        assert_near(gradients[name], wanted, floor=floor)


def assert_channels_last_form(function, shapes, **params):
    """With `layout` it gives stock's result and gradients, which it writes or adds as asked."""
    values = [noise(shape, seed) for seed, shape in enumerate(shapes)]

    def run(move, grad_req, **more):
        arrays = [mx.nd.array(move(x) if x.ndim > 1 else x) for x in values]
        for array in arrays:
            array.attach_grad(grad_req)
            array.grad[:] = 1
        with mx.autograd.record():
            y = function(*arrays, **params, **more)
        y.backward(mx.nd.array(move(noise(y.shape if move is np.asarray else shape))))
        return [y.asnumpy(), *(array.grad.asnumpy() - (grad_req == "add") for array in arrays)]

    expected = run(np.asarray, "write")
    shape = expected[0].shape
    for grad_req in ("write", "add"):
        found = run(last, grad_req, layout=f"N{'DHW'[2 - len(shape) :]}C")
        for actual, wanted in zip(found, expected, strict=True):
            assert_near(actual, last(wanted) if wanted.ndim > 1 else wanted, floor=1)
