"""Whether the CUDA kernels can be compiled here, by NVRTC through CuPy.

CuPy is not asked, because it would start the CUDA driver. The answer is needed whenever a pooling's
gradient is built, even for the CPU, and a process that has started the driver cannot fork workers
that use a GPU.
"""

from __future__ import annotations

import ctypes
import runpy
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from mxpool.core.settings import GPU_BACKEND, gpus_keep_stock

_OLDEST_CUPY = 13
#: Those that CuPy 13 loads. Every NVRTC from 11.2 to 11.8 has the first name.
_LIBRARIES = ("libnvrtc.so.11.2", "libnvrtc.so.12", "libnvrtc.so.13")


def cupy_version() -> str | None:
    if not (spec := find_spec("cupy")) or not spec.origin:
        return None
    return str(runpy.run_path(str(Path(spec.origin).with_name("_version.py")))["__version__"])


def version() -> str | None:
    """NVRTC's, if the loader finds one that is recent enough."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    for name in _LIBRARIES:
        with suppress(OSError):
            ctypes.CDLL(name).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
            return f"{major.value}.{minor.value}"
    return None


def is_wanted() -> bool:
    """Whether the user has asked for the kernels, by installing CuPy and not turning them off."""
    return not gpus_keep_stock() and find_spec("cupy") is not None


@cache
def obstacle() -> str | None:
    """Why MXNet's GPUs run stock's code and not mxpool's kernels. The first answer holds."""
    if gpus_keep_stock():
        return f"{GPU_BACKEND} is stock"
    if not (cupy := cupy_version()):
        return "CuPy is not installed (with CUDA 11.2 to 11.8, pip install cupy-cuda11x)"
    if int(cupy.partition(".")[0]) < _OLDEST_CUPY:
        return f"CuPy {cupy} is older than {_OLDEST_CUPY}"
    return None if version() else "no NVRTC of CUDA 11.2 or later is on the library path"
