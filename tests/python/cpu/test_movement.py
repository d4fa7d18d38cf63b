"""Transposes, and the channels-last forms of stock's operators that move pixels."""

import itertools

import mxnet as mx
import numpy as np
import pytest
from models import assert_channels_last_form, last, noise

import mxpool  # noqa: F401

#: A shape and an order for each way of moving a block.
TRANSPOSES = {
    "channel shuffle": ((3, 17, 5, 2, 29), (0, 1, 2, 4, 3)),
    "three groups": ((150, 3, 20), (0, 2, 1)),
    "eight groups": ((50, 8, 21), (0, 2, 1)),
    "pixel shuffle": ((2, 5, 9, 19, 2, 2), (0, 1, 4, 2, 5, 3)),
    "pixel shuffle by 3": ((1, 5, 9, 19, 3, 3), (0, 1, 4, 2, 5, 3)),
    "colours": ((2, 3, 70, 71), (0, 2, 3, 1)),
    "whole runs": ((3, 9, 2, 37), (0, 2, 1, 3)),
    "long runs": ((2, 3, 9000), (1, 0, 2)),
    "reversed": ((18, 3, 2, 70), (3, 2, 1, 0)),
    "large matrices": ((2, 150, 130), (0, 2, 1)),
    "one element": ((1, 1, 1), (2, 0, 1)),
}


def check_transpose(shape, order, dtype="float32"):
    values = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    x = mx.nd.array(values, dtype=dtype)
    x.attach_grad()
    with mx.autograd.record():
        y = mx.nd.contrib.MoveChannels(x, axes=order)
    y.backward(y)
    np.testing.assert_array_equal(y.asnumpy(), values.transpose(order))
    np.testing.assert_array_equal(x.grad.asnumpy(), values)


@pytest.mark.parametrize("case", TRANSPOSES)
def test_transpose(case):
    check_transpose(*TRANSPOSES[case])


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_a_shuffle_of_other_elements(dtype):
    check_transpose(*TRANSPOSES["pixel shuffle"], dtype)


def test_every_order():
    for order in itertools.permutations(range(5)):
        check_transpose((2, 23, 1, 3, 37), order)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
@pytest.mark.parametrize("channels", [1, 16, 19])
def test_pad(mode, channels):
    for lengths, widths in (
        ((5, 40), (1, 4, 0, 3)),
        ((3, 4, 5), (2, 1, 0, 3, 4, 4)),
        ((1, 2), (0,) * 4),
    ):
        params = {"mode": mode, "pad_width": (0, 0, 0, 0, *widths), "constant_value": -1.5}
        assert_channels_last_form(mx.nd.pad, [(2, channels, *lengths)], **params)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_pad_keeps_its_dtype(dtype):
    x = last(noise((2, 3, 4, 5))).astype(dtype)
    widths = (0, 0, 0, 0, 1, 2, 3, 0)
    y = mx.nd.pad(mx.nd.array(x, dtype=dtype), "constant", widths, np.nan, layout="NHWC").asnumpy()
    expected = np.pad(x, ((0, 0), (1, 2), (3, 0), (0, 0)), constant_values=np.nan)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("params", [{}, {"offset": (2, 1)}, {"center_crop": True}])
def test_crop(params):
    assert_channels_last_form(mx.nd.Crop, [(2, 5, 7, 9)], h_w=(4, 6), num_args=1, **params)
    assert_channels_last_form(mx.nd.Crop, [(2, 5, 7, 9), (1, 3, 5, 2)], num_args=2, **params)


@pytest.mark.parametrize("block", [1, 2, 3])
@pytest.mark.parametrize("channels", [1, 3, 18])
def test_blocks_of_pixels(block, channels):
    deep, wide = (2, channels * block**2, 4, 5), (2, channels, 4 * block, 5 * block)
    assert_channels_last_form(mx.nd.depth_to_space, [deep], block_size=block)
    assert_channels_last_form(mx.nd.space_to_depth, [wide], block_size=block)


REFUSED = {
    "must name each axis once": lambda x: mx.nd.contrib.MoveChannels(x, axes=(0, 1, 1, 2)),
    "must have 3 axes": lambda x: mx.nd.contrib.MoveChannels(x, axes=(0, 2, 1)),
    "is too small for that": lambda x: mx.nd.pad(x, "reflect", (0,) * 7 + (4,), layout="NHWC"),
    "for batch and channels, must be 0": lambda x: mx.nd.pad(x, "edge", (1,) * 8, layout="NHWC"),
    "two entries for each axis": lambda x: mx.nd.pad(x, "edge", (0,) * 6, layout="NHWC"),
    "too small to crop": lambda x: mx.nd.Crop(
        x, h_w=(3, 3), offset=(1, 0), num_args=1, layout="NHWC"
    ),
    r"multiples of \(1, 1, 1, 4\)": lambda x: mx.nd.depth_to_space(x, 2, layout="NHWC"),
    r"multiples of \(1, 2, 2, 1\)": lambda x: mx.nd.space_to_depth(x, 2, layout="NHWC"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_errors_name_their_cause(message):
    with pytest.raises(mx.MXNetError, match=message):
        REFUSED[message](mx.nd.ones((2, 3, 4, 5)))


@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_a_split_and_its_gradient_where_one_part_is_not_read(grad_req):
    x, dy = mx.nd.array(noise((2, 3, 15))), noise((2, 3, 5), 1)
    x.attach_grad(grad_req)
    x.grad[:] = 1
    with mx.autograd.record():
        a, b, c = mx.nd.contrib.SplitChannels(x, num_outputs=3)
        y = a - 2 * c
    y.backward(mx.nd.array(dy))
    np.testing.assert_array_equal(mx.nd.concat(a, b, c, dim=2).asnumpy(), x.asnumpy())
    expected = np.concatenate([dy, 0 * dy, -2 * dy], 2) + np.float32(grad_req == "add")
    np.testing.assert_array_equal(x.grad.asnumpy(), expected)
    with pytest.raises(mx.MXNetError, match="num_outputs is 2, but must divide"):
        mx.nd.contrib.SplitChannels(x, num_outputs=2)
