"""`mx.nd.array` of a float32 NumPy array, in one call.

Stock's makes some thirty calls into the library, and waits for the engine's thread to be free.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import NDArrayHandle, check_call

from mxpool.core.parsing import INT_MAX

from . import loader

_CPU = mx.cpu().device_typeid


def copied(values: np.ndarray, device: int) -> Any:
    """A new NDArray on that CPU, of some float32 values in C order."""
    function = loader.bridge().mxpool_new_array
    lengths = struct.pack(f"{values.ndim}q", *values.shape)
    handle = NDArrayHandle()
    source = ctypes.c_void_p(values.__array_interface__["data"][0])
    check_call(function(source, lengths, values.ndim, ctypes.c_int(device), ctypes.byref(handle)))
    return mx.nd.NDArray(handle)


def array(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps what `mx.nd.array` calls for a dense array."""

    def call(source_array: Any, ctx: Any = None, dtype: Any = None) -> Any:
        if type(source_array) is np.ndarray and source_array.dtype == np.float32 and dtype is None:
            context = ctx or mx.context.current_context()
            is_plain = source_array.ndim and 0 < source_array.size < INT_MAX
            if is_plain and source_array.flags.c_contiguous and context.device_typeid == _CPU:
                return copied(source_array, context.device_id)
        return stock(source_array, ctx, dtype)

    return call
