"""Resizing's edge cases. `test_maps.py` compares the ordinary ones with stock."""

import mxnet as mx
import numpy as np
import pytest
from arrays import assert_close, sample
from map_cases import Case, in_layout, run

import mxpool
from mxpool.ops.resize.plans import ResizePlan

EACH_LAYOUT = pytest.mark.parametrize("layout", ["NCHW", "NHWC"])


@EACH_LAYOUT
@pytest.mark.parametrize("channels", [1, 5, 40])
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_the_pixels_that_weigh_it(
    layout, channels, special
):
    x = np.zeros((1, channels, 5, 21))
    x[0, 0, 2, 9] = 1
    for op, params in [
        ("_contrib_BilinearResize2D", {"height": 9, "width": 41}),
        ("_contrib_BilinearResize2D", {"height": 5, "width": 21}),
        ("UpSampling", {"scale": 3, "sample_type": "nearest"}),
    ]:
        weights, y = (
            run(Case(op, [a], params), layout=layout).output for a in (x, np.where(x, special, 0))
        )
        np.testing.assert_array_equal(y, np.where(weights, special, 0))


def test_like_may_have_any_dtype_batch_and_channels():
    x, like = mx.nd.array(sample((2, 3, 4, 5))), mx.nd.ones((1, 7, 6, 9), dtype="uint8")
    expected = mx.nd.contrib.BilinearResize2D(x, height=6, width=9)
    assert_close(mx.nd.contrib.BilinearResize2D(x, like, mode="like"), expected)
    graph = mx.sym.contrib.BilinearResize2D(mx.sym.var("x"), mx.sym.var("like"), mode="like")
    assert graph.infer_type(x="float16", like="float32")[1] == [np.float16]
    assert graph.infer_type(x="float16")[0] == [np.float16] * 2


def test_lengths_beyond_16_bits():
    y = mxpool.ops.bilinear_resize(np.float32([[[[0, 40_000]]]]), height=1, width=40_001)
    assert_close(y.ravel(), np.arange(40_001))


@EACH_LAYOUT
def test_inputs_may_be_enlarged_more_in_one_direction(layout):
    a, b = sample((2, 1, 2, 3)), sample((2, 2, 1, 6), seed=1)
    y = run(
        Case("UpSampling", [a, b], {"scale": 2, "sample_type": "nearest"}), layout=layout
    ).output
    expected = np.concatenate([a.repeat(2, 2).repeat(2, 3), b.repeat(4, 2)], 1)
    assert_close(y, in_layout(expected, layout))


@EACH_LAYOUT
def test_filters_that_are_wider_than_a_vector(layout):
    x, weight = sample((2, 3, 2, 3)), sample((3, 1, 20, 20), seed=1)
    window = {"kernel": (20, 20), "stride": (10, 10), "pad": (5, 5), "num_group": 3}
    y, (dx, dw) = run(Case("Deconvolution", [x, weight], {"num_filter": 3, **window}))
    params = {"scale": 10, "sample_type": "bilinear", "num_filter": 3}
    actual = run(Case("UpSampling", [x, weight], params), layout=layout)
    assert_close(actual.output, in_layout(y, layout))
    assert_close(actual.gradients[0], in_layout(dx, layout))
    assert_close(actual.gradients[1], dw)


@EACH_LAYOUT
def test_a_symbols_weight_is_inferred_and_starts_bilinear(layout):
    params = {"scale": 2, "sample_type": "bilinear", "num_filter": 3, "layout": layout}
    graph = mx.sym.UpSampling(mx.sym.var("x"), name="up", **params)
    assert graph.infer_shape(x=(1, 3, 3, 3))[0][1] == (3, 1, 4, 4)
    assert "bilinear" in graph.attr_dict()["up_weight"]["__init__"]


def test_an_empty_batch():
    with mx.np_shape():
        y = mx.nd.contrib.BilinearResize2D(mx.nd.ones((0, 2, 3, 3)), height=4, width=5)
        assert y.asnumpy().shape == (0, 2, 4, 5)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"height": 0}, "height is 0, but must be at least 1"),
        ({"scale_height": 2}, "scale_width is None, but scaling needs"),
        ({"mode": "odd_scale"}, "scale_height is None, but scaling needs"),
        ({"scale_height": 1, "scale_width": 0.1}, "leaves nothing of an axis of length 4"),
        ({"scale_height": 1e30, "scale_width": 1}, "may hold at most"),
        ({"mode": "to_even_down"}, "leaves nothing of an axis of length 1"),
        ({"mode": "cubic"}, "mode is 'cubic', but must be one of size"),
    ],
    ids=str,
)
def test_bad_resizes(params, message):
    with pytest.raises(mx.MXNetError, match=message):
        mx.nd.contrib.BilinearResize2D(mx.nd.ones((1, 2, 1, 4)), **params)


@pytest.mark.parametrize(
    ("other", "params", "message"),
    [
        ((1, 2, 3, 4), {}, "must divide the output's 8 and 8"),
        ((2, 2, 4, 4), {}, r"arg1 has shape \(2, 2, 4, 4\), but must have \(1, 2, 4, 4\)"),
        ((1, 3, 4, 4), {"multi_input_mode": "sum"}, r"but must have \(1, 2, 4, 4\)"),
        ((1, 2, 4, 4), {"scale": 0}, "scale is 0"),
        ((1, 2, 4, 4), {"sample_type": None}, "must be nearest or bilinear"),
        ((2, 1, 3, 3), {"sample_type": "bilinear"}, r"weight .* must have \(2, 1, 4, 4\)"),
        ((2, 1, 4, 4), {"sample_type": "bilinear", "num_filter": 1}, "number of channels, 2"),
    ],
    ids=str,
)
def test_bad_upsamplings(other, params, message):
    arrays = mx.nd.ones((1, 2, 4, 4)), mx.nd.ones(other)
    with pytest.raises(mx.MXNetError, match=message):
        mx.nd.UpSampling(*arrays, **{"scale": 2, "sample_type": "nearest"} | params)


@pytest.mark.parametrize("channels", [3, 20])
def test_resizing_from_and_into_the_slices_of_a_concatenation(channels, monkeypatch):
    def convolved(x, name):
        return mx.sym.Convolution(x, kernel=(1, 1), num_filter=channels, no_bias=True, name=name)

    data = mx.sym.var("data")
    low, side = (convolved(data, name) for name in ("low", "side"))
    high = [
        mx.sym.UpSampling(low, side, scale=2, sample_type="nearest"),
        mx.sym.contrib.BilinearResize2D(mx.sym.concat(low, side), height=10, width=14),
    ]
    graph = convolved(mx.sym.concat(*high), "last")
    shapes = zip(graph.list_arguments(), graph.infer_shape(data=(2, 4, 5, 7))[0], strict=True)
    arrays = [mx.nd.array(sample(shape, seed=len(name))) for name, shape in shapes]
    expected = in_layout(mx.nd.CachedOp(graph)(*arrays).asnumpy(), "NHWC")
    pitched, forward = [], ResizePlan.forward
    monkeypatch.setattr(
        ResizePlan, "forward", lambda self, r: (pitched.extend(r.pitches), forward(self, r))
    )
    converted = mx.nd.CachedOp(mxpool.to_channels_last(graph), [("static_alloc", True)])
    assert_close(converted(arrays[0].transpose((0, 2, 3, 1)), *arrays[1:]), expected)
    assert {"arg0", "output"} <= set(pitched)
