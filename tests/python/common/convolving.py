"""Channels-last convolution in float64, tap by tap, and a check of the operators against it."""

import itertools
from pathlib import Path

import mxnet as mx
import numpy as np
from arrays import assert_close, sample
from driving import attach_ones, ndarray

HAS_BFLOAT16 = "avx512bw" in Path("/proc/cpuinfo").read_text()
LAST = {1: "NWC", 2: "NHWC", 3: "NDHWC"}
FIRST_WEIGHTS = {1: "OIW", 2: "OIHW", 3: "OIDHW"}


class Taps:
    """The linear map from a `wide` array to a `narrow` one, which a deconvolution reverses."""

    def __init__(self, params, wide, narrow):
        rank = len(params["kernel"])
        stride, dilate = (params.get(name, (1,) * rank) for name in ("stride", "dilate"))
        pad = params.get("pad", (0,) * rank)
        self.wide, self.groups = wide, params.get("num_group", 1)
        self.padding = [(0, 0), *((p, p) for p in pad), (0, 0)]
        self.inside = (slice(None), *(slice(p, p + n) for p, n in zip(pad, wide[1:], strict=False)))
        self.places = {}
        for tap in itertools.product(*map(range, params["kernel"])):
            axes = zip(tap, dilate, stride, narrow[1:-1], strict=True)
            rows = (slice(t * d, t * d + s * (n - 1) + 1, s) for t, d, s, n in axes)
            self.places[(..., *tap)] = (slice(None), *rows)

    def _split(self, array, axis=-1):
        return np.stack(np.split(array, self.groups, axis))

    def narrowed(self, x, weight):
        x, weight = np.pad(x, self.padding), self._split(weight, 0)
        terms = (
            np.einsum("g...i,goi->g...o", self._split(x[place]), weight[tap])
            for tap, place in self.places.items()
        )
        return np.concatenate(sum(terms), -1)

    def widened(self, y, weight):
        x, weight = np.pad(np.zeros(self.wide), self.padding), self._split(weight, 0)
        for tap, place in self.places.items():
            term = np.einsum("g...o,goi->g...i", self._split(y), weight[tap])
            x[place] += np.concatenate(term, -1)
        return x[self.inside]

    def weight_gradient(self, x, y, shape):
        x, result = np.pad(x, self.padding), np.zeros(shape)
        for tap, place in self.places.items():
            a, b = (self._split(each.reshape(-1, each.shape[-1])) for each in (y, x[place]))
            result[tap] = np.concatenate(np.einsum("gno,gni->goi", a, b))
        return result


def check_convolution(op, shape, params, dtype="float32", requests=("write",) * 3):
    """`params` has no layout. The weight is channels-last unless `weight_layout` is given."""
    params = {"layout": LAST[len(shape) - 2], "no_bias": False, **params}
    outer, inner = params["num_filter"], shape[-1]
    if op == "Deconvolution":
        outer, inner = inner, outer
    weight_shape = (outer, inner // params.get("num_group", 1), *params["kernel"])
    x, weight, bias = (
        sample(shape),
        sample(weight_shape, seed=1),
        sample(params["num_filter"], seed=2),
    )

    def stored(array):
        return array if "weight_layout" in params else np.moveaxis(array, 1, -1)

    inputs = [ndarray(each, dtype) for each in (x, stored(weight), bias)][: 3 - params["no_bias"]]
    inferred = getattr(mx.nd, op)(*inputs, **params)
    for array, request in zip(inputs, requests, strict=False):
        attach_ones(array, request, dtype)
    with mx.autograd.record():
        y = getattr(mx.nd, op)(*inputs, **params)
    dy = sample(y.shape, seed=3)
    y.backward(ndarray(dy, dtype))

    if op == "Deconvolution":
        taps = Taps(params, y.shape, shape)
        expected, dx = taps.widened(x, weight), taps.narrowed(dy, weight)
        d_weight = taps.weight_gradient(dy, x, weight_shape)
    else:
        taps = Taps(params, shape, y.shape)
        expected, dx = taps.narrowed(x, weight), taps.widened(dy, weight)
        d_weight = taps.weight_gradient(x, dy, weight_shape)
    for result in (inferred, y):
        assert_close(result, expected + bias * (not params["no_bias"]), dtype)
    gradients = (dx, stored(d_weight), dy.reshape(-1, dy.shape[-1]).sum(0))
    for array, request, gradient in zip(inputs, requests, gradients, strict=False):
        if request != "null":
            assert_close(array.grad, gradient + (request == "add"), dtype)
    return y.shape
