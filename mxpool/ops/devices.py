"""Where an array lives: NumPy's on the host, and CuPy's on a GPU."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from mxpool.core.errors import OperatorError
from mxpool.core.layout import Shape
from mxpool.core.routine import Pass
from mxpool.jit import threads
from mxpool.jit.runner import Runner

from .use import Use


class Host:
    number: int | None = None

    def dense(self, array: Any, dtype: np.dtype | None = None) -> Any:
        array = np.asarray(array, dtype, order="C")
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def empty(self, shape: Shape, dtype: Any) -> Any:
        return np.empty(shape, dtype)

    def run(self, use: Use, pass_: Pass, arrays: Mapping[str, Any]) -> None:
        """Run a pass on the arrays, which are named as in its routine."""
        addresses = {name: array.ctypes.data for name, array in arrays.items()}
        run_at(use, pass_, addresses)

    def take(self, name: str, array: Any, dtype: np.dtype | None = None) -> Any:
        """Another argument, as a dense array."""
        if (found := device_of(array)).number != self.number:
            raise OperatorError(f"{name} is on {found}, but the data is on {self}")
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

    def run(self, use: Use, pass_: Pass, arrays: Mapping[str, Any]) -> None:
        addresses = {name: array.data.ptr for name, array in arrays.items()}
        run_at(use, pass_, addresses, self._cupy.cuda.get_current_stream(self.number).ptr)


_HOST = Host()


def device_of(array: Any) -> Host:
    cupy = sys.modules.get("cupy")
    return Cuda(cupy, array.device) if cupy and isinstance(array, cupy.ndarray) else _HOST


def run_at(use: Use, pass_: Pass, addresses: Mapping[str, int], stream: int = 0) -> None:
    format_ = 0
    if use.gpu is not None:
        common = math.gcd(*addresses.values())
        format_ = next(each for each in use.plan.formats if not each or common % each == 0)
    runner = _runner(use, pass_, format_, threads.thread_count())
    inputs, outputs = runner.routine.inputs, runner.routine.outputs
    runner.run([addresses[k] for k in inputs], [addresses.get(k, 0) for k in outputs], stream)


@lru_cache(maxsize=256)
def _runner(use: Use, pass_: Pass, format_: int, team: int) -> Runner:
    """oneDNN shapes a primitive for the size of the `team`."""
    with threads.planning:
        return Runner(use.routine(pass_, format_))
