"""The switch that runs an unedited program channels-last inside."""

from __future__ import annotations

import importlib
import os
from typing import Any

from .core.processors import physical_cores
from .graph import acceleration
from .graph.acceleration import Outcome
from .graph.layout.options import compute_dtype
from .native import loader


def accelerate(enable: bool = True, *, dtype: Any = "float32") -> None:
    """Runs the graphs that MXNet compiles for the CPU from now on channels-last and fused inside.

    Their inputs, outputs, parameters and saved files stay stock's. Unless the environment sets the
    number of threads, operators get one for each physical core, and keep that when disabled.

    With ``dtype="bfloat16"`` convolutions compute in that, where the processor makes it quicker.
    """
    acceleration.dtype = compute_dtype(dtype) if enable else "float32"
    acceleration.enabled = enable
    if not enable:
        return
    # Numba and the kernels are slow to import, and a server's first request should not wait.
    for family in ("convolution", "movement", "pooling", "subgraph"):
        importlib.import_module(f"mxpool.ops.{family}.plans")
    if not any(map(os.environ.get, ("OMP_NUM_THREADS", "MXNET_OMP_MAX_THREADS"))):
        loader.bridge().mxpool_set_threads(physical_cores())


class AccelerationReport(list[Outcome]):
    def __str__(self) -> str:
        return (
            "\n".join(map(str, self)) or "no graph with a channels-first convolution was compiled"
        )


def acceleration_report() -> AccelerationReport:
    """What became of each graph with a convolution since `accelerate()`, and why."""
    return AccelerationReport(acceleration.outcomes)
