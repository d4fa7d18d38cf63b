"""Region pooling's edge cases. `test_maps.py` compares the ordinary ones with stock."""

import mxnet as mx
import numpy as np
import pytest
from arrays import assert_close, sample
from map_cases import Case, run

import mxpool

X = np.arange(2 * 8 * 6 * 8.0).reshape(2, 8, 6, 8)
WHOLE = [0, 0, 0, 7, 5]
OPERATORS = {
    "max": ("ROIPooling", {"pooled_size": (2, 2)}),
    "align": ("_contrib_ROIAlign", {"pooled_size": (2, 2)}),
    "groups": ("_contrib_PSROIPooling", {"pooled_size": 2, "output_dim": 2}),
}
EACH = pytest.mark.parametrize("name", OPERATORS)


@pytest.fixture(params=["NCHW", "NHWC"])
def pool(request):
    """Gives the channels-first output, and the gradient of the data."""

    def call(name, *boxes, x=X, **params):
        op, usual = OPERATORS[name]
        given = Case(op, [x, np.reshape(boxes, (-1, 5))], {"spatial_scale": 1} | usual | params)
        y, (dx, _) = run(given, layout=request.param)
        return [a.transpose(0, 3, 1, 2) if request.param == "NHWC" else a for a in (y, dx)]

    return call


@EACH
@pytest.mark.parametrize("box", [[0, 20, 1, 30, 4], [1, -1e8, -1e8, -9e7, -9e7 - 8]], ids=str)
def test_a_box_outside_is_zero(pool, name, box):
    y, dx = pool(name, box, **{"sample_ratio": 2} if name == "align" else {})
    assert not y.any() and not dx.any()


@pytest.mark.parametrize("box", [[1, 3, 2, 3, 2], [1, 3, 2, 0, -4]], ids=["empty", "inverted"])
def test_an_empty_or_inverted_box_is_its_first_pixel(pool, box):
    corner = X[1, :, 2, 3]
    assert_close(pool("max", box)[0][0], np.broadcast_to(corner[:, None, None], (8, 2, 2)))
    assert_close(pool("groups", box)[0].ravel(), corner)
    assert_close(pool("align", box)[0][0], corner[:, None, None] + [[2.25, 2.75], [6.25, 6.75]])
    with pytest.raises(mx.MXNetError, match=r"not positive, which aligned=True.*status 2"):
        pool("align", WHOLE, box, aligned=True)


@pytest.mark.parametrize(
    ("name", "index"), [("max", -1), ("max", 2), ("max", np.inf), ("align", -1), ("align", -1e30)]
)
def test_a_box_of_no_image_is_zero_whatever_its_corners(pool, name, index):
    y, dx = pool(name, WHOLE, [index, 0, np.nan, 7, np.inf])
    alone, alone_dx = pool(name, WHOLE)
    assert not y[1].any()
    assert_close(y[:1], alone)
    assert_close(dx, alone_dx)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("align", 2),
        ("align", np.inf),
        ("groups", 2),
        ("groups", -1),
        *((n, np.nan) for n in OPERATORS),
    ],
)
def test_a_batch_index_that_stock_would_read_outside_with_is_refused(pool, name, index):
    with pytest.raises(mx.MXNetError, match=r"batch index that is not from 0 to 1.*status 3"):
        pool(name, WHOLE, WHOLE, [index, 0, 0, 1, 1], [index, 0, 0, 1, 1])
    assert pool(name, WHOLE)[0].any()


@EACH
def test_a_batch_index_is_rounded_towards_zero(pool, name):
    actual = pool(name, [-0.9, *WHOLE[1:]], [1.9, *WHOLE[1:]])
    assert_close(actual[0], pool(name, WHOLE, [1, *WHOLE[1:]])[0])


@EACH
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [1, 2, 3, 4])
def test_a_coordinate_that_is_not_finite_is_refused(pool, name, value, column):
    with pytest.raises(mx.MXNetError, match=r"a box has a coordinate .*not finite.*status 1"):
        pool(name, [*WHOLE[:column], value, *WHOLE[column + 1 :]])


