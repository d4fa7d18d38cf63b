"""The CUDA kernels against the reference, on the host and, where there is one, on a GPU."""

import random

import numpy as np
import pytest
from arrays import assert_close, stored
from case_data import CASES, array_of
from gpu_problems import PROBLEMS
from gpus import OnGpu
from passes import check_passes
from problems import problem
from test_precision import (  # noqa: F401
    test_16_bit_results_round_to_nearest_even,
    test_an_outlier_reaches_only_its_own_windows,
    test_every_16_bit_value_survives,
    test_float16_sums_overflow_to_infinity,
    test_float64_roots_are_accurate_over_the_whole_range,
    test_integer_averages_round_to_even_and_saturate,
    test_long_averages_do_not_drift,
    test_long_gradient_sums_do_not_drift,
    test_lp_takes_the_real_root_of_signed_powers,
    test_subnormal_values_are_kept,
    test_the_average_of_ones_is_one,
    test_winners_are_remembered_on_either_side_of_one_byte,
)
from test_unpool_arrays import (  # noqa: F401
    test_an_index_outside_the_plane_is_an_error,
    test_the_last_of_equal_indices_wins,
)

from mxpool import ops
from mxpool.ops.pooling.cuda import schedule

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture
def backend():
    """The shared tests ask for a CPU backend."""


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_way_through_the_kernels(name, gpu):
    check_passes(PROBLEMS[name], gpu)


@pytest.mark.parametrize("name", ["vectors", "vector_teams", "bands", "direct_row_vectors"])
def test_views_at_an_odd_offset(name, gpu):
    check_passes(PROBLEMS[name]._replace(seed=4), gpu)  # at the start of a page, or one element in


@pytest.mark.parametrize("seed", range(32))
def test_sweep(seed, gpu, monkeypatch):
    """The host takes a sample, since it spends its time compiling."""
    if seed % 2:  # small problems then get bands, and tiles of several planes
        monkeypatch.setattr(schedule, "TILE_BYTES", 512)
        monkeypatch.setattr(schedule, "_TILES", 1)
    draw = random.Random(seed)
    for _ in range(40 if isinstance(gpu, OnGpu) else 3):
        if drawn := problem(draw):
            print(drawn)
            check_passes(drawn, gpu)


_VALUES = [c for c in CASES if "expected_error" not in c and c["op"] == "Pooling"]


@pytest.mark.parametrize("case", _VALUES, ids=[case["id"] for case in _VALUES])
def test_known_cases(case):
    x = stored(array_of(case["data"], case["shape"]), case["dtype"])
    y, pull_back = ops.pool_vjp(x, **case["params"])
    assert_close(y, array_of(case["expected_out"], case["out_shape"]), case["dtype"])
    dx = pull_back(array_of(case["out_grad"], case["out_shape"]))
    assert_close(dx, array_of(case["expected_grad"], case["shape"]), case["dtype"])


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_gradients_are_bitwise_reproducible(layout):
    x = np.random.default_rng(0).standard_normal((2, 24, 24, 24), np.float32)

    def gradient():
        y, pull_back = ops.pool_vjp(x, kernel=(3, 3), pool_type="avg", layout=layout)
        return pull_back(y).tobytes()

    assert gradient() == gradient()
