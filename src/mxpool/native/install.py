"""Puts mxpool's operators into a running MXNet."""

from __future__ import annotations

import ctypes
import gc
import sys

import mxnet as mx

from . import answers, invoke, loader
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
    for kind, make in (
        ("ndarray", mx.nd.register._make_ndarray_function),
        ("symbol", mx.sym.register._make_symbol_function),
    ):
        for registered, name, modules in _exports(operator.name, kind):
            handle = ctypes.c_void_p()
            mx.base.check_call(
                mx.base._LIB.NNGetOpHandle(registered.encode(), ctypes.byref(handle))
            )
            function = make(handle, registered, name)
            if kind == "ndarray" and len(operator.inputs) == 1:
                array = mx.np.ndarray if registered.startswith("_npx_") else mx.nd.NDArray
                function = invoke.shortcut(function, handle, array)
            for module in (sys.modules[f"mxnet.{each}"] for each in modules):
                # A closure is AMP's wrapper. It has to stay, and passes any keyword on.
                if getattr(getattr(module, name, None), "__closure__", None) is None:
                    setattr(module, name, function)


def _exports(registered: str, kind: str) -> list[tuple[str, str, list[str]]]:
    """An operator's names in the registry and in Python, and the modules that have the function."""
    if registered.startswith("_contrib_"):
        name = registered.removeprefix("_contrib_")
        return [(registered, name, [f"{kind}.contrib", f"contrib.{kind}"])]
    extensions = [f"{kind}.numpy_extension", *["numpy_extension"] * (kind == "ndarray")]
    return [
        (registered, registered, [kind, f"{kind}.op"]),
        (
            f"_npx_{registered.lower()}",
            registered.lower(),
            [*extensions, *(f"{each}._op" for each in extensions)],
        ),
    ]
