"""The fused layers, concat and transposes, against stock's operators on channels-first data."""

import itertools

import mxnet as mx
import numpy as np
import pytest
from arrays import FLOATS, assert_close, numbers, sample
from convolving import HAS_BFLOAT16
from driving import attach_ones, ndarray
from processes import NARROWER_VECTORS, python

import mxpool  # noqa: F401

ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: mx.sym.Activation(y, act_type="relu"),
    "clip": lambda y: mx.sym.clip(y, -1, 1.5),
    "leaky": lambda y: mx.sym.LeakyReLU(y, slope=0.125),
}
STATISTICS = ("gamma", "beta", "moving_mean", "moving_var")
MAPS = ("data", "residual", "output")


def graphs(convolution, norm, add_residual, act_type):
    """Stock's channels-first graph and the fused one. `convolution` and `norm` may be None."""
    names = ["data", *("weight", "bias") * bool(convolution), *STATISTICS * bool(norm)]
    first, last = ({name: mx.sym.var(name) for name in [*names, "residual"]} for _ in range(2))
    y = first["data"]
    if convolution:
        y = mx.sym.Convolution(y, first["weight"], first["bias"], **convolution)
    if norm:
        y = mx.sym.BatchNorm(y, *map(first.get, STATISTICS), **norm)
    y = ACTIVATIONS[act_type](y + first["residual"] if add_residual else y)
    inputs = {name: last[name] for name in [*names, *["residual"] * add_residual]}
    params = {"act_type": act_type, "a_min": -1, "a_max": 1.5, "slope": 0.125, **(norm or {})}
    if convolution:
        params |= {
            **convolution,
            "layout": "NHWC",
            "weight_layout": "OIHW",
            "batch_norm": bool(norm),
        }
    fused = mx.sym.contrib.FusedConvolution if convolution else mx.sym.contrib.FusedBatchNorm
    return y, fused(**inputs, add_residual=add_residual, **params)


def run(graph, values, mode, grad_req, last, dtype="float32"):
    """Every array that a pass leaves behind, channels-first."""

    def array(name, value):
        value = np.moveaxis(value, 1, -1) if last and name in MAPS else value
        return ndarray(value, "float32" if name in STATISTICS else dtype)

    arguments = {name: array(name, values[name]) for name in graph.list_arguments()}
    states = {name: array(name, values[name]) for name in graph.list_auxiliary_states()}
    operator, arrays = mx.nd.CachedOp(graph), arguments | states
    for name, each in arguments.items():
        attach_ones(each, grad_req, "float32" if name in STATISTICS else dtype)
    with mx.autograd.pause() if mode == "infer" else mx.autograd.record(mode == "train"):
        y = operator(*map(arrays.get, graph.list_inputs()))
    results = {"output": y, **states}
    if mode != "infer":
        y.backward(array("output", values["output"]), train_mode=mode == "train")
        results |= {name: each.grad for name, each in arguments.items()}
    results = {name: numbers(each) for name, each in results.items()}
    return {n: np.moveaxis(a, -1, 1) if last and n in MAPS else a for n, a in results.items()}


def check(shape, convolution, norm, add_residual, act_type, grad_req="write", dtype="float32"):
    stock, fused = graphs(convolution, norm, add_residual, act_type)
    arguments, (output,), states = stock.infer_shape(data=shape)
    names = [*stock.list_arguments(), *stock.list_auxiliary_states(), "output"]
    shapes = enumerate(zip(names, [*arguments, *states, output], strict=True))
    values = {name: sample(each, seed=seed) / 4 for seed, (name, each) in shapes}
    if norm:
        values["moving_var"] = np.abs(values["moving_var"]) + 0.5
    for mode in ("infer", "predict", "train"):
        expected = run(stock, values, mode, "write", last=False)
        actual = run(fused, values, mode, grad_req, last=True, dtype=dtype)
        assert actual.keys() == expected.keys()
        for name in expected.keys() - {"bias"} if norm and mode == "train" else expected:
            added = grad_req == "add" and name in stock.list_arguments()
            if dtype == "float32":
                scale = np.abs(expected[name]).max() + added
                np.testing.assert_allclose(actual[name], expected[name] + added, 0, 1e-4 * scale)
            else:
                assert_close(actual[name], expected[name] + added, dtype)


