"""Turns kernels into native functions, through Numba's cache on disk."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target

from .sources import fingerprint

#: Compiled code is unmapped when its object dies, and queued work may still point at it.
_keep_alive: list[Any] = []


class _CheckedFile(IndexDataCacheFile):
    """One kernel behind a checksum. The file's name identifies the kernel, so there is no index.

    Numba would run damaged code, and processes that race can leave its index pointing at the wrong
    file. Here a damaged file counts as missing, so the next compile replaces it.
    """

    def __init__(self, folder: str, name: str) -> None:
        self._path = Path(folder, f"{name}.nbc")

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._path.name.encode() + payload).digest()

    def load(self, _: object) -> Any:
        with suppress(OSError), self._path.open("rb") as file:
            checksum, payload = file.read(hashlib.sha256().digest_size), file.read()
            if checksum == self._checksum(payload):
                return pickle.loads(payload)
        return None

    def save(self, _: object, kernel: Any) -> None:
        payload = self._dump(kernel)
        with self._open_for_write(str(self._path)) as file:
            file.write(self._checksum(payload) + payload)


class _CheckedCache(FunctionCache):
    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFile(self.cache_path, self._impl.filename_base)

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):  # a full disk, for one
            super().save_overload(*arguments)


@cache
def native(source: Callable[..., Any], *key: object) -> int:
    """The address of a kernel, as ``void f(Call*)`` or ``void f(Call*, int64)``.

    The kernel is ``source(*key)``, or `source` itself if there is no key. The key must hold all
    that it is made from, besides its module and the target.
    """
    function = source(*key) if key else source
    target = cpu_target.target_context.codegen().magic_tuple()
    sources = fingerprint((native, function, key))
    identity = repr((numba.__version__, target, sources, key))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:20]
    function.__qualname__ = f"{function.__qualname__.split('.')[0]}_{digest}"
    arguments = (types.voidptr, types.int64)[: function.__code__.co_argcount]
    compiled = CFunc(function, (arguments, types.void), {}, {"error_model": "numpy"})
    with suppress(RuntimeError):  # no folder to write in
        compiled._cache = _CheckedCache(function)
    compiled.compile()
    _keep_alive.append(compiled)
    return int(compiled.address)
