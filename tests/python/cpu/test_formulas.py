"""Chains of elementwise and broadcast operators as one formula, against stock's operators."""

import itertools

import mxnet as mx
import numpy as np
import pytest
from arrays import assert_close, sample
from driving import ndarray
from models import assert_near, assert_same_symbol, noise, operators, values_for
from mxnet import sym as F

import mxpool
from mxpool.graph.context import Context
from mxpool.graph.formulas import FORMULAS
from mxpool.graph.ir import Graph
from mxpool.graph.pipeline import fit

#: Corners of the functions below, and the ends of the exponential's range.
EDGES = [0, -0.0, 1, -1, 2, 2.5, -2.5, 1e-6, -1e-7, 0.34, 19, -21, 88, -87, 89, -110, 1e30]
ATTRIBUTES = {"scalar": 2, "slope": 0.25, "a_min": -1, "a_max": 2, "alpha": 0.2, "beta": 0.5}


def with_gradients(function, arrays, dy=None, request="write"):
    arrays = [mx.nd.array(each) for each in arrays]
    for array in arrays:
        array.attach_grad(request)
        array.grad[:] = 1
    with mx.autograd.record():
        y = function(*arrays)
    y.backward(mx.nd.array(noise(y.shape, 9) if dy is None else dy))
    return [each.asnumpy() for each in (y, *(array.grad for array in arrays))]


def fused(formula, **params):
    return lambda *arrays: mx.nd.contrib.FusedElementwise(*arrays, formula=formula, **params)


@pytest.mark.parametrize("row", [row for row in FORMULAS if not row.startswith("_np")])
def test_each_row_is_stocks_operator(row):
    op, *kind = row.split()
    attributes = {k: v for k, v in ATTRIBUTES.items() if f"{{{k}}}" in FORMULAS[row]}
    stock = getattr(mx.nd._internal if op.startswith("_") else mx.nd, op)
    values = np.array([*EDGES, *noise(200) * 4, np.inf, -np.inf, np.nan], np.float32)
    arrays = [values]
    if "x1" in FORMULAS[row]:
        arrays = list(np.array([*itertools.product([0.5, -1, 0, 3, np.inf, np.nan], repeat=2)]).T)
    given = attributes | ({"act_type": kind[0]} if kind else {})
    y, *gradients = with_gradients(lambda *xs: stock(*xs, **given), arrays)
    own, *own_gradients = with_gradients(fused(FORMULAS[row].format(**attributes)), arrays)
    # oneDNN, which runs stock's rows with a kind, has an absolute error, and makes numbers of NaN.
    defined = np.isfinite(values) if kind and kind != ["relu"] else slice(None)
    np.testing.assert_allclose(own[defined], y[defined], 2e-6, 1e-6 if kind else 1e-37)
    ordinary = np.isfinite(arrays).all(0)
    for actual, expected in zip(own_gradients, gradients, strict=True):
        np.testing.assert_allclose(actual[ordinary], expected[ordinary], 1e-5, 1e-6)


def test_exponentials_keep_their_digits_at_every_size():
    x = np.concatenate([sign * np.geomspace(1e-12, 80, 2000) for sign in (1, -1)]).astype("float32")
    wide = x.astype(np.float64)
    for formula, right in {
        "exp(x0)": np.exp(wide),
        "tanh(x0)": np.tanh(wide),
        "sigmoid(x0)": 1 / (1 + np.exp(-wide)),
        "softrelu(x0)": np.logaddexp(0, wide),
        "elu(x0, 0.25)": np.where(x > 0, wide, np.expm1(wide) / 4),
    }.items():
        np.testing.assert_allclose(fused(formula)(mx.nd.array(x)).asnumpy(), right, 5e-7)


