"""Puts mxpool's operators into a running MXNet."""

from __future__ import annotations

import ctypes
import gc
import sys

import mxnet as mx

from ..ops.fields import documented
from . import answers, invoke, loader, thread_pool
from .layers import LAYERS


def install(mxnet_was_in_use: bool) -> None:
    bridge = loader.bridge()
    if mxnet_was_in_use:
        mx.nd.waitall()  # the engine reads the tables that are about to change
        _forget_compiled_graphs()
    mx.base.register_error("InterruptedError", answers.interruption)
    mx.base._LIB.MXNDArrayToDLPack = bridge.mxpool_to_dlpack
    thread_pool.install()
    bridge.mxpool_install.restype = ctypes.c_void_p
    for operator in answers.OPERATORS.values():
        installed = bridge.mxpool_install(
            answers.oracle,
            operator.name.encode(),
            operator.backward_name.encode(),
            operator.doc.encode(),
            len(operator.inputs),
            _strings(*operator.inputs, *operator.parameters),
        )
        _refresh_functions(operator.name, installed if len(operator.inputs) == 1 else None)
    for layer in LAYERS.values():
        arguments = _strings(*layer.inputs, *documented(layer.params))
        name, doc = layer.name.encode(), layer.doc.encode()
        bridge.mxpool_install_layer(name, doc, arguments, _strings(layer.takes_over))
        if not layer.takes_over:
            _refresh_functions(layer.name)
    if not bridge.mxpool_guard_stock_passes():
        raise ImportError("mxpool could not keep MXNet's fusion pass off channels-last graphs")


def _strings(*groups: tuple[str, ...]) -> ctypes.Array[ctypes.c_char_p]:
    """One null-terminated array."""
    words = [word.encode() for group in groups for word in group]
    return (ctypes.c_char_p * (len(words) + 1))(*words)


def _forget_compiled_graphs() -> None:
    """Make hybridized blocks compile again. Their graphs hold stock's gradient nodes."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), mx.gluon.HybridBlock):
            candidate._cached_op = None


def _refresh_functions(operator: str, shortcut_to: int | None = None) -> None:
    """Give MXNet's generated functions the new signature and documentation."""
    for kind, make in (
        ("ndarray", mx.nd.register._make_ndarray_function),
        ("symbol", mx.sym.register._make_symbol_function),
    ):
        for registered, name, modules in _exports(operator, kind):
            handle = ctypes.c_void_p()
            mx.base.check_call(
                mx.base._LIB.NNGetOpHandle(registered.encode(), ctypes.byref(handle))
            )
            function = make(handle, registered, name)
            if kind == "ndarray" and shortcut_to:
                array = mx.np.ndarray if registered.startswith("_npx_") else mx.nd.NDArray
                function = invoke.shortcut(function, handle, shortcut_to, array)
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
