"""Runs every pass of a problem as a backend's launch, and compares it with the reference."""

import ctypes
import mmap

import numpy as np
from arrays import FLOATS, INTEGERS, assert_close, sample, stored
from reference import Reference

from mxpool.ops import threads
from mxpool.ops.backends import Choice
from mxpool.ops.dtypes import dtype_of
from mxpool.ops.launch import Call
from mxpool.ops.params import Params
from mxpool.ops.plan import Pass, Plan


class Fenced:
    """The CPU backends, where a read or a write outside a buffer ends the process."""

    checks_tangents = False

    def put(self, array, at_end):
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

    def get(self, buffer):
        return buffer

    def run(self, plan, pass_, buffers, add):
        launches = Choice(plan).launches(pass_, plan.layout.inner(plan.shape))
        call = Call(add=add, **{name: array.ctypes.data for name, array in buffers.items()})
        threads.run(launches[-1 if add else 0], call)


def plan_of(problem):
    return Plan(Params.parse(problem.params), problem.shape, dtype_of(problem.dtype))


def passes_of(problem, tangent):
    if problem.dtype in INTEGERS:
        return [Pass.INFER]
    has_own_tangent = tangent and problem.params["pool_type"] == "max"
    return [Pass.INFER, Pass.TRAIN, Pass.BACKWARD, *[Pass.TANGENT] * has_own_tangent]


def check_passes(problem, device):
    """The seed also decides where the buffers lie, and whether the gradient is added."""
    dtype, at_end, add = problem.dtype, problem.seed % 4 > 0, problem.seed % 5 == 0
    values, plan = problem.data(), plan_of(problem)
    reference, passes = (
        Reference(values, problem.params, dtype),
        passes_of(problem, device.checks_tangents),
    )
    saved = {
        "x": device.put(stored(values, dtype), at_end),
        "argmax": device.put(
            np.zeros(plan.output_shape, plan.params.argmax_dtype or "uint8"), at_end
        ),
    }

    def run(pass_, source, shape, add=False):
        source, result = (
            device.put(stored(each, dtype), at_end) for each in (source, np.ones(shape))
        )
        device.run(plan, pass_, {**saved, "source": source, "result": result}, add)
        return result

    for pass_ in passes[:2]:
        saved["y"] = run(pass_, values, plan.output_shape)
        assert_close(device.get(saved["y"]), reference.y, dtype)
    if plan.params.return_indices:
        np.testing.assert_array_equal(device.get(saved["argmax"]), reference.indices)
    if dtype in FLOATS:
        dy = sample(plan.output_shape, seed=1)
        dx = device.get(run(Pass.BACKWARD, dy, plan.shape, add))
        assert_close(dx, reference.gradient(dy) + add, dtype)
    if Pass.TANGENT in passes:
        ddx = sample(plan.shape, seed=2)
        ddy = device.get(run(Pass.TANGENT, ddx, plan.output_shape))
        assert_close(ddy, reference.tangent(ddx), dtype)