CONVOLUTION = {"kernel": (3, 2), "pad": (1, 0), "num_filter": 19}
NORM = {"fix_gamma": False, "eps": 1e-2, "momentum": 0.75}


@pytest.mark.parametrize("act_type", ACTIVATIONS)
@pytest.mark.parametrize("add_residual", [False, True])
@pytest.mark.parametrize("stages", [(CONVOLUTION, NORM), (CONVOLUTION, None), (None, NORM)])
def test_every_combination_of_stages(stages, add_residual, act_type):
    check((2, 5, 7, 6), *stages, add_residual, act_type)


@pytest.mark.parametrize("convolution", [None, CONVOLUTION])
@pytest.mark.parametrize("norm", [{"fix_gamma": True}, NORM | {"use_global_stats": True}])
def test_fixed_gamma_and_global_statistics(convolution, norm):
    check((2, 5, 7, 6), convolution, norm, True, "relu")


@pytest.mark.parametrize("groups, filters", [(32, 32), (32, 64), (4, 16), (2, 32)])
def test_folding_into_groups(groups, filters):
    convolution = {"kernel": (3, 3), "num_group": groups, "num_filter": filters}
    check((2, 32, 6, 7), convolution, NORM, True, "clip")


@pytest.mark.parametrize("channels", [1, 15, 16, 17, 600])
def test_channels_and_rows_around_vectors_and_boxes(channels):
    check((3, channels, 9, 11), None, NORM, False, "relu", grad_req="add")


@pytest.mark.parametrize("norm", [None, NORM])
def test_stages_after_winograds_method(norm):
    check((2, 64, 15, 13), {"kernel": (3, 3), "pad": (1, 1), "num_filter": 48}, norm, True, None)


def test_gradients_are_added():
    check((2, 5, 7, 6), CONVOLUTION, NORM, True, "leaky", grad_req="add")


@pytest.mark.parametrize("convolution", [None, *[CONVOLUTION] * HAS_BFLOAT16])
def test_bfloat16(convolution):
    check((2, 5, 7, 6), convolution, NORM, True, None, dtype="bfloat16")


def test_variance_survives_a_large_mean():
    x = np.random.default_rng(0).normal(1e4, 1, (4096, 3)).astype(np.float32)
    ones, zeros = mx.nd.ones(3), mx.nd.zeros(3)
    with mx.autograd.train_mode():
        y = mx.nd.contrib.FusedBatchNorm(ndarray(x), ones, zeros, zeros.copy(), ones.copy(), eps=0)
    np.testing.assert_allclose(y.asnumpy().std(0), 1, 1e-4)


def test_folded_weights_follow_each_parameter():
    shapes = [(1, 2, 2, 3), (4, 1, 1, 3), *[4] * 5]
    inputs = [ndarray(np.abs(sample(shape, seed=seed))) for seed, shape in enumerate(shapes)]
    params = {"kernel": (1, 1), "num_filter": 4, "layout": "NHWC"}
    for changed in inputs:
        changed += 1
        y = mx.nd.contrib.FusedConvolution(*inputs, batch_norm=True, **params, **NORM)
        convolved = mx.nd.Convolution(*inputs[:3], **params)
        assert_close(y, mx.nd.BatchNorm(convolved, *inputs[3:], axis=-1, **NORM))


def check_movement(function, expected, shapes, dtype, grad_req):
    """`expected` does the same in NumPy. Moving the positions shows where each gradient goes."""
    values = [np.abs(sample(shape, dtype, seed)) for seed, shape in enumerate(shapes)]
    inputs = [ndarray(each, dtype) for each in values]
    if dtype not in FLOATS:
        result = expected(*(each.asnumpy() for each in inputs))
        return np.testing.assert_array_equal(function(*inputs).asnumpy(), result)
    for each in inputs:
        attach_ones(each, grad_req, dtype)
    with mx.autograd.record():
        y = function(*inputs)
    y.backward(y)
    np.testing.assert_array_equal(numbers(y), expected(*values))
    for each, value in zip(inputs, values, strict=True):
        np.testing.assert_array_equal(numbers(each.grad), value + (grad_req == "add"))


@pytest.mark.parametrize("dtype", [*FLOATS, "uint8", "int64"])
@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_concat(dtype, grad_req):
    check_movement(
        lambda *arrays: mx.nd.contrib.ConcatChannels(*arrays, num_args=len(arrays)),
        lambda *arrays: np.concatenate(arrays, -1),
        [(2, 23, 29, channels) for channels in (1, 48, 7)],
        dtype,
        grad_req,
    )


