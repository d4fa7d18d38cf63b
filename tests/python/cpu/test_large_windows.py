"""Windows that overlap a lot, which are taken one axis after another."""

import random

import numpy as np
import pytest
from arrays import assert_close, sample
from passes import Fenced, check_passes
from problems import Problem, problem
from reference import Reference

import mxpool
from mxpool.jit.threads import team_of
from mxpool.ops.pooling.cpu import schedule, tiling


@pytest.fixture
def small_tiles(monkeypatch):
    """Always, and so small that little data has many."""
    monkeypatch.setattr(schedule, "_TILING_BIAS", (0, 0))
    monkeypatch.setattr(tiling, "_CACHED_VECTORS", 200)


def is_tiled(shape, dtype="float32", **params):
    return mxpool.explain(shape, dtype, **params).count("axis_by_axis") == 2


def test_random_problems(small_tiles):
    draw, checked = random.Random(0), 0
    while checked < 150:
        drawn = problem(draw, ["float32"], ["max", "max", "avg"], (150, 30, 9), (1, 3, 16, 17, 70))
        kernel = drawn and drawn.params.get("kernel")
        if kernel and np.prod(np.ceil(np.divide(kernel, drawn.params["stride"]))) >= 16:
            assert is_tiled(drawn.shape, **drawn.params)
            check_passes(drawn, Fenced())
            checked += 1


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("dtype", "params"),
    [
        ("bfloat16", {"pool_type": "max"}),
        ("float32", {"pool_type": "lp", "p_value": 2}),
        ("float32", {"pool_type": "sum"}),
    ],
)
def test_other_reducers_and_dtypes(small_tiles, layout, dtype, params):
    params = {**params, "kernel": (5, 6), "pad": (2, 7), "layout": layout}
    assert is_tiled((2, 19, 20, 21), dtype, **params)
    for seed in (5, 6):
        check_passes(Problem((2, 19, 20, 21), dtype, params, seed), Fenced())


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_value_reaches_only_its_own_windows(small_tiles, layout):
    x, params = sample((1, 17, 30, 17)), {"kernel": (5, 7), "pool_type": "avg", "layout": layout}
    x[0, 3, 3, 3], x[0, 8, 14, 8], x[0, 12, 22, 12], x[0, 15, 9, 15] = np.inf, np.nan, -np.inf, 1e30
    with np.errstate(invalid="ignore"):
        expected = Reference(x, params).y
    y = mxpool.ops.pool(x.astype(np.float32), **params)
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5)


def test_long_sums_do_not_drift():
    x, params = np.full((1, 30_000, 64), 0.1, np.float32), {"kernel": 20_000, "layout": "NWC"}
    assert is_tiled(x.shape, pool_type="avg", **params)
    assert_close(mxpool.ops.pool(x, pool_type="avg", **params), x[:, :10_001])


@pytest.mark.parametrize("pool_type", ["max", "avg"])
@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
def test_results_are_the_same_at_any_thread_count(pool_type, layout):
    x = np.random.default_rng(0).standard_normal((2, 32, 30, 30, 32), np.float32)
    params = {"kernel": (7,) * 3, "pad": (3,) * 3, "pool_type": pool_type, "layout": layout}
    assert is_tiled(x.shape, **params)
    found = set()
    for threads in (1, 2, 5):
        with team_of(threads):
            y, pull_back = mxpool.ops.pool_vjp(x, **params)
            found.add(y.tobytes() + pull_back(x).tobytes())
    assert len(found) == 1
