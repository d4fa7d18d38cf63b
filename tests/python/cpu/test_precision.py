"""Long sums, outliers, large windows, and the same bits at any thread count."""

import numpy as np
import pytest
from arrays import assert_close, numbers, sample, stored
from processes import script
from reference import Reference

from mxpool import ops


@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((1, 1, 1000, 1000), {"global_pool": True}),
        ((1, 1000, 1000, 3), {"global_pool": True, "layout": "NHWC"}),
        ((1, 500, 500, 70), {"output_size": 1, "layout": "NHWC"}),
        ((1, 2, 10**6), {"kernel": (10**6,)}),
        ((1, 2, 10**6), {"kernel": (10**5,), "dilate": (7,), "stride": (10**5,)}),
        ((1, 1, 10**5, 5), {"kernel": (10**5, 2)}),
        ((1, 10**5, 5, 20), {"kernel": (10**5, 2), "layout": "NHWC"}),
    ],
)
def test_long_averages_do_not_drift(shape, params, backend):
    y = ops.pool(np.full(shape, 0.1, np.float32), pool_type="avg", **params)
    np.testing.assert_allclose(y, 0.1, rtol=1e-5)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_long_gradient_sums_do_not_drift(layout):
    x = np.ones((1, 1, 1, 1), np.float32)
    for pool_type in ("avg", "max"):
        y, pull_back = ops.pool_vjp(x, output_size=1000, pool_type=pool_type, layout=layout)
        np.testing.assert_allclose(pull_back(np.full_like(y, 0.1)), 1e5, rtol=1e-5)


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("kernel", [3, 13])
def test_an_outlier_reaches_only_its_own_windows(outlier, layout, kernel, backend):
    x = sample((1, 40, 40, 40))
    x[0, 5, 20, 20] = outlier
    params = {"kernel": (kernel, kernel), "pool_type": "avg", "layout": layout}
    reference = Reference(x, params)
    assert_close(ops.pool(x.astype(np.float32), **params), reference.y)
    dy = sample(reference.y.shape)
    dy[0, 5, 20, 20] = outlier
    assert_close(ops.pool_grad(x.astype(np.float32), dy, **params), reference.gradient(dy))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("kernel", [(16, 16), (17, 16), (1, 256), (1, 257), (128, 2)])
def test_winners_are_remembered_on_either_side_of_one_byte(kernel, layout):
    spatial = (kernel[0] + 3, kernel[1] + 5)
    shape = (1, 9, *spatial) if layout == "NCHW" else (1, *spatial, 9)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    params = {"kernel": kernel, "pad": (0, 1), "layout": layout}
    reference = Reference(x, params)
    dy = sample(reference.y.shape)
    assert_close(ops.pool_grad(x, dy, **params), reference.gradient(dy))


def test_full_output_length_is_exact():
    y = ops.pool(np.ones((1, 1, 2**24 + 2), np.float32), kernel=1, pooling_convention="full")
    assert y.shape[-1] == 2**24 + 2 and y.all()


@pytest.mark.parametrize("p", [3, 4, 7, 50])
def test_lp_takes_the_real_root_of_signed_powers(p):
    x = np.array([[[-30.0, 1, 2, 0, 0, 0, 1e-3, 2e-3, -1e-3]]], np.float32)
    params = {"kernel": (3,), "stride": (3,), "pool_type": "lp", "p_value": p}
    reference = Reference(x, params)
    np.testing.assert_allclose(ops.pool(x, **params), reference.y, rtol=1e-6)
    dy = np.ones((1, 1, 3))
    np.testing.assert_allclose(ops.pool_grad(x, dy, **params), reference.gradient(dy), 1e-4, 1e-7)


