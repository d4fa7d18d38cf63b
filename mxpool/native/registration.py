"""Puts mxpool's operators into a running MXNet."""

from __future__ import annotations

import ctypes
import gc
import sys
from typing import Any

import mxnet as mx

from mxpool.core.operator import Operator

from . import invoke, layouts, loader, planner

#: The operators that stock also has in ``mx.npx``.
_NPX_NAMES = {"Pooling": "pooling", "ROIPooling": "roi_pooling"}


def register(operator: Operator[Any]) -> None:
    """Add the operator, or take over stock's of that name."""
    arrays = [
        (name.removesuffix("[]"), "NDArray-or-Symbol" + "[]" * name.endswith("[]"), doc)
        for name, doc in operator.inputs.items()
    ]
    function = loader.bridge().mxpool_install
    function.restype = ctypes.c_void_p
    invoke.installed[operator.name] = function(
        planner.callback,
        operator.name.encode(),
        operator.doc.encode(),
        _strings(*arrays, *operator.params.documented()),
        _strings(operator.only_where),
        operator.stock_gradient.encode(),
    )
    if not operator.only_where:
        _refresh_functions(operator)


def _strings(*groups: tuple[str, ...]) -> ctypes.Array[ctypes.c_char_p]:
    """One null-terminated array."""
    words = [word.encode() for group in groups for word in group]
    return (ctypes.c_char_p * (len(words) + 1))(*words)


def forget_compiled_graphs() -> None:
    """Make hybridized blocks compile again. Their graphs hold stock's gradient nodes."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), mx.gluon.HybridBlock):
            candidate._cached_op = None


def _refresh_functions(operator: Operator[Any]) -> None:
    """Give MXNet's generated functions the new signature and documentation."""
    for kind, make in (
        ("ndarray", mx.nd.register._make_ndarray_function),
        ("symbol", mx.sym.register._make_symbol_function),
    ):
        for registered, name, modules in _exports(operator.name, kind):
            function = make(invoke.handle_of(registered), registered, name)
            if kind == "ndarray" and list(operator.inputs) == ["data"]:
                array = mx.np.ndarray if registered.startswith("_npx_") else mx.nd.NDArray
                function = invoke.shortcut(function, operator.name, registered, array)
            if operator.fallback_layouts:
                wrap = layouts.transposed_on_gpu if kind == "ndarray" else layouts.saved_as_stock
                function = wrap(function)
            for module in (sys.modules[f"mxnet.{each}"] for each in modules):
                # A closure is AMP's wrapper. It has to stay, and passes any keyword on.
                if getattr(getattr(module, name, None), "__closure__", None) is None:
                    setattr(module, name, function)


def _exports(registered: str, kind: str) -> list[tuple[str, str, list[str]]]:
    """An operator's names in the registry and in Python, and the modules that have the function."""
    if registered.startswith("_contrib_"):
        name = registered.removeprefix("_contrib_")
        return [(registered, name, [f"{kind}.contrib", f"contrib.{kind}"])]
    exports = [(registered, registered, [kind, f"{kind}.op"])]
    if alias := _NPX_NAMES.get(registered):
        extensions = [f"{kind}.numpy_extension", *["numpy_extension"] * (kind == "ndarray")]
        exports.append((f"_npx_{alias}", alias, [*extensions, *(f"{e}._op" for e in extensions)]))
    return exports
