"""Puts mxpool's operators into a running MXNet."""

from __future__ import annotations

import ctypes
import gc
import sys
from typing import Any

import mxnet as mx

from . import answers, loader
from .operator import Operator


def install(mxnet_was_in_use: bool) -> None:
    bridge = loader.bridge()
    if mxnet_was_in_use:
        mx.nd.waitall()  # the engine reads the tables that are about to change
        _forget_compiled_graphs()
    mx.base.register_error("KeyboardInterrupt", KeyboardInterrupt)
    for operator in answers.OPERATORS.values():
        words = [word.encode() for entry in operator.inputs + operator.parameters for word in entry]
        bridge.mxpool_install(
            answers.oracle,
            operator.name.encode(),
            operator.backward_name.encode(),
            operator.doc.encode(),
            len(operator.inputs),
            (ctypes.c_char_p * (len(words) + 1))(*words),
        )
        _refresh_functions(operator)


def _forget_compiled_graphs() -> None:
    """Make hybridized blocks compile again. Their graphs hold stock's gradient nodes."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), mx.gluon.HybridBlock):
            candidate._cached_op = None


def _refresh_functions(operator: Operator) -> None:
    """Give MXNet's generated functions the new signature and documentation."""
    short = operator.name.removeprefix("_contrib_")
    for kind, make in (
        ("ndarray", mx.nd.register._make_ndarray_function),
        ("symbol", mx.sym.register._make_symbol_function),
    ):
        if short == operator.name:
            places = [(f"{kind}.op", operator.name, short)]
        else:
            places = [
                (module, operator.name, short) for module in (f"{kind}.contrib", f"contrib.{kind}")
            ]
        if operator.name == "Pooling":
            places.append((f"{kind}.numpy_extension._op", "_npx_pooling", "pooling"))
            if kind == "ndarray":
                places.append(("numpy_extension._op", "_npx_pooling", "pooling"))
        for module, registered, name in places:
            handle = ctypes.c_void_p()
            mx.base.check_call(
                mx.base._LIB.NNGetOpHandle(registered.encode(), ctypes.byref(handle))
            )
            fresh = make(handle, registered, name)
            _update(vars(sys.modules[f"mxnet.{module}"]).setdefault(name, fresh), fresh)


def _update(function: Any, fresh: Any) -> None:
    """In place, because the function has many names. AMP's wrappers pass any keyword on already."""
    if function.__closure__ is None:
        function.__code__, function.__defaults__ = fresh.__code__, fresh.__defaults__
    function.__doc__ = fresh.__doc__
