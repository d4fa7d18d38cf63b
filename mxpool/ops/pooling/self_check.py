"""Compares a GPU's kernels with the reference, before MXNet's first call there uses them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from ctypes import c_void_p
from functools import cache

import numpy as np

from mxpool.backends import cuda
from mxpool.core.dtypes import dtype_of
from mxpool.core.errors import OperatorError
from mxpool.core.operator import Plan
from mxpool.core.routine import Pass, Routine
from mxpool.core.settings import GPU_BACKEND
from mxpool.jit.runner import Runner

from .cases import EACH_STRATEGY, Case
from .params import PoolingParams
from .plans import GpuPlan
from .problem import Problem

Arrays = Mapping[str, np.ndarray]


@cache
def require(number: int) -> None:
    """Once this has passed for a device, it costs nothing."""
    try:
        run(number)
    except Exception as error:  # CuPy, NVRTC and the driver each have their own
        raise OperatorError(
            f"mxpool's kernels failed their check on gpu({number}): {error}. Set "
            f"{GPU_BACKEND}=stock to run stock's pooling. `mxpool check` prints a report"
        ) from error


def run(number: int) -> None:
    for case in EACH_STRATEGY:
        for name, result in _results(case, number):
            if not (error := case.error(name, result)) <= case.tolerance:
                raise RuntimeError(f"{case}: the {name} differs from the reference by {error:.2g}")


def _results(case: Case, number: int) -> Iterator[tuple[str, np.ndarray]]:
    params, (x, dy) = PoolingParams.parse(case.params), case.inputs
    plan, gpu = GpuPlan(Problem(params, x.shape, dtype_of(x.dtype)), number), cuda.gpu(number)
    saved = {"workspace": np.zeros(dy.shape, params.argmax_dtype)} if params.argmax_dtype else {}
    for pass_ in (Pass.INFER, Pass.RECORD) if saved else (Pass.INFER,):
        y = np.full_like(dy, np.nan)
        _launch(gpu, plan, pass_, {"data": x}, {"output": y, **saved})
        yield "output", y
    dx = np.full_like(x, np.nan)
    _launch(gpu, plan, Pass.BACKWARD, {"dy": dy, **saved}, {"d_data": dx})
    yield "gradient", dx


def _launch(gpu: cuda.Gpu, plan: Plan, pass_: Pass, inputs: Arrays, outputs: Arrays) -> None:
    """Runs a pass on copies of the arrays in the GPU's memory, and copies the outputs back."""
    routine = Routine(list(inputs), list(outputs), pass_, plan.formats[0])
    (plan.backward if pass_.is_backward else plan.forward)(routine)
    runner, copies = Runner(routine), {}
    try:
        for name, array in {**inputs, **outputs}.items():
            copies[name] = gpu.upload(array.tobytes())
        read, written = ([copies[name] for name in names] for names in (inputs, outputs))
        runner.run(read, written, stream=gpu.stream.value or 0)
        for name, array in outputs.items():
            gpu.download(copies[name], array)
    finally:
        for address in copies.values():
            gpu.call("cuMemFree_v2", c_void_p(address))
