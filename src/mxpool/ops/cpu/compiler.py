"""Turns kernels into native functions, through Numba's cache on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numba
from numba import types
from numba.core.registry import cpu_target

#: Compiled code is unmapped when its object dies, and queued work may still point at it.
_keep_alive: list[Any] = []


@cache
def _fingerprint() -> bytes:
    """All that machine code depends on, beyond what a kernel is specialised on."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    machine = repr((numba.__version__, cpu_target.target_context.codegen().magic_tuple()))
    return hashlib.sha256(b"".join([machine.encode(), *map(Path.read_bytes, sources)])).digest()


def native(function: Callable[..., None], specialisation: object = None) -> int:
    """The address of `function` as ``void f(Call*)`` or ``void f(Call*, int64)``.

    Numba keeps one unlocked index per function name, so processes that save different functions
    under one name can leave it pointing at the wrong code. Here a name stands for only one.
    """
    digest = hashlib.sha256(_fingerprint() + repr(specialisation).encode()).hexdigest()[:20]
    function.__qualname__ = f"{function.__qualname__.split('.')[0]}_{digest}"
    arguments = (types.voidptr, types.int64)[: function.__code__.co_argcount]
    cfunc = partial(numba.cfunc, types.void(*arguments), error_model="numpy")
    try:
        compiled = cfunc(cache=True)(function)
    except (RuntimeError, OSError, EOFError, UnpicklingError):  # no folder to write in, or damage
        compiled = cfunc(cache=False)(function)
    _keep_alive.append(compiled)
    return int(compiled.address)
