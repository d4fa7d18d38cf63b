"""A convolution's result depends only on what its window holds, by either method.

Each result is held to the rounding error of its own terms, so one that has none must be exact.
"""

import itertools

import mxnet as mx
import numpy as np
import pytest
from convolving import Taps
from driving import ndarray
from processes import NARROWER_VECTORS, python

import mxpool  # noqa: F401

#: Ragged tiles, and an odd number of vectors at the widest.
SHAPE, FILTERS = (2, 19, 22, 80), 48
#: Of the sum of the sizes of a result's terms. Ordinary data comes nowhere near it.
TOLERANCE = 2e-3
SPECIALS = [np.nan, np.inf, -np.inf, 1e5, 1e9, -1e30]


def by_taps(x, weight, dy, pad):
    """y, dx and the weight's gradient in float64. Padding is no term of a sum."""
    y, dx, d_weight = map(np.zeros_like, (dy, x, weight))
    for tap in itertools.product(range(3), repeat=2):
        read, written = [slice(None)], [slice(None)]
        for offset, inputs, outputs in zip(tap, x.shape[1:], dy.shape[1:], strict=False):
            start, stop = max(0, pad - offset), min(outputs, inputs + pad - offset)
            read.append(slice(start + offset - pad, stop + offset - pad))
            written.append(slice(start, stop))
        read, written, tap = tuple(read), tuple(written), (slice(None), *tap)
        y[written] += np.einsum("nhwc,fc->nhwf", x[read], weight[tap])
        dx[read] += np.einsum("nhwf,fc->nhwc", dy[written], weight[tap])
        d_weight[tap] = np.einsum("nhwf,nhwc->fc", dy[written], x[read])
    return y, dx, d_weight


def ordinary(pad=1, shape=SHAPE, filters=FILTERS):
    """x, the weight and dy."""
    result = (shape[0], *(length + 2 * pad - 2 for length in shape[1:3]), filters)
    random = np.random.default_rng(0)
    return [random.standard_normal(each) for each in (shape, (filters, 3, 3, shape[-1]), result)]


def check(x, weight, dy, pad=1):
    values = [each.astype(np.float32).astype(np.float64) for each in (x, weight, dy)]
    with np.errstate(invalid="ignore"):
        expected, sizes = by_taps(*values, pad), by_taps(*map(np.abs, values), pad)
    params = {"kernel": (3, 3), "pad": (pad, pad), "num_filter": len(weight), "layout": "NHWC"}
    x, weight, dy = map(ndarray, values)
    x.attach_grad(), weight.attach_grad()
    with mx.autograd.record():
        y = mx.nd.Convolution(x, weight, no_bias=True, **params)
    y.backward(dy)
    results = {"y": y, "dx": x.grad, "d_weight": weight.grad}
    for (name, result), right, size in zip(results.items(), expected, sizes, strict=True):
        actual, finite = result.asnumpy(), np.isfinite(right)
        np.testing.assert_array_equal(actual[~finite], right[~finite], name)
        close = np.abs(actual[finite] - right[finite]) <= TOLERANCE * size[finite]
        assert close.all(), f"{(~close).sum()} of {name}"


@pytest.mark.parametrize("special", SPECIALS)
@pytest.mark.parametrize("holder", range(3), ids=["x", "weight", "dy"])
def test_a_special_value_stays_in_its_windows(special, holder, backend):
    x, weight, dy = arrays = ordinary()
    x[x < 0] = dy[dy < 0] = 0
    if arrays[holder] is weight:
        weight[3, 0, 0, 5] = weight[40, 1, 2, 70] = special
    else:
        for place in ((0, 0, 0, 3), (0, 8, 21, 17), (1, 18, 6, 47), (1, 5, 10, 30)):
            arrays[holder][place] = special
    check(*arrays)


@pytest.mark.parametrize("size", 10.0 ** np.arange(1, 10))
def test_an_outlier_of_any_size_leaves_other_windows_their_digits(size):
    x, weight, dy = ordinary()
    clean = by_taps(x, weight, dy, 1)[0]
    x[0, 5, 6, 7] = size
    params = {"kernel": (3, 3), "pad": (1, 1), "num_filter": FILTERS, "layout": "NHWC"}
    error = mx.nd.Convolution(ndarray(x), ndarray(weight), no_bias=True, **params).asnumpy() - clean
    error[0, 4:7, 5:8] = 0
    assert np.abs(error).max() < 5e-5 * np.abs(clean).max()


