"""A quicker way from ``mx.nd.Pooling`` into the library. See bridge/invoke.cc.

MXNet's generated function encodes every keyword into a new C array on each call, which takes longer
than pooling a small array does. A program makes the same few calls over and over, so this one keeps
the arrays.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import Any

from mxnet.base import NDArrayHandle, _Null, c_str_array, check_call

from ..ops.spelling import memoized
from . import loader

_Outputs = NDArrayHandle * 2


class _Keywords(ctypes.Structure):
    _fields_ = (
        ("registered", ctypes.c_void_p),  # MXNet's operator
        ("op", ctypes.c_void_p),  # the bridge's
        ("count", ctypes.c_int),
        ("keys", ctypes.POINTER(ctypes.c_char_p)),
        ("values", ctypes.POINTER(ctypes.c_char_p)),
    )


def shortcut(
    generated: Callable[..., Any], registered: ctypes.c_void_p, op: int, array: Any
) -> Callable[..., Any]:
    """`generated`, but quicker when it is given one `array` and keywords."""
    invoke = loader.bridge().mxpool_invoke

    @memoized
    def encoded(**keywords: Any) -> Any:
        given = {key: str(value) for key, value in keywords.items() if value is not _Null}
        strings = c_str_array(list(given)), c_str_array(list(given.values()))
        return ctypes.byref(_Keywords(registered, op, len(given), *strings))

    @wraps(generated)
    def call(data: Any = None, *args: Any, name: Any = None, **keywords: Any) -> Any:
        if args or type(data) is not array or "out" in keywords:
            return generated(data, *args, **keywords)
        outputs = _Outputs()
        count = invoke(encoded(keywords), data.handle, outputs)
        if count == 1:
            return array(NDArrayHandle(outputs[0]))
        check_call(count < 0)
        return [array(NDArrayHandle(handle)) for handle in outputs]

    return call
