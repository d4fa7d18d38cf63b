"""oneDNN 3, from the ``onednn-cpu-gomp`` package. The copy inside MXNet exports no C API."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from importlib import metadata
from typing import Any

from mxpool.core.errors import OperatorError

_PACKAGE, _RELEASE, _FILE = "onednn-cpu-gomp", "2023.2.0", "libdnnl.so.3"

# From dnnl_types.h.
CPU = 1
IN_ORDER = 1
BF16, F32 = 2, 3
FORWARD_TRAINING, FORWARD_INFERENCE = 64, 96
AVG_INCLUDE_PADDING, AVG_EXCLUDE_PADDING = 0x2FF, 0x3FF
CONVOLUTION_DIRECT, DECONVOLUTION_DIRECT = 1, 10
ELTWISE_RELU, BINARY_ADD = 0x20, 0x1FFF0
ARG_SRC, ARG_DST, ARG_DIFF_SRC, ARG_DIFF_DST = 1, 17, 129, 145
ARG_WEIGHTS, ARG_BIAS, ARG_DIFF_WEIGHTS = 33, 41, 161
ARG_SCRATCHPAD, ARG_SOURCE_SCALES, ARG_FIRST_POST_OP_SOURCE = 80, 4096 | 1, 32768 | 2
ANY_FORMAT = 1
USER_SCRATCHPAD = 1
QUERY_IMPLEMENTATION, QUERY_ARGUMENT = 8, 255
UNIMPLEMENTED = 3


@cache
def _library() -> ctypes.CDLL:
    """From the first installed copy of the package that has it."""
    files = (file for each in metadata.distributions(name=_PACKAGE) for file in each.files or ())
    paths = (str(file.locate()) for file in files if file.name == _FILE)
    if not (path := next(filter(os.path.exists, paths), None)):
        raise OperatorError(
            f"oneDNN's {_FILE} is missing: {_PACKAGE} is not installed, or `pip install --target` "
            f"left the library out. Run `pip install --ignore-installed --no-deps {_PACKAGE}=="
            f"{_RELEASE}` without --target"
        )
    return ctypes.CDLL(path, ctypes.RTLD_LOCAL)  # MXNet's copy has symbols of the same names


@cache
def bound(name: str) -> Any:
    """``dnnl_<name>``, to call from Python."""
    target = _library()[f"dnnl_{name}"]
    target.restype = ctypes.c_int64 if name.endswith(("_md", "_size")) else ctypes.c_int
    return target


def call(name: str, *arguments: Any) -> int:
    """Call ``dnnl_<name>`` now. An int is passed as 64 bits, and a tuple as an array of such."""
    status: int = bound(name)(*map(_as_c, arguments))
    return status


def _as_c(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return (ctypes.c_int64 * len(argument))(*argument)
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    return ctypes.c_float(argument) if isinstance(argument, float) else argument


@cache
def function(name: str) -> int:
    """The address of ``dnnl_<name>``."""
    return ctypes.cast(bound(name), ctypes.c_void_p).value or 0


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