WHOLE = (3, 4, 5, 21)
#: Each way to broadcast along four axes, fewer axes, and operands that are both broadcast.
OPERAND_SHAPES = [
    *((WHOLE, shape) for shape in itertools.product(*((1, length) for length in WHOLE))),
    *[(WHOLE, (21,)), ((5, 1), WHOLE), ((3, 1, 5, 1), (1, 4, 1, 21)), ((1,), (1,))],
    *[((2, 700, 9, 40), (2, 1, 1, 40)), ((900, 300), (1, 1)), ((2, 1, 3), (2, 7, 1))],
]


@pytest.mark.parametrize("request_", ["write", "add"])
def test_any_broadcast(request_):
    for shapes in OPERAND_SHAPES:
        arrays = [noise(shape, seed) for seed, shape in enumerate(shapes)]
        actual = with_gradients(fused("broadcast(x0) * broadcast(x1)"), arrays, request=request_)
        expected = with_gradients(mx.nd.broadcast_mul, arrays, request=request_)
        for one, other in zip(actual, expected, strict=True):
            assert_near(one, other, 1e-5, name=str(shapes))


def test_a_scale_and_a_shift_in_mixed_dtypes():
    x, scale, shift = sample(WHOLE), sample((3, 1, 1, 21), seed=1), sample((21,), seed=2)
    dtypes = ("bfloat16", "bfloat16", "float32", "bfloat16")
    arrays = [ndarray(*pair) for pair in zip((x, scale, shift), dtypes, strict=False)]
    for array in arrays:
        array.attach_grad()
    with mx.autograd.record():
        y = fused("x0 * broadcast(x1) + broadcast(x2)", dtypes=dtypes)(*arrays)
    y.backward(ndarray(dy := sample(WHOLE, seed=3), "bfloat16"))
    expected = (
        dy * scale,
        (dy * x).sum((1, 2), keepdims=True),
        dy.sum((0, 1, 2)),
        x * scale + shift,
    )
    for result, right, dtype in zip((*(a.grad for a in arrays), y), expected, dtypes, strict=True):
        assert_close(result, right, dtype)


@pytest.mark.parametrize("count", [2, 6])
def test_a_fork_sums_its_gradients_without_rounding_on_the_way(count):
    x = ndarray(sample(WHOLE), "bfloat16")
    x.attach_grad()
    with mx.autograd.record():
        copies = mx.nd.contrib.Fork(x, num_outputs=count)
    terms = [512, *[1] * (count - 2), -512]  # 513 is 512 in bfloat16
    mx.autograd.backward(copies, [ndarray(np.full(WHOLE, term), "bfloat16") for term in terms])
    assert_close(x.grad, np.full(WHOLE, count - 2), "bfloat16")
    for copy in copies:
        assert_close(copy, x, "bfloat16")


@pytest.mark.parametrize(
    ("formula", "shapes", "message"),
    [
        ("x0 +", [(2,)], "a formula as in Python"),
        ("x0.shape", [(2,)], "not of x0.shape"),
        ("x1", [(2,)], "numbered from x0"),
        ("cos(x0)", [(2,)], "calls only"),
        ("clip(x0, 1)", [(2,)], "clip 3 arguments"),
        ("clip(x0, x0, 1)", [(2,)], "numbers after"),
        ("+".join(["x0"] * 60), [(2,)], "100 terms"),
        ("x0 + x1", [(2, 3), (1, 3)], "must be the same"),
        ("broadcast(x0) + broadcast(x1)", [(2, 3), (2,)], "cannot be broadcast"),
    ],
)
def test_errors_name_their_cause(formula, shapes, message):
    with pytest.raises(mx.MXNetError, match=message):
        fused(formula)(*map(mx.nd.ones, shapes))


def conv(x):
    return F.Convolution(x, kernel=(1, 1), num_filter=4)


def excited(data):
    x = conv(data)
    gate = F.sigmoid(conv(F.Pooling(x, global_pool=True, pool_type="avg")))
    return F.relu(F.broadcast_mul(conv(x), gate) + x)