@pytest.mark.parametrize("p", [3, 6])
def test_float64_roots_are_accurate_over_the_whole_range(p):
    x = np.array([0, np.inf, np.nan, 1, 2.0 ** (-1050 // p), *np.logspace(-300 / p, 300 / p, 999)])
    y = ops.pool(x[None, None], kernel=1, pool_type="lp", p_value=p)
    np.testing.assert_allclose(y.ravel(), x, rtol=1e-15)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("pool_type", ["max", "avg"])
@pytest.mark.parametrize(("kernel", "stride"), [(4, 1), (13, 1), (17, 2), (70, 3)])
def test_windows_that_overlap_a_lot(kernel, stride, pool_type, layout):
    x = sample((2, 70, 9, 90) if layout == "NCHW" else (2, 9, 90, 70))
    params = {"kernel": (kernel, kernel), "stride": (stride, stride), "pad": (kernel // 2,) * 2}
    params.update(pool_type=pool_type, layout=layout)
    reference = Reference(x, params)
    y, pull_back = ops.pool_vjp(x.astype(np.float32), **params)
    assert_close(y, reference.y)
    assert_close(pull_back(y), reference.gradient(y))


def test_integer_averages_round_to_even_and_saturate():
    x = np.array([[[0, 1, 1, 2, -1, -2, 127, 127, -128, -128]]], np.int8)
    average = {"kernel": 2, "stride": 2, "pool_type": "avg"}
    assert ops.pool(x, **average).tolist() == [[[0, 2, -2, 127, -128]]]
    assert ops.pool(x, **average, divisor=1).tolist() == [[[1, 3, -3, 127, -128]]]
    large = np.array([[[2**31 - 1, 2**31 - 2, -(2**31), 1 - 2**31]]], np.int32)
    assert ops.pool(large, **average).tolist() == [[[2**31 - 2, -(2**31)]]]
    assert ops.pool(large, kernel=2, stride=2).tolist() == [[[2**31 - 1, 1 - 2**31]]]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_gradient_too_large_for_the_caches(layout):
    mx = pytest.importorskip("mxnet")  # whose arrays are aligned enough to be streamed to
    x = mx.nd.random.uniform(shape=(5, 128, 128, 128))
    x.attach_grad()
    with mx.autograd.record():
        y = mx.nd.Pooling(x, kernel=(2, 2), stride=(2, 2), pool_type="avg", layout=layout)
    y.backward(y)
    axes = (2, 3) if layout == "NCHW" else (1, 2)
    np.testing.assert_array_equal(
        x.grad.asnumpy(), y.asnumpy().repeat(2, axes[0]).repeat(2, axes[1]) / 4
    )


def test_results_are_bitwise_the_same_at_any_thread_count(backend):
    source = """
        import hashlib, itertools, numpy as np
        from mxpool import ops
        x = np.random.default_rng(0).standard_normal((3, 70, 61, 67), np.float32)
        windows = [{"kernel": (3, 3), "pad": (1, 1)}, {"output_size": 5}, {"global_pool": True}]
        for window, kind, layout in itertools.product(windows, ("max", "avg"), ("NCHW", "NHWC")):
            y, pull_back = ops.pool_vjp(x, **window, pool_type=kind, layout=layout)
            print(hashlib.sha1(y.tobytes() + pull_back(y).tobytes()).hexdigest())
        for layout in ("NCHW", "NHWC"):  # one window, in splits
            lone = x.reshape((1, 1, -1, 67) if layout == "NCHW" else (1, -1, 61, 67))
            print(ops.pool(lone, global_pool=True, pool_type="avg", layout=layout).tobytes())
    """
    assert len({script(source, OMP_NUM_THREADS=threads) for threads in (1, 2, 5)}) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_survives(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(stored([0], dtype).dtype).reshape(1, 1, -1)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(numbers(ops.pool(x, kernel=1)), numbers(x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_results_round_to_nearest_even(dtype):
    bits = np.arange(0x7BFF, dtype=np.uint16)
    neighbours = np.stack([bits, bits + 1], axis=-1).view(stored([0], dtype).dtype)
    halfway = ops.pool(neighbours[None], kernel=2, pool_type="avg").view(np.uint16).ravel()
    np.testing.assert_array_equal(halfway, bits + bits % 2)


def test_float16_sums_overflow_to_infinity():
    x = np.array([[[65504, 15, 65504, 16, -65504, -65504]]], np.float16)
    assert ops.pool(x, kernel=2, stride=2, pool_type="sum").tolist() == [[[65504, np.inf, -np.inf]]]


@pytest.mark.parametrize("pool_type", ["max", "sum", "avg"])
def test_subnormal_values_are_kept(pool_type):
    tiny = np.finfo(np.float32).smallest_subnormal
    x = np.array([[[2, 6, -4, -2, 0, 2]]], np.float64) * float(tiny)
    params = {"kernel": (2,), "stride": (2,), "pool_type": pool_type}
    y, pull_back = ops.pool_vjp(x.astype(np.float32), **params)
    reference, dy = Reference(x, params), x[..., :3]
    np.testing.assert_array_equal(y, reference.y)
    np.testing.assert_array_equal(pull_back(dy), reference.gradient(dy))


def test_the_average_of_ones_is_one():
    for size in range(1, 100):
        assert ops.pool(np.ones((1, 1, size), np.float32), pool_type="avg", output_size=1) == 1
