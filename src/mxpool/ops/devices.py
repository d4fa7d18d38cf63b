"""Where an array lives: NumPy's on the host, and CuPy's on a GPU."""

from __future__ import annotations

import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from . import threads
from .errors import PoolingError
from .launch import VECTOR_BYTES, Call, Launch
from .layout import Shape

#: Makes a launch for a GPU's number or None, given whether every array is aligned for vectors.
Planner = Callable[..., Launch]


class Host:
    number: int | None = None

    def dense(self, array: Any, dtype: np.dtype | None = None) -> Any:
        array = np.asarray(array, dtype, order="C")
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def empty(self, shape: Shape, dtype: Any) -> Any:
        return np.empty(shape, dtype)

    def run(self, planner: Planner, key: tuple[Any, ...], arrays: Mapping[str, Any]) -> None:
        """Run ``planner(*key, None, aligned)`` on arrays that are named as the fields of a Call."""
        call = Call(**{name: array.ctypes.data for name, array in arrays.items()})
        threads.run(
            _kept(planner, (*key, None, False), os.environ.get("MXPOOL_BACKEND")).launch, call
        )

    def take(self, name: str, array: Any, dtype: np.dtype | None = None) -> Any:
        """Another argument, as a dense array."""
        if (found := device_of(array)).number != self.number:
            raise PoolingError(f"{name} is on {found}, but the data is on {self}")
        return self.dense(array, dtype)

    def __str__(self) -> str:
        return "the CPU" if self.number is None else f"GPU {self.number}"


class Cuda(Host):
    def __init__(self, cupy: Any, device: Any) -> None:
        self._cupy, self._device, self.number = cupy, device, device.id

    def dense(self, array: Any, dtype: np.dtype | None = None) -> Any:
        with self._device:
            return self._cupy.asarray(array, dtype, order="C")

    def empty(self, shape: Shape, dtype: Any) -> Any:
        with self._device:
            return self._cupy.empty(shape, dtype)

    def run(self, planner: Planner, key: tuple[Any, ...], arrays: Mapping[str, Any]) -> None:
        addresses = {name: array.data.ptr for name, array in arrays.items()}
        aligned = not any(address % VECTOR_BYTES for address in addresses.values())
        kept = _kept(planner, (*key, self.number, aligned))
        stream = self._cupy.cuda.get_current_stream(self.number).ptr
        threads.run(kept.launch, Call(stream=stream, **addresses))


_HOST = Host()


def device_of(array: Any) -> Host:
    cupy = sys.modules.get("cupy")
    return Cuda(cupy, array.device) if cupy and isinstance(array, cupy.ndarray) else _HOST


class Kept:
    """A launch, whose resource is released when this dies."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        function, resource = launch.release
        if function:
            weakref.finalize(self, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function), resource)


@lru_cache(maxsize=256)
def _kept(planner: Planner, arguments: tuple[Any, ...], _backend: str | None = None) -> Kept:
    with threads.planning:
        return Kept(planner(*arguments))
