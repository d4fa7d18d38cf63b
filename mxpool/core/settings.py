"""What the environment asks of the operators."""

from __future__ import annotations

import os

from .errors import OperatorError

BACKENDS = ("numba", "onednn")
GPU_BACKEND = "MXPOOL_GPU_BACKEND"


def preference() -> str | None:
    """The backend that ``MXPOOL_BACKEND`` names."""
    name = os.environ.get("MXPOOL_BACKEND") or None
    if name not in (None, *BACKENDS):
        raise OperatorError(f"MXPOOL_BACKEND is {name!r}, but must be numba, onednn or unset")
    return name


def gpus_keep_stock() -> bool:
    """Whether MXNet's GPUs are to run stock's code, even where mxpool's kernels could."""
    name = os.environ.get(GPU_BACKEND) or None
    if name not in (None, "stock"):
        raise OperatorError(f"{GPU_BACKEND} is {name!r}, but must be stock or unset")
    return name == "stock"


def plan_cache_bytes() -> int:
    """How much memory the remembered plans may hold."""
    given = os.environ.get("MXPOOL_PLAN_CACHE_MB") or "384"
    if not given.isdecimal():
        raise OperatorError(f"MXPOOL_PLAN_CACHE_MB is {given!r}, but must be a whole number")
    return int(given) << 20
