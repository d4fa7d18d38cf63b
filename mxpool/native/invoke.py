"""A quicker way from an operator's function in ``mx.nd`` into the library. See bridge/invoke.cc.

MXNet's generated function encodes every keyword into a new C array on each call, which takes longer
than pooling a small array does. A program makes the same few calls over and over, so this one keeps
the arrays.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from mxnet.base import NDArrayHandle, _Null, c_str_array, check_call

from mxpool.core.parsing import memoized

from . import loader
from .protocol import Keywords, Results


def shortcut(
    generated: Callable[..., Any], registered: ctypes.c_void_p, op: int, array: Any
) -> Callable[..., Any]:
    """`generated`, but quicker when it is given one `array` and keywords."""
    invoke, byref = loader.bridge().mxpool_invoke, ctypes.byref

    @memoized
    def encoded(keywords: Mapping[str, Any]) -> Any:
        given = {key: str(value) for key, value in keywords.items() if value is not _Null}
        strings = c_str_array(list(given)), c_str_array(list(given.values()))
        return byref(Keywords(registered, op, len(given), *strings))

    @wraps(generated)
    def call(data: Any = None, *args: Any, name: Any = None, **keywords: Any) -> Any:
        if args or type(data) is not array or "out" in keywords:
            return generated(data, *args, **keywords)
        results = Results()
        count = invoke(encoded(keywords), data.handle, byref(results))
        if count == 1:
            return array(NDArrayHandle(results.first))
        check_call(count < 0)
        return [array(NDArrayHandle(handle)) for handle in results.all[:count]]

    return call
