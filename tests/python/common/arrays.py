"""Making and comparing arrays of every dtype. Needs no MXNet."""

import numpy as np

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int8", "uint8", "int32")
LAYOUTS = ("NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC")
_EPSILON = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def shape_in(layout, batch, channels, spatial):
    spatial = spatial[-(len(layout) - 2) :]
    return (batch, *spatial, channels) if layout.endswith("C") else (batch, channels, *spatial)


def stored(values, dtype):
    """`values`, which must be exact in bfloat16 if that is the dtype."""
    if dtype != "bfloat16":
        return np.asarray(values).astype(dtype)
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return (bits >> 16).astype(np.uint16).view(BFLOAT16)


def numbers(array):
    """Any array, MXNet's included, as float64."""
    array = array.asnumpy() if hasattr(array, "asnumpy") else np.asarray(array)
    if array.dtype == BFLOAT16:
        array = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)


def sample(shape, dtype="float32", seed=0):
    """Values that every dtype holds exactly, with many ties."""
    whole = np.random.default_rng(seed).integers(0 if dtype == "uint8" else -24, 25, shape)
    return whole.astype(np.float64) if dtype in INTEGERS else whole / 4


def assert_close(actual, expected, dtype="float32"):
    actual, expected = numbers(actual), numbers(expected)
    assert actual.shape == expected.shape
    epsilon = _EPSILON.get(dtype, 0)
    ordinary = np.abs(expected[np.abs(expected) < 6e4])  # not the mark of an empty window
    np.testing.assert_allclose(actual, expected, epsilon, epsilon * ordinary.max(initial=0))