def test_outliers_in_every_tile(backend):
    x, weight, dy = ordinary()
    for outliers in (x[:, ::4, ::5], dy[:, 1::5, ::4]):
        outliers += 1e9 * np.sign(outliers)
    check(x, weight, dy)


def test_values_that_only_the_transform_overflows_on(backend):
    x, weight, dy = ordinary()
    check(np.sign(x) * 3e38, weight * 1e-4, dy * 1e-4)
    check(x * 1e-4, np.sign(weight) * 3e38, dy * 1e-4)
    check(x * 1e-4, weight * 1e-4, np.sign(dy) * 3e38)


@pytest.mark.parametrize("pad", [0, 1, 3])
@pytest.mark.parametrize("share", [0.002, 0.05, 0.3])
def test_positions_that_are_mostly_zeros(pad, share, backend):
    x, weight, dy = ordinary(pad)
    random = np.random.default_rng(1)
    x, dy = (
        (each + np.sign(each)) * (random.random((*each.shape[:3], 1)) < share) for each in (x, dy)
    )
    check(x, weight, dy, pad)


def test_a_hole_in_a_mask_stays_zero(backend):
    x, weight, dy = map(np.ones_like, ordinary(shape=(1, 32, 32, 64), filters=64))
    x[:, 9:23, 9:23] = dy[:, :7, 11:] = 0
    check(x, weight, dy)


def test_elements_that_are_mostly_zeros(backend):
    x, weight, dy = ordinary()
    check(x * (x > 2), weight, dy * (dy > 2))


def test_a_gradient_only_where_the_data_is_zero():
    """Then the middle tap alone has no terms."""
    x, weight, dy = ordinary(shape=(4, 56, 56, 32), filters=32)
    mask = x[..., :1] > 0
    check(np.ones_like(x) * mask, weight, np.ones_like(dy) * ~mask)
    check(x * mask, weight, dy * ~mask)


