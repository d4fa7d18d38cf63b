"""How random models keep values clear of the corners of ReLUs and maxima."""

import mxnet as mx
import numpy as np

#: How near a corner, as a share of a tensor's largest value, float32 could take the other side.
MARGIN = 2e-5


class NearCorner(Exception):
    """A gradient depends on rounding, so these values cannot tell right from wrong."""


def _avoid(x, gaps):
    """A gap of exactly 0, as a ReLU leaves, is the same in any precision."""
    if ((gaps > 0) & (gaps < MARGIN * max(np.abs(x).max(), 1))).any():
        raise NearCorner


def is_reference(x):
    return isinstance(x, mx.nd.NDArray) and x.dtype == np.float64


def cornered(x, *corners):
    if is_reference(x):
        values = x.asnumpy()
        for corner in corners:
            _avoid(values, np.abs(values - corner))
    return x


def contested(x, windows):
    """For a maximum over the last axis of `windows(values)`. Only zeros may tie."""
    if is_reference(x):
        values = x.asnumpy()
        ranked = np.sort(windows(values))
        if ranked.shape[-1] > 1:
            gaps = ranked[..., -1] - ranked[..., -2]
            _avoid(values, gaps + 1e-30 * (ranked[..., -1] != 0))
    return x


def shielded(x, tensors):
    """For those of stock's operators that get ``grad_req="add"`` wrong on a variable."""
    return x * 1 if any(x is tensors.get(name) for name in ("data", "data0", "data1")) else x
