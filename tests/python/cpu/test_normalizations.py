"""The channels-last forms of InstanceNorm, GroupNorm, L2Normalization, LRN and image.normalize."""

import mxnet as mx
import numpy as np
import pytest
from models import assert_channels_last_form, assert_near, noise

import mxpool  # noqa: F401

#: Around a vector of channels, and with several tasks to an image.
SHAPES = [(3, 2, 5, 4), (2, 16, 7), (1, 38, 3, 4, 5), (2, 64, 30, 21)]


@pytest.mark.parametrize("shape", SHAPES)
def test_instance_norm(shape):
    assert_channels_last_form(mx.nd.InstanceNorm, [shape, shape[1:2], shape[1:2]])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("groups", [1, 2])
def test_group_norm(shape, groups):
    assert_channels_last_form(mx.nd.GroupNorm, [shape, (groups,), (groups,)], num_groups=groups)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("mode", ["instance", "channel", "spatial"])
def test_l2_normalization(shape, mode):
    assert_channels_last_form(mx.nd.L2Normalization, [shape], mode=mode, eps=0.01)


@pytest.mark.parametrize("channels", [1, 16, 37])
@pytest.mark.parametrize("params", [{"nsize": 5}, {"nsize": 41, "beta": 0.3, "knorm": 1}])
def test_lrn(channels, params):
    assert_channels_last_form(mx.nd.LRN, [(2, channels, 9, 11)], alpha=2, **params)


@pytest.mark.parametrize("shape", [(2, 3, 16, 10), (1, 3, 5, 7), (2, 1, 4, 9)])
def test_image_normalize(shape):
    mean = (0.5, 1, -2)[: shape[1]]
    assert_channels_last_form(mx.nd.image.normalize, [shape], mean=mean, std=(0.25,))


def test_a_large_mean_leaves_the_variance():
    x = noise((2, 40, 50, 3)) + np.float32(1000)
    y = mx.nd.InstanceNorm(mx.nd.array(x), mx.nd.ones(3), mx.nd.zeros(3), eps=0, layout="NHWC")
    centred = x - x.mean((1, 2), np.float64, keepdims=True)
    assert_near(y, centred / centred.std((1, 2), keepdims=True))


REFUSED = {
    "must divide the 5 channels": lambda x: mx.nd.GroupNorm(x, x, x, num_groups=2, layout="NHWC"),
    "gamma has shape": lambda x: mx.nd.InstanceNorm(x, x, x, layout="NHWC"),
    "positive odd number": lambda x: mx.nd.LRN(x, nsize=4, layout="NHWC"),
    "must be float32": lambda x: mx.nd.L2Normalization(x.astype("float64"), layout="NHWC"),
    "needs data with 3 axes": lambda x: mx.nd.L2Normalization(x, layout="NWC"),
    "1 or 3 channels": lambda x: mx.nd.image.normalize(x, 0, 1, layout="NHWC"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_errors_name_their_cause(message):
    with pytest.raises(mx.MXNetError, match=message):
        REFUSED[message](mx.nd.ones((2, 3, 4, 5)))


@pytest.mark.parametrize("shape", [(1,), (3, 1000), (2, 3, 37), (70, 2, 16, 5)])
def test_softmax_along_each_axis(shape):
    x = noise(shape) * 30
    x.flat[1::7] = -np.inf
    for axis in range(-1, len(shape)):
        with np.errstate(invalid="ignore"):
            powers = np.exp(x.astype(float) - x.max(axis, keepdims=True))
        y = mx.nd.contrib.FusedSoftmax(mx.nd.array(x), axis=axis).asnumpy()
        np.testing.assert_allclose(y, powers / powers.sum(axis, keepdims=True), 2e-5, 1e-37)
    with pytest.raises(mx.MXNetError, match="axis is 4, but must be one of"):
        mx.nd.contrib.FusedSoftmax(mx.nd.array(x), axis=4)
