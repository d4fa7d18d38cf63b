"""The NumPy interface, and through it the kernels. `test_isa` runs this file at other widths."""

import numpy as np
import pytest
from arrays import INTEGERS, assert_close, sample
from hypothesis import given
from passes import Fenced, check_passes
from reference import Reference
from strategies import problems, seeded

from mxpool import ops


@seeded(1000)
@given(problems(["float32"]))
def test_float32_matches_the_reference(problem):
    check_passes(problem, Fenced())


@seeded(400)
@given(problems(["float64", "float16", "bfloat16", *INTEGERS], ["max", "avg"]))
def test_other_dtypes_match_the_reference(problem):
    check_passes(problem, Fenced())


@pytest.mark.parametrize("params", [{}, {"pool_type": "avg"}, {"pool_type": "lp", "p_value": 2}])
def test_public_functions(params):
    params = {"kernel": (3, 2), "stride": (2, 1), "layout": "NHWC", **params}
    values = sample((2, 9, 8, 5))
    reference = Reference(values, params)
    dy = sample(reference.y.shape, seed=1)
    x = np.asfortranarray(values, ">f4")  # neither C-ordered nor native
    y, pull_back = ops.pool_vjp(x, **params)
    assert_close(y, reference.y)
    assert_close(ops.pool(x, **params), reference.y)
    assert_close(pull_back(dy), reference.gradient(dy))
    assert_close(ops.pool_grad(x, dy, **params), reference.gradient(dy))


def test_bad_arrays_are_named():
    x = np.zeros((1, 1, 4), np.float32)
    with pytest.raises(ops.PoolingError, match="dtype int64"):
        ops.pool(x.astype(np.int64), kernel=2)
    with pytest.raises(ops.PoolingError, match=r"dy has shape \(1, 1, 4\)"):
        ops.pool_grad(x, x, kernel=2)
    with pytest.raises(ops.PoolingError, match="only floats have gradients"):
        ops.pool_grad(x.astype(np.int8), x, kernel=1)


def test_an_empty_batch_gives_an_empty_result():
    x = np.zeros((0, 3, 4), np.float32)
    assert ops.pool(x, kernel=2).shape == (0, 3, 3)
    assert ops.pool_grad(x, np.zeros((0, 3, 3)), kernel=2).shape == x.shape