@pytest.mark.parametrize("dtype", [*FLOATS, "uint8", "int64"])
def test_move_channels(dtype):
    shapes = [(2, 3, 50, 41), (1, 16, 16), (2, 100, 3, 5, 7), (3, 1, 1, 17)]
    for shape, (to, axes) in itertools.product(shapes, {"last": (1, -1), "first": (-1, 1)}.items()):
        check_movement(
            lambda x, to=to: mx.nd.contrib.MoveChannels(x, to=to),
            lambda x, axes=axes: np.moveaxis(x, *axes),
            [shape],
            dtype,
            "write",
        )


def test_errors_name_their_cause():
    x, channel = mx.nd.ones((1, 2, 3)), mx.nd.ones(3)
    with pytest.raises(
        mx.MXNetError, match=r"residual has shape \(3,\), but must have \(1, 2, 3\)"
    ):
        mx.nd.contrib.FusedBatchNorm(x, *[channel] * 5, add_residual=True)
    with pytest.raises(mx.MXNetError, match="gamma has dtype float64, but must be float32"):
        mx.nd.contrib.FusedBatchNorm(x, channel.astype("float64"), *[channel] * 3)
    with pytest.raises(mx.MXNetError, match="act_type is 'tanh', but must be one of"):
        mx.nd.contrib.FusedBatchNorm(x, *[channel] * 4, act_type="tanh")
    with pytest.raises(mx.MXNetError, match="arg1 has shape"):
        mx.nd.contrib.ConcatChannels(x, mx.nd.ones((2, 2, 3)), num_args=2)
    with pytest.raises(mx.MXNetError, match="to is None, but must be first or last"):
        mx.nd.contrib.MoveChannels(x)


@pytest.mark.parametrize("isa", NARROWER_VECTORS)
def test_narrower_vectors(isa):
    chosen = "gradients_are_added or winograd or around_vectors or (move_channels and float32)"
    settings = NARROWER_VECTORS[isa]
    assert "9 passed" in python("-m", "pytest", "-q", __file__, "-k", chosen, **settings)


def _convolution(op, x, **params):
    return op(x, kernel=(3, 3), num_filter=4, layout="NHWC", **params)


#: Each gives (2, 5, 7, 4). The shape that its data is declared with, and what that must become.
BACKWARDS = {
    "convolution": (lambda x: _convolution(mx.sym.Convolution, x), (0, 0, 0, 3), (2, 7, 9, 3)),
    "strided": (
        lambda x: _convolution(mx.sym.Convolution, x, stride=(2, 1)),
        (0, 12, 0, 3),
        (2, 12, 9, 3),
    ),
    "deconvolution": (
        lambda x: _convolution(mx.sym.Deconvolution, x, stride=(2, 2)),
        (0, 0, 0, 3),
        (2, 2, 3, 3),
    ),
    "norm": (lambda x: mx.sym.contrib.FusedBatchNorm(x), (0, 5, 0, 0), (2, 5, 7, 4)),
    "concat": (
        lambda x: mx.sym.contrib.ConcatChannels(x, mx.sym.zeros((0, 0, 0, 3)), num_args=2),
        (0, 0, 7, 0),
        (2, 5, 7, 1),
    ),
    "to last": (lambda x: mx.sym.contrib.MoveChannels(x, to="last"), (0, 4, 0, 0), (2, 4, 5, 7)),
    "to first": (lambda x: mx.sym.contrib.MoveChannels(x, to="first"), (2, 0, 0, 0), (2, 7, 4, 5)),
}


@pytest.mark.parametrize("case", BACKWARDS)
def test_shapes_are_inferred_from_the_output_too(case):
    layer, declared, expected = BACKWARDS[case]
    graph = layer(mx.sym.var("x", shape=declared)) + mx.sym.zeros((2, 5, 7, 4))
    assert graph.infer_shape()[0][0] == expected


def test_channels_first_data_is_named_as_the_cause():
    x, weight = mx.nd.ones((1, 3, 8, 8)), mx.nd.ones((4, 3, 3, 3))
    with pytest.raises(mx.MXNetError, match=r"layout=NHWC its last axis .* looks like NCHW"):
        _convolution(mx.nd.Convolution, x, weight=weight, no_bias=True)
