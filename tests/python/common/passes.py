"""Runs every pass of a problem as a routine, and compares it with the reference."""

import ctypes
import mmap

import numpy as np
from arrays import FLOATS, INTEGERS, assert_close, sample, stored
from reference import Reference

from mxpool.core.routine import Pass
from mxpool.jit.runner import Runner
from mxpool.ops.pooling.params import PoolingParams
from mxpool.ops.registry import OPERATORS
from mxpool.ops.use import Use


class Fenced:
    """The CPU backends, where a read or a write outside a buffer ends the process."""

    checks_tangents, gpu = False, None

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

    def run(self, use, pass_, buffers, add):
        addresses = {name: self.address(buffer) for name, buffer in buffers.items()}
        aligned = use.gpu is not None and not any(each % 16 for each in addresses.values())
        routine = use.routine(pass_, use.plan.formats[0] if aligned else 0, may_add=add)
        arrays = (
            [addresses[name] for name in names] for names in (routine.inputs, routine.outputs)
        )
        Runner(routine, add).run(*arrays)

    def address(self, buffer):
        return buffer.ctypes.data


def use_of(problem, gpu=None):
    operator, params = OPERATORS["Pooling"], PoolingParams.parse(problem.params)
    return Use.of(
        operator, params, operator.signature(params), [problem.shape], [problem.dtype], gpu
    )


def passes_of(problem, tangent):
    if problem.dtype in INTEGERS:
        return [Pass.INFER]
    has_own_tangent = tangent and problem.params["pool_type"] == "max"
    return [Pass.INFER, Pass.RECORD, Pass.BACKWARD, *[Pass.TANGENT] * has_own_tangent]


def check_passes(problem, device):
    """The seed also decides where the buffers lie, and whether the gradients are added."""
    dtype, at_end, add = problem.dtype, problem.seed % 4 > 0, problem.seed % 5 == 0
    values, use = problem.data(), use_of(problem, device.gpu)
    reference, passes = (
        Reference(values, problem.params, dtype),
        passes_of(problem, device.checks_tangents),
    )
    shape, output_shape = use.shapes["data"], use.shapes["output"]
    argmax = device.put(np.zeros(output_shape, use.params.argmax_dtype or "uint8"), at_end)
    saved = {"data": device.put(stored(values, dtype), at_end)}
    saved |= dict.fromkeys(("indices", "workspace"), argmax)

    def run(pass_, source, result, result_shape, add=False):
        buffers = {name: device.put(stored(array, dtype), at_end) for name, array in source.items()}
        buffers[result] = device.put(stored(np.ones(result_shape), dtype), at_end)
        device.run(use, pass_, saved | buffers, add)
        return buffers[result]

    for pass_ in passes[:2]:
        saved["output"] = run(pass_, {}, "output", output_shape)
        assert_close(device.get(saved["output"]), reference.y, dtype)
    if use.params.return_indices:
        np.testing.assert_array_equal(device.get(argmax), reference.indices)
    if dtype in FLOATS:
        dy = sample(output_shape, seed=1)
        dx = device.get(run(Pass.BACKWARD, {"dy": dy}, "d_data", shape, add))
        assert_close(dx, reference.gradient(dy) + add, dtype)
    if Pass.TANGENT in passes:
        ddx = sample(shape, seed=2)
        ddy = device.get(run(Pass.TANGENT, {"d_data": ddx}, "dy", output_shape, add))
        assert_close(ddy, reference.tangent(ddx) + add, dtype)
