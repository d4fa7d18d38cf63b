"""The NumPy interface, and through it the kernels. `test_isa` runs this file at other widths."""

import ctypes
import mmap

import numpy as np
import pytest
from arrays import FLOATS, INTEGERS, assert_close, numbers, sample, stored
from hypothesis import given
from reference import Reference
from strategies import problems, seeded

from mxpool import ops
from mxpool.ops import threads
from mxpool.ops.backends import Choice
from mxpool.ops.dtypes import dtype_of
from mxpool.ops.launch import Call
from mxpool.ops.params import Params
from mxpool.ops.plan import Pass, Plan


def fenced(array, at_end):
    """A copy that touches an inaccessible page at one end, with another past the other end."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + size):
        fence = ctypes.c_void_p(pages.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes if at_end else 0)
    copy = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def check_between_fences(problem):
    """Every pass. A read or a write outside a buffer ends the process."""
    dtype, at_end, add = problem.dtype, problem.seed % 4 > 0, problem.seed % 5 == 0
    values, params = problem.data(), Params.parse(problem.params)
    reference, plan = (
        Reference(values, problem.params, dtype),
        Plan(params, problem.shape, dtype_of(dtype)),
    )
    saved = {
        "x": fenced(stored(values, dtype), at_end),
        "argmax": fenced(np.zeros(plan.output_shape, params.argmax_dtype or "uint8"), at_end),
    }

    def run(pass_, source, shape, add=False):
        source, result = fenced(source, at_end), fenced(stored(np.ones(shape), dtype), at_end)
        arrays = {**saved, "source": source, "result": result}
        launches = Choice(plan).launches(pass_, plan.layout.inner(plan.shape))
        call = Call(add=add, **{name: array.ctypes.data for name, array in arrays.items()})
        threads.run(launches[-1 if add else 0], call)
        return result

    for pass_ in (Pass.INFER,) if dtype in INTEGERS else (Pass.INFER, Pass.TRAIN):
        saved["y"] = run(pass_, saved["x"], plan.output_shape)
        assert_close(saved["y"], reference.y, dtype)
    if params.return_indices:
        np.testing.assert_array_equal(saved["argmax"], reference.indices)
    if dtype in FLOATS:
        dy = sample(plan.output_shape, seed=1)
        dx = run(Pass.BACKWARD, stored(dy, dtype), plan.shape, add)
        assert_close(dx, reference.gradient(dy) + add, dtype)


@seeded(1000)
@given(problems(["float32"]))
def test_float32_matches_the_reference(problem):
    check_between_fences(problem)


@seeded(400)
@given(problems(["float64", "float16", "bfloat16", *INTEGERS], ["max", "avg"]))
def test_other_dtypes_match_the_reference(problem):
    check_between_fences(problem)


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


@pytest.mark.parametrize("params", [{}, {"pool_type": "avg"}, {"pool_type": "lp", "p_value": 2}])
def test_public_functions(params):
    params = {"kernel": (3, 2), "stride": (2, 1), "layout": "NHWC", **params}
    values = sample((2, 9, 8, 5))
    reference = Reference(values, params)
    dy = sample(reference.y.shape, seed=1)
    x = np.asfortranarray(values, ">f4")  # neither C-ordered nor native
    y, pull_back = ops.pool_vjp(x, **params)
    assert_close(y, reference.y)
    assert_close(ops.pool(x, **params), reference.y)
    assert_close(pull_back(dy), reference.gradient(dy))
    assert_close(ops.pool_grad(x, dy, **params), reference.gradient(dy))


def test_bad_arrays_are_named():
    x = np.zeros((1, 1, 4), np.float32)
    with pytest.raises(ops.PoolingError, match="dtype int64"):
        ops.pool(x.astype(np.int64), kernel=2)
    with pytest.raises(ops.PoolingError, match=r"dy has shape \(1, 1, 4\)"):
        ops.pool_grad(x, x, kernel=2)
    with pytest.raises(ops.PoolingError, match="only floats have gradients"):
        ops.pool_grad(x.astype(np.int8), x, kernel=1)


def test_an_empty_batch_gives_an_empty_result():
    x = np.zeros((0, 3, 4), np.float32)
    assert ops.pool(x, kernel=2).shape == (0, 3, 3)
    assert ops.pool_grad(x, np.zeros((0, 3, 3)), kernel=2).shape == x.shape