#: Graphs, and the operators that train them, less "_contrib_Fused".
GROUPS = {
    "hard swish": (lambda x: (y := conv(x)) * (F.clip(y + 3, 0, 6) / 6), "Convolution Elementwise"),
    "prelu": (lambda x: F.LeakyReLU(conv(x), act_type="prelu"), "Convolution Elementwise"),
    "gate": (excited, "Convolution Convolution Pooling Convolution sigmoid Elementwise"),
    "read outside": (
        lambda x: F.Group([F.cos(y := conv(x) * 2 + 1), F.square(y) - y]),
        "Convolution Elementwise cos Elementwise",
    ),
    "four operands": (
        lambda x: (conv(x) * conv(x) + 1) * conv(x) * conv(x),
        "Convolution Convolution elemwise_mul Convolution Convolution Elementwise",
    ),
    "a shape that only a sum gives": (
        lambda x: (conv(x) * 2 + F.var("offset_bias")) * 2,
        "Convolution transpose Elementwise",
    ),
}


@pytest.mark.parametrize("case", GROUPS)
def test_groups(case):
    build, expected = GROUPS[case]
    original, shape = build(F.var("data")), (2, 4, 4, 4)
    converted = mxpool.to_channels_last(original)
    running = operators(
        fit(Graph.of(converted), Context(False, {"data": shape}, {"data": "float32"}))
    )
    assert [op.removeprefix("_contrib_Fused") for op in running] == expected.split()
    assert_same_symbol(original, converted, {"data": shape})
    assert converted.simple_bind(mx.cpu(), "null", data=shape).forward()[0].shape == shape


def test_a_sum_that_stock_refuses_at_a_later_size_is_refused():
    y = F.Convolution(F.var("data"), kernel=(1, 1), num_filter=4, no_bias=True, layout="NHWC")
    compiled = mx.nd.CachedOp(y * 2 * F.var("other"))
    x, weight = mx.nd.ones((1, 3, 3, 4)), mx.nd.ones((4, 1, 1, 4))
    assert compiled(x, weight, x).mean() == 8
    with pytest.raises(mx.MXNetError, match="must"):
        compiled(x, weight, mx.nd.ones((1, 1, 3, 4)))


@pytest.mark.parametrize(
    "build",
    [
        lambda y, other: F.sigmoid(y + other),
        lambda y, other: F.relu(F.BatchNorm(y, axis=-1) + other),
        lambda y, other: F.Group([F.tanh(y) * 2 + other, y]),
    ],
)
def test_arrays_that_stocks_gradient_does_not_read_may_change_before_it(build):
    y = F.Convolution(F.var("data"), kernel=(1, 1), num_filter=4, layout="NHWC")
    graph, gradients = build(y, F.var("other")), []
    for changes in (False, True):
        values = values_for(graph, data=(2, 3, 3, 4))
        arrays = {name: mx.nd.array(values[name]) for name in graph.list_inputs()}
        arrays["data"].attach_grad()
        with mx.autograd.record():
            outputs = mx.nd.CachedOp(graph)(*arrays.values())
        result, *shown = outputs if isinstance(outputs, list) else [outputs]
        for array in (arrays["other"], *shown) * changes:
            array[:] = 9
        result.backward(mx.nd.array(noise(result.shape)))
        gradients.append(arrays["data"].grad)
    assert_near(*gradients)


def test_numpy_mode():
    class Swish(mx.gluon.nn.Conv2D):
        def hybrid_forward(self, F, x, weight, bias):
            y = super().hybrid_forward(F, x, weight, bias)
            return F.np.maximum(y * F.npx.sigmoid(y) / 2 - 1, -y) + F.npx.relu(y)

    mx.npx.set_np()
    try:
        net, x = Swish(4, 1, layout="NHWC"), mx.np.array(noise((2, 3, 3, 4)))
        net.initialize(mx.init.Normal(1))
        expected = net(x)
        net.hybridize()
        assert_near(net(x), expected)
    finally:
        mx.npx.reset_np()
