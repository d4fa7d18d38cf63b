"""Compares a GPU's kernels with the CPU's, on inputs that take each way through memory."""

from __future__ import annotations

from ctypes import c_void_p
from typing import Any

import numpy as np

from .. import threads
from ..arrays import pool
from ..devices import Kept
from ..dtypes import dtype_of
from ..launch import Call
from ..params import Params
from ..plan import Pass, Plan
from . import device
from .schedule import Schedule
from .view import View

_SHAPE = (2, 11, 13, 8)
_CASES: tuple[dict[str, Any], ...] = (
    {"pool_type": "avg", "kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)},  # staged patches
    {"pool_type": "avg", "output_size": (1, 2), "layout": "NHWC"},  # teams, vectors and tables
)


def run(number: int) -> None:
    x = np.random.default_rng(0).standard_normal(_SHAPE, np.float32)
    for params in _CASES:
        actual = _pool_on(device.gpu(number), x, params)
        if not np.allclose(actual, pool(x, **params), rtol=1e-5, atol=1e-5):
            raise RuntimeError(f"the result for {params} differs from the CPU's")


def _pool_on(gpu: device.Gpu, x: np.ndarray, params: dict[str, Any]) -> np.ndarray:
    plan = Plan(Params.parse(params), x.shape, dtype_of(x.dtype))
    kept = Kept(Schedule(View(plan, Pass.INFER, aligned=True)).launch(gpu))
    y = np.full(plan.output_shape, np.nan, x.dtype)
    memory = gpu.upload(x.tobytes() + y.tobytes())
    try:
        threads.run(kept.launch, Call(source=memory, result=memory + x.nbytes, stream=gpu.stream))
        gpu.download(memory + x.nbytes, y)
    finally:
        gpu.call("cuMemFree_v2", c_void_p(memory))
    return y
