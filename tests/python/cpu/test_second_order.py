import mxnet as mx
import numpy as np
import pytest
from arrays import assert_close, sample
from driving import first, ndarray
from hypothesis import given
from reference import Reference
from strategies import problems, seeded

import mxpool  # noqa: F401


def check_gradient_penalty(values, params, pool):
    """With L = sum(sin(y)) and J the Jacobian, sum(v * dL/dx) has the gradient J'(-sin(y) * Jv)."""
    reference, x, v = Reference(values, params), ndarray(values), sample(values.shape, seed=2)
    x.attach_grad()
    with mx.autograd.record():
        y = first(pool(x))
        (dx,) = mx.autograd.grad(y.sin(), [x], create_graph=True)
        penalty = (dx * ndarray(v)).sum()
    penalty.backward()
    assert_close(x.grad, reference.gradient(-np.sin(reference.y) * reference.tangent(v)))


@seeded(200)
@given(problems(["float32"], ["max", "avg", "sum"]))
def test_gradient_penalty(problem):
    values = sample(problem.shape, seed=problem.seed)
    check_gradient_penalty(values, problem.params, lambda x: mx.nd.Pooling(x, **problem.params))


def test_adaptive_avg_pooling_2d():
    params = {"pool_type": "avg", "output_size": 3}
    pool = mx.nd.contrib.AdaptiveAvgPooling2D
    check_gradient_penalty(sample((2, 40, 50, 70)), params, lambda x: pool(x, output_size=3))


def test_a_transpose_in_a_compiled_graph():
    params = {"kernel": (2, 2), "layout": "NHWC"}
    moved = mx.gluon.nn.HybridLambda(lambda F, x: F.Pooling(x.transpose((0, 2, 3, 1)), **params))
    moved.hybridize()
    check_gradient_penalty(sample((2, 3, 5, 4)), {"kernel": (2, 2)}, moved)


def test_third_order():
    x = mx.nd.array([[[1, 2, 4, 3]]])
    x.attach_grad()
    with mx.autograd.record():
        y = mx.nd.Pooling(x, kernel=2, stride=2)
        result = y.sin()
        for _ in range(2):
            (result,) = mx.autograd.grad(result, [x], create_graph=True)
    result.backward()
    assert_close(x.grad, [[[0, -np.cos(2), -np.cos(4), 0]]])


def test_lp_is_refused_only_when_its_second_order_is_taken():
    x = mx.nd.ones((1, 1, 4))
    x.attach_grad()
    with mx.autograd.record():
        y = mx.nd.Pooling(x, kernel=2, pool_type="lp", p_value=2)
        (dx,) = mx.autograd.grad(y.log(), [x], create_graph=True)
    assert_close(dx, np.array([[[1, 2, 2, 1]]]) / 2)
    with pytest.raises(mx.MXNetError, match="only max, avg and sum"):
        dx.backward()


REFUSED = {
    "lp": lambda x: mx.nd.Pooling(x, kernel=2, pool_type="lp", p_value=2),
    "convolution": lambda x: mx.nd.Convolution(
        x, x, kernel=(2,), num_filter=1, layout="NWC", no_bias=True
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_missing_second_order_is_refused_even_where_dy_is_a_constant(name):
    x = mx.nd.ones((1, 2, 4))
    x.attach_grad()
    with mx.autograd.record():
        (dx,) = mx.autograd.grad(REFUSED[name](x), [x], create_graph=True)
    with pytest.raises(mx.MXNetError, match="second-order gradient"):
        dx.backward()
