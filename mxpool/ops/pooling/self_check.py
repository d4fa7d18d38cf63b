"""Compares a GPU's kernels with the CPU's, on inputs that cover each way of reading memory."""

from __future__ import annotations

from ctypes import c_void_p
from functools import cache
from typing import Any

import numpy as np

from mxpool.backends import cuda
from mxpool.core.dtypes import dtype_of
from mxpool.core.errors import OperatorError
from mxpool.core.operator import Plan
from mxpool.core.routine import Pass, Routine
from mxpool.jit.runner import Runner

from .params import PoolingParams
from .plans import CpuPlan, GpuPlan
from .problem import Problem

_SHAPE = (2, 11, 13, 8)
_CASES: tuple[dict[str, Any], ...] = (
    {"pool_type": "avg", "kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)},  # unrolled and staged
    {"pool_type": "avg", "output_size": (1, 2), "layout": "NHWC"},  # a table walk, by teams
)


@cache
def require(number: int) -> None:
    """Once this has passed for a device, it costs nothing."""
    try:
        run(number)
    except Exception as error:  # CuPy, NVRTC and the driver each have their own
        raise OperatorError(
            f"mxpool's kernels failed their check on gpu({number}): {error}. Mend CuPy's "
            "installation, or uninstall CuPy to run stock's pooling"
        ) from error


def run(number: int) -> None:
    gpu, x = cuda.gpu(number), np.random.default_rng(0).standard_normal(_SHAPE, np.float32)
    for params in _CASES:
        problem = Problem(PoolingParams.parse(params), x.shape, dtype_of(x.dtype))
        expected, actual = np.full((2, *problem.output_shape), np.nan, x.dtype)
        _runner(CpuPlan(problem), 0).run([x.ctypes.data], [expected.ctypes.data])
        plan = GpuPlan(problem, number)
        runner, memory = _runner(plan, plan.formats[0]), gpu.upload(x.tobytes() + actual.tobytes())
        try:
            runner.run([memory], [memory + x.nbytes], stream=gpu.stream.value or 0)
            gpu.download(memory + x.nbytes, actual)
        finally:
            gpu.call("cuMemFree_v2", c_void_p(memory))
        if not np.allclose(actual, expected, rtol=1e-5, atol=1e-5):
            raise RuntimeError(f"the result for {params} differs from the CPU's")


def _runner(plan: Plan, format_: int) -> Runner:
    routine = Routine(["data"], ["output"], Pass.INFER, format_)
    plan.forward(routine)
    return Runner(routine)
