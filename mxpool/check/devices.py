"""The devices that `mxpool check` finds, and how each is asked to pool."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from mxpool import ops
from mxpool.backends import cuda, nvrtc
from mxpool.ops.pooling import stock
from mxpool.ops.pooling.cases import Case
from mxpool.ops.pooling.params import PoolingParams


class Skipped(Exception):
    """The device is not meant to run this."""


class Device(ABC):
    #: Whose arrays it is given.
    library: str

    def __init__(self, gpu: int | None) -> None:
        self.gpu, self.name = gpu, "cpu" if gpu is None else f"gpu{gpu}"

    def __str__(self) -> str:
        heading = f"{self.name}, through {self.library}"
        try:
            return heading if self.gpu is None else f"{heading}: {cuda.gpu(self.gpu)}"
        except Exception as error:  # the rows will show what follows from it
            return f"{heading}: the driver does not answer: {error}"

    @abstractmethod
    def pool(self, case: Case) -> list[np.ndarray]:
        """The output in inference and in training, and the gradient."""

    def model_errors(self) -> Mapping[str, tuple[float, float]]:
        raise Skipped("it needs MXNet on this device")


class _Arrays(Device):
    library = "NumPy"

    def pool(self, case: Case) -> list[np.ndarray]:
        return self._passes(case, *case.inputs)

    def _passes(self, case: Case, x: Any, dy: Any) -> list[Any]:
        y, pull_back = ops.pool_vjp(x, **case.params)
        return [ops.pool(x, **case.params), y, pull_back(dy)]


class _CuPy(_Arrays):
    library = "CuPy"

    def pool(self, case: Case) -> list[np.ndarray]:
        import cupy

        with cupy.cuda.Device(self.gpu):
            return [each.get() for each in self._passes(case, *map(cupy.asarray, case.inputs))]


class _MXNet(Device):
    library = "MXNet"

    @property
    def _context(self) -> Any:
        import mxnet as mx

        return mx.cpu() if self.gpu is None else mx.gpu(self.gpu)

    def pool(self, case: Case) -> list[np.ndarray]:
        import mxnet as mx

        feature = stock.new_feature(PoolingParams.parse(case.params))
        if feature and self.gpu is not None and nvrtc.obstacle():
            raise Skipped(f"stock's pooling has no {feature}")
        x, dy = (mx.nd.array(each, self._context, each.dtype) for each in case.inputs)
        x.attach_grad()
        with mx.autograd.record():
            y = mx.nd.Pooling(x, **case.params)
        y.backward(dy)
        return [each.asnumpy() for each in (mx.nd.Pooling(x, **case.params), y, x.grad)]

    def model_errors(self) -> Mapping[str, tuple[float, float]]:
        from .model import errors_on

        return errors_on(self._context)


def _mxnet_gpus() -> Iterator[Device]:
    import mxnet as mx

    yield from map(_MXNet, range(mx.context.num_gpus()))


def _cupy_gpus() -> Iterator[Device]:
    import cupy

    yield from map(_CuPy, range(cupy.cuda.runtime.getDeviceCount()))


def find_devices() -> tuple[list[Device], list[str]]:
    """And a note on each library that could not count its GPUs."""
    devices: list[Device] = [_MXNet(None) if find_spec("mxnet") else _Arrays(None)]
    notes = []
    for library, gpus in (("MXNet", _mxnet_gpus), ("CuPy", _cupy_gpus)):
        # CuPy's own arrays have only mxpool's kernels, so they are left out where those are.
        if find_spec(library.lower()) and not (library == "CuPy" and _gpus_run_stock(devices)):
            try:
                devices += gpus()
            except Exception as error:
                notes.append(f"{library} finds no GPU: {' '.join(str(error).split())}")
    return devices, notes


def _gpus_run_stock(devices: list[Device]) -> bool:
    return any(device.gpu is not None for device in devices) and nvrtc.obstacle() is not None
