"""The NumPy interface, and through it the kernels. `test_isa` runs this file at other widths."""

import random

import numpy as np
import pytest
from arrays import INTEGERS, assert_close, sample
from hypothesis import given
from passes import Fenced, check_passes
from problems import Problem
from problems import problem as draw_problem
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


def test_other_dtypes_in_adaptive_windows():
    """These reach every conversion and mask, with a quarter of the kernels to compile."""
    dtypes = ["float64", "float16", "bfloat16", *INTEGERS]
    for each in filter(
        None, (draw_problem(random.Random(n), dtypes, ["max", "avg"]) for n in range(1500))
    ):
        if "kernel" not in each.params:
            check_passes(each, Fenced())


def test_a_few_long_planes():
    """Idle vectors take bands of a plane, and rows outgrow the line that they are stacked in."""
    draws = (
        draw_problem(
            random.Random(seed), ["float32"], ["max", "avg"], (1200, 44, 15), (1, 1, 2, 3, 20)
        )
        for seed in range(400)
    )
    for each in filter(None, draws):
        check_passes(each, Fenced())


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 301, 997), (2, 3, 211, 307), (1, 251, 199, 4), (1, 97, 89, 20), (2, 97, 89, 130)],
    ids=str,
)
@pytest.mark.parametrize("params", [{"pool_type": "avg"}, {"return_indices": True}], ids=str)
@pytest.mark.parametrize("seed", [1, 3])  # the second has NaN and -inf
def test_a_global_window_in_pieces(shape, params, seed):
    layout = "NCHW" if shape[1] < 4 else "NHWC"
    params = {"pool_type": "max", "global_pool": True, "layout": layout, **params}
    check_passes(Problem(shape, "float32", params, seed), Fenced())


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_inputs_that_no_window_chose_get_a_positive_zero(layout):
    x = sample((2, 8, 8, 8)).astype(np.float32)
    _, pull_back = ops.pool_vjp(x, kernel=(2, 2), stride=(2, 2), layout=layout)
    dy = np.ones((2, 8, 4, 4) if layout == "NCHW" else (2, 4, 4, 8))
    assert not np.signbit(pull_back(dy)).any()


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
    with pytest.raises(ops.OperatorError, match="dtype int64"):
        ops.pool(x.astype(np.int64), kernel=2)
    with pytest.raises(ops.OperatorError, match=r"dy has shape \(1, 1, 4\)"):
        ops.pool_grad(x, x, kernel=2)
    with pytest.raises(ops.OperatorError, match="only floats have gradients"):
        ops.pool_grad(x.astype(np.int8), x, kernel=1)


def test_an_empty_batch_gives_an_empty_result():
    x = np.zeros((0, 3, 4), np.float32)
    assert ops.pool(x, kernel=2).shape == (0, 3, 3)
    assert ops.pool_grad(x, np.zeros((0, 3, 3)), kernel=2).shape == x.shape