@pytest.mark.parametrize("kernel", ["identity", "shift", "causal", "groups", "pruned"])
def test_weights_that_read_only_some_inputs(kernel, backend):
    x, weight, dy = ordinary()
    mask, filters = np.zeros_like(weight), np.arange(FILTERS)
    if kernel == "identity":
        mask[filters, 1, 1, filters] = 1
    elif kernel == "shift":
        mask[filters, filters % 3, filters // 3 % 3, filters] = 1
    elif kernel == "causal":
        mask[:, 0] = mask[:, 1, 0] = 1
    elif kernel == "groups":
        mask[:8, ..., :8] = mask[8:, ..., 8:] = 1
    else:
        mask = np.abs(weight) > 2.5
    x, dy = np.where(x > 0, x + 1, 0), np.where(dy > 0, dy + 1, 0)
    x[0, 4:12, 4:12, :8] = dy[0, 4:12, 4:12, :8] = 0
    x[1, 9, 9, 2] = dy[1, 9, 9, 2] = 1e9
    check(x, weight * mask, dy)


@pytest.mark.parametrize("act_type", [None, "relu"])
def test_a_window_of_zeros_gives_exactly_the_bias(act_type, backend):
    x, weight, residual = ordinary()
    x[:, 5:14, 7:] = x[:, :2, :3] = 0
    x[0, 4, 8, 0], bias = 1e9, weight[:, 0, 0, 0].astype(np.float32)
    params = {"kernel": (3, 3), "pad": (1, 1), "num_filter": FILTERS, "layout": "NHWC"}
    arrays = {"data": x, "weight": weight, "bias": bias, "residual": residual}
    y = mx.nd.contrib.FusedConvolution(
        **{name: ndarray(each) for name, each in arrays.items()},
        **params | {"add_residual": True, "act_type": act_type},
    ).asnumpy()
    low, rest = 0 if act_type else -np.inf, bias + residual.astype(np.float32)
    sums, sizes = (by_taps(f(x), f(weight), residual, 1)[0] for f in (np.copy, np.abs))
    assert (sizes == 0).sum() == 2 * (7 * 14 + 2) * FILTERS
    assert (np.abs(y - np.maximum(sums + rest, low)) <= TOLERANCE * sizes).all()


@pytest.mark.parametrize("act_type", ["clip", "leaky"])
@pytest.mark.parametrize("side", [1, 3])
def test_a_fused_activation_keeps_nan(act_type, side, backend):
    x, weight = mx.nd.zeros((1, 16, 16, 64)), mx.nd.ones((64, side, side, 64))
    x[0, 2, :15:3, 0] = [np.nan, np.inf, -np.inf, -2, 1]
    params = {"kernel": (side, side), "num_filter": 64, "no_bias": True, "layout": "NHWC"}
    y = mx.nd.Convolution(x, weight, **params)
    expected = y.clip(-1, 1.5) if act_type == "clip" else mx.nd.LeakyReLU(y)
    params |= {"act_type": act_type, "a_min": -1, "a_max": 1.5}
    actual = mx.nd.contrib.FusedConvolution(x, weight, **params).asnumpy()
    assert np.isnan(actual).any()
    np.testing.assert_array_equal(actual, expected.asnumpy())


@pytest.mark.parametrize(
    "channels, params",
    [
        (3, {"kernel": (7, 7), "stride": (2, 2), "pad": (3, 3), "num_filter": 20}),
        (19, {"kernel": (1, 1), "stride": (2, 2), "num_filter": 21}),
        (19, {"kernel": (3, 3), "dilate": (2, 2), "pad": (2, 2), "num_filter": 21}),
        (19, {"kernel": (3, 3), "pad": (1, 1), "num_group": 19, "num_filter": 19}),
        (32, {"kernel": (3, 3), "stride": (2, 2), "num_group": 8, "num_filter": 32}),
        (64, {"kernel": (3, 3), "dilate": (2, 2), "pad": (2, 2), "num_filter": 256}),
        (128, {"kernel": (3, 3), "pad": (1, 1), "num_group": 2, "num_filter": 128}),
        (15, {"kernel": (2, 3), "num_group": 3, "num_filter": 21}),
    ],
)
def test_nan_stays_in_its_windows_and_its_group_in_other_layers(channels, params):
    random, inner = np.random.default_rng(0), channels // params.get("num_group", 1)
    x = random.standard_normal((2, 14, 14, channels))
    weight = random.standard_normal((params["num_filter"], inner, *params["kernel"]))
    x[0, 6, 6, 0] = x[1, 0, 8, -1] = np.nan
    arrays = [ndarray(x), ndarray(weight)]
    for each in arrays:
        each.attach_grad()
    with mx.autograd.record():
        y = mx.nd.Convolution(*arrays, no_bias=True, layout="NHWC", weight_layout="OIHW", **params)
    dy = random.standard_normal(y.shape)
    dy[0, 3, 3, 5] = dy[1, 0, 0, 7] = np.nan
    y.backward(ndarray(dy))
    taps = Taps(params, x.shape, y.shape)
    gradients = taps.widened(dy, weight), taps.weight_gradient(x, np.nan_to_num(dy), weight.shape)
    reads_nan = taps.weight_gradient(np.ones_like(x), 1.0 * np.isnan(dy), weight.shape) > 0
    gradients[1][reads_nan] = np.nan  # but not where padding would have multiplied it
    results = (y, *(each.grad for each in arrays))
    for result, expected in zip(results, (taps.narrowed(x, weight), *gradients), strict=True):
        np.testing.assert_allclose(result.asnumpy(), expected, 0, 1e-3)


@pytest.mark.parametrize("special", [np.nan, np.inf, 1e9, 0])
def test_a_doubling_deconvolutions_phases_read_only_their_own_taps(special):
    params = {"kernel": (4, 4), "stride": (2, 2), "pad": (1, 1), "num_filter": 96, "layout": "NHWC"}
    random = np.random.default_rng(0)
    x, weight = random.standard_normal((2, 16, 15, 96)), random.standard_normal((96, 96, 4, 4))
    x[0, 3:5, 6:8] = 0
    x[0, 5, 8, 3] = x[1, 0, 14, 70] = weight[5, 40, 0, 3] = special
    residual = random.standard_normal((2, 32, 30, 96)).astype(np.float32)
    y = mx.nd.contrib.FusedDeconvolution(
        *map(ndarray, (x, weight, residual)), weight_layout="OIHW", add_residual=True, **params
    ).asnumpy()
    taps = Taps(params, y.shape, x.shape)
    with np.errstate(invalid="ignore"):
        right, sizes = (taps.widened(f(x), f(weight)) for f in (np.copy, np.abs))
    finite = np.isfinite(right)
    np.testing.assert_array_equal(y[~finite], right[~finite])
    assert (np.abs(y[finite] - (right + residual)[finite]) <= TOLERANCE * sizes[finite]).all()


@pytest.mark.parametrize("isa", NARROWER_VECTORS)
def test_narrower_vectors(isa):
    chosen = "numba and (nan or every_tile or overflows or zeros or pruned)"
    settings = NARROWER_VECTORS[isa]
    assert " passed" in python("-m", "pytest", "-q", __file__, "-k", chosen, **settings)
