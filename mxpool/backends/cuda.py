"""One GPU. CuPy compiles, caches and loads its kernels, and the driver's C API does the rest."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mxpool.jit.program import Program, array, field

#: The name of the kernel in every source.
KERNEL = "mxpool"
_NON_BLOCKING = 1
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Grid(NamedTuple):
    blocks_x: int
    blocks_y: int
    threads: int
    shared_bytes: int = 0


class Gpu:
    def __init__(self, number: int, driver: str = "libcuda.so.1") -> None:
        self.number, self._driver = number, ctypes.CDLL(driver)
        #: A module is unloaded when its object dies, and queued work may still need it.
        self._kernels: dict[str, Any] = {}
        self._device, self._context, self.stream = ctypes.c_int(), c_void_p(), c_void_p()
        self._check("cuInit", 0)
        self._check("cuDeviceGet", byref(self._device), number)
        self._check("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        # Copies on a stream of their own do not wait for the program's work.
        self.call("cuStreamCreate", byref(self.stream), _NON_BLOCKING)

    def __str__(self) -> str:
        name = ctypes.create_string_buffer(256)
        major, minor, driver = (ctypes.c_int() for _ in range(3))
        self._check("cuDeviceGetName", name, len(name), self._device)
        self._check("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, self._device)
        self._check("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, self._device)
        self._check("cuDriverGetVersion", byref(driver))
        cuda = f"{driver.value // 1000}.{driver.value % 1000 // 10}"
        return f"{name.value.decode()}, sm_{major.value}{minor.value}, driver for CUDA {cuda}"

    def _check(self, name: str, *arguments: Any) -> None:
        if status := self._driver[name](*arguments):
            raise RuntimeError(f"{name} failed on GPU {self.number} with CUDA error {status}")

    def call(self, name: str, *arguments: Any) -> None:
        """Call the driver, with this GPU as the thread's current one."""
        self._check("cuCtxPushCurrent_v2", self._context)
        try:
            self._check(name, *arguments)
        finally:
            self._check("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _address(self, name: str) -> int:
        return ctypes.cast(self._driver[name], c_void_p).value or 0

    def upload(self, data: bytes) -> int:
        """The address of a copy in this GPU's memory, or 0 for no data."""
        address, size = c_void_p(), c_size_t(len(data))
        if data:
            self.call("cuMemAlloc_v2", byref(address), size)
            self.call("cuMemcpyHtoDAsync_v2", address, data, size, self.stream)
            self.call("cuStreamSynchronize", self.stream)
        return address.value or 0

    def download(self, address: int, into: np.ndarray) -> None:
        size = c_size_t(into.nbytes)
        self.call("cuMemcpyDtoHAsync_v2", into.ctypes, c_void_p(address), size, self.stream)
        self.call("cuStreamSynchronize", self.stream)

    def release(self, address: int) -> tuple[int, int]:
        """`Launch.release` for what was uploaded. Freeing waits for the kernels that use it."""
        return (self._address("cuMemFree_v2"), address) if address else (0, 0)

    def kernel(self, source: str) -> int:
        if source not in self._kernels:
            self._kernels.setdefault(source, self.compile(source))
        return int(self._kernels[source].ptr)

    def compile(self, source: str) -> Any:
        import cupy

        with cupy.cuda.Device(self.number):
            return cupy.RawKernel(source, KERNEL, options=("--std=c++17",)).kernel

    def program(self, failure: str) -> Program:
        program = Program(self._address, failure)
        program.call("cuCtxPushCurrent_v2", self._context.value or 0)
        program.defer("cuCtxPopCurrent_v2", [0])
        return program

    @staticmethod
    def enqueue(program: Program, kernel: int, grid: Grid, arrays: int, arguments: bytes) -> None:
        """Add a launch on the call's stream.

        The kernel takes two structs: the first `arrays` of `Call.arrays` followed by `Call.add`,
        and `arguments`.
        """
        from_call = [*map(array, range(arrays)), field("add")]
        structs = (from_call, np.frombuffer(arguments, np.int64).tolist())
        addresses = [program.slots(*words)[0].address for words in structs]
        shape = (grid.blocks_x, grid.blocks_y, 1, grid.threads, 1, 1, grid.shared_bytes)
        program.call("cuLaunchKernel", kernel, *shape, field("stream"), addresses, 0)


@cache
def gpu(number: int) -> Gpu:
    return Gpu(number)
