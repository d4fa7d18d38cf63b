"""A quicker way from ``mx.nd.Pooling`` into the library.

MXNet's generated function encodes every keyword into a new C array on each call, which takes longer
than pooling a small array does. A program makes the same few calls over and over, so this one keeps
the arrays.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import Any

import mxnet as mx
from mxnet.base import NDArrayHandle, _Null, c_str_array, check_call

from ..ops.spelling import memoized

_invoke = mx.base._LIB.MXImperativeInvoke
_Outputs = ctypes.POINTER(NDArrayHandle)


@memoized
def _encoded(**keywords: Any) -> tuple[Any, ...]:
    given = {key: str(value) for key, value in keywords.items() if value is not _Null}
    return len(given), c_str_array(list(given)), c_str_array(list(given.values()))


def shortcut(generated: Callable[..., Any], operator: ctypes.c_void_p, array: Any) -> Any:
    """`generated`, but quicker when it is given one `array` and keywords."""
    byref = ctypes.byref

    @wraps(generated)
    def call(data: Any = None, *args: Any, name: Any = None, **keywords: Any) -> Any:
        if args or type(data) is not array or "out" in keywords:
            return generated(data, *args, **keywords)
        attributes = _encoded(keywords)
        count, outputs = ctypes.c_int(), _Outputs()
        if status := _invoke(
            operator, 1, byref(data.handle), byref(count), byref(outputs), *attributes
        ):
            check_call(status)
        if count.value == 1:
            return array(NDArrayHandle(outputs[0]))
        return [array(NDArrayHandle(outputs[index])) for index in range(count.value)]

    return call