def test_limits_on_the_size_of_a_box(pool):
    assert_close(pool("max", [0, 0, 0, 1e9, 1e9])[0][0, :, 0, 0], X[0].max((1, 2)))
    for name in ("max", "groups"):
        with pytest.raises(mx.MXNetError, match="beyond 1073741824"):
            pool(name, [0, 0, 0, 2e9, 1])
    assert not pool("align", [0, 0, 0, 1e30, 1e30], sample_ratio=2)[0].any()
    # Of the first bin's 2**19 samples a row, 9 lie within a pixel of the map.
    y, _ = pool("align", [0, -0.5, 0, 2**20 - 0.5, 2], x=np.ones_like(X))
    assert_close(y[0, 0] * 2**19, [[9, 0], [9, 0]])
    with pytest.raises(mx.MXNetError, match="more than 1048576 samples"):
        pool("align", [0, 0, 0, 2**21, 1])


@EACH
def test_no_boxes(pool, name):
    with mx.np_shape():
        y, dx = pool(name)
    assert y.shape == (0, 2 if name == "groups" else 8, 2, 2)
    assert dx.shape == X.shape and not dx.any()


def test_a_maximum_ignores_nan_and_the_first_of_equals_gets_the_gradient(pool):
    x = np.ones((1, 3, 2, 2))
    x[0, 1, 0, 0], x[0, 2] = np.nan, -np.inf
    y, dx = pool("max", [0, 0, 0, 1, 1], x=x, pooled_size=(1, 1))
    assert y.ravel().tolist() == [1, 1, np.finfo(np.float32).min]
    assert_close(dx.reshape(3, 4), np.eye(3, 4) * [1, 1, 0, 0] * sample((3, 1)))


def test_a_nan_reaches_only_the_bins_that_sample_it(pool):
    x = X.copy()
    x[0, :, 0, 0] = np.nan
    y, _ = pool("align", [0, 4, 2, 20, 20], x=x)
    assert np.isfinite(y).all() and y.any()


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("max", {"pooled_size": 2}, "pooled_size is .2,., but must give a positive height"),
        ("max", {"spatial_scale": 2}, "spatial_scale is 2.0, but must be from 0 to 1"),
        ("max", {"spatial_scale": None}, "spatial_scale is None"),
        ("align", {"pooled_size": (3, 1), "position_sensitive": True}, "divide the 8 channels"),
        ("align", {"sample_ratio": 2**20}, "at most 1048576 samples"),
        ("groups", {"output_dim": 3}, "needs 12 channels; data has 8"),
        ("groups", {"group_size": -1}, "group_size is -1"),
    ],
)
def test_bad_parameters(pool, name, params, message):
    with pytest.raises(mx.MXNetError, match=message):
        pool(name, WHOLE, **params)


def test_bad_arrays():
    x, params = mx.nd.array(X), {"pooled_size": (2, 2), "spatial_scale": 1}
    with pytest.raises(mx.MXNetError, match=r"rois has shape \(1, 4\), but must have a row"):
        mx.nd.ROIPooling(x, mx.nd.zeros((1, 4)), **params)
    with pytest.raises(mx.MXNetError, match="rois has dtype float64, but must be float32"):
        mx.nd.ROIPooling(x, mx.nd.zeros((1, 5), dtype="float64"), **params)
    with pytest.raises(ValueError, match="no pixels to read"):
        mxpool.ops.roi_align(np.ones((1, 2, 0, 3)), [WHOLE], **params)
    with pytest.raises(RuntimeError, match="batch index"):
        mxpool.ops.roi_align(X, [[2, 0, 0, 1, 1]], **params)


def test_stocks_positional_arguments_and_its_numpy_name():
    x, rois = mx.nd.array(X), mx.nd.array([WHOLE])
    assert_close(expected := mx.nd.ROIPooling(x, rois, (2, 2), 1), X[:1, :, 2::3, 3::4])
    arrays = x.transpose((0, 2, 3, 1)).as_np_ndarray(), rois.as_np_ndarray()
    y = mx.npx.roi_pooling(*arrays, (2, 2), 1, layout="NHWC")
    assert isinstance(y, mx.np.ndarray)
    assert_close(y.transpose(0, 3, 1, 2), expected)
