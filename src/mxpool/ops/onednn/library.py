"""oneDNN 3, from the ``onednn-cpu-gomp`` package. The copy inside MXNet exports no C API."""

from __future__ import annotations

import ctypes
from functools import cache
from importlib import metadata

# From dnnl_types.h.
CPU = 1
IN_ORDER = 1
F32 = 3
FORWARD_TRAINING, FORWARD_INFERENCE = 64, 96
AVG_INCLUDE_PADDING, AVG_EXCLUDE_PADDING = 0x2FF, 0x3FF
ARG_SRC, ARG_DST, ARG_DIFF_SRC, ARG_DIFF_DST = 1, 17, 129, 145


@cache
def _library() -> ctypes.CDLL:
    files = metadata.files("onednn-cpu-gomp") or ()
    path = next(file for file in files if file.name == "libdnnl.so.3").locate()
    return ctypes.CDLL(str(path), ctypes.RTLD_LOCAL)  # MXNet's copy has symbols of the same names


def function(name: str) -> int:
    """The address of ``dnnl_<name>``."""
    return ctypes.cast(_library()[f"dnnl_{name}"], ctypes.c_void_p).value or 0


@cache
def engine() -> int:
    handle = ctypes.c_void_p()
    if status := _library().dnnl_engine_create(ctypes.byref(handle), CPU, ctypes.c_size_t(0)):
        raise RuntimeError(f"oneDNN could not create a CPU engine (status {status})")
    return handle.value or 0


def version() -> str:
    query = _library().dnnl_version
    query.restype = ctypes.POINTER(ctypes.c_int)
    return ".".join(map(str, query()[:3]))
