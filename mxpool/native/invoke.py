"""A quicker way to call an operator on arrays. See bridge/invoke.cc.

MXNet's generated function encodes every keyword into a new C array on each call, which takes longer
than pooling a small array does. A program makes the same few calls over and over, so these keep
the C arrays.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from mxnet.base import _LIB, NDArrayHandle, _Null, c_str_array, check_call

from mxpool.core.parsing import memoized

from . import loader
from .protocol import Keywords, Results

#: The bridge's object for each of mxpool's operators, by name.
installed: dict[str, int] = {}


def handle_of(name: str) -> ctypes.c_void_p:
    """MXNet's operator of this name."""
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(name.encode(), ctypes.byref(handle)))
    return handle


def caller(name: str, registered: str, keywords: Mapping[str, Any]) -> Callable[..., Any]:
    """Calls an operator, which MXNet may have `registered` under an alias, with these keywords.

    The result takes a C array of the inputs' handles, their number, and the class of the outputs.
    It gives the output, or a list if there are several.
    """
    given = {key: str(value) for key, value in keywords.items() if value is not _Null}
    strings = c_str_array(list(given)), c_str_array(list(given.values()))
    invoke, byref = loader.bridge().mxpool_invoke, ctypes.byref
    encoded = byref(Keywords(handle_of(registered), installed[name], len(given), *strings))

    def call(handles: Any, inputs: int, array: Any) -> Any:
        results = Results()
        count = invoke(encoded, handles, inputs, byref(results))
        if count == 1:
            return array(NDArrayHandle(results.first))
        check_call(count < 0)
        return [array(NDArrayHandle(handle)) for handle in results.all[:count]]

    return call


def shortcut(
    generated: Callable[..., Any], name: str, registered: str, array: Any
) -> Callable[..., Any]:
    """`generated`, but quicker when it is given one `array` and keywords."""
    caller_with, byref = memoized(lambda keywords: caller(name, registered, keywords)), ctypes.byref

    @wraps(generated)
    def call(data: Any = None, *args: Any, name: Any = None, **keywords: Any) -> Any:
        if args or type(data) is not array or "out" in keywords:
            return generated(data, *args, **keywords)
        return caller_with(keywords)(byref(data.handle), 1, array)

    return call
