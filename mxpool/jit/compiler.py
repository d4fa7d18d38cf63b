"""Turns kernels into native functions, through the cache on disk."""

from __future__ import annotations

import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from . import cache
from .sources import fingerprint

#: Compiled code is unmapped when its library dies, and queued work may still point at it.
_libraries: list[Any] = []
#: The names of the kernels that this process has loaded or compiled.
used: list[str] = []


@functools.cache
def native(source: Callable[..., Any], *key: object) -> int:
    """The address of a kernel, as ``void f(Call*)`` or ``void f(Call*, int64)``.

    The kernel is ``source(*key)``, or `source` itself if there is no key. The key must hold all
    that it is made from, besides its module and the target.
    """
    function = source(*key) if key else source
    codegen = cpu_target.target_context.codegen()
    sources = fingerprint((native, function, key))
    tools = (numba.__version__, sys.version_info[:2], codegen.magic_tuple())
    identity = repr((tools, sources, function.__module__, function.__qualname__, key))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:20]
    name = f"{function.__qualname__.split('.')[0]}_{digest}"
    with global_compiler_lock:
        if saved := cache.load(name):
            entry, machine_code = pickle.loads(saved)
            library = codegen.unserialize_library(machine_code)
        else:
            entry, library = _compiled(function, name)
            cache.save(name, pickle.dumps((entry, library.serialize_using_object_code())))
        _libraries.append(library)
        used.append(name)
        return int(library.get_pointer_to_function(entry))


def _compiled(function: Any, name: str) -> tuple[str, Any]:
    """Without Numba's runtime, so that loading the kernel needs none of Numba's slow set-up."""
    stated, function.__qualname__ = function.__qualname__, name  # which names its symbols
    arguments = (types.voidptr, types.int64)[: function.__code__.co_argcount]
    compiled = CFunc(function, (arguments, types.void), {}, {"error_model": "numpy", "_nrt": False})
    try:
        compiled.compile()
    finally:
        function.__qualname__ = stated
    return compiled.native_name, compiled._library
