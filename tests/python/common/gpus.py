"""The two places where the CUDA kernels run in tests. Each serves as `check_passes`'s device."""

from functools import cache
from importlib.util import find_spec

import numpy as np
from passes import Fenced

from mxpool.ops import backends, devices, threads
from mxpool.ops.launch import Call


class OnHost(Fenced):
    """Needs `host_gpu.gpu` in the place of `device.gpu`."""

    checks_tangents = True

    def address(self, buffer):
        return buffer.ctypes.data

    def launch(self, plan_launch, buffers, add=False):
        """`plan_launch` takes whether the buffers are aligned."""
        addresses = {name: self.address(buffer) for name, buffer in buffers.items()}
        kept = devices.Kept(plan_launch(not any(each % 16 for each in addresses.values())))
        threads.run(kept.launch, Call(add=add, **addresses))

    def run(self, plan, pass_, buffers, add):
        self.launch(lambda aligned: backends.gpu_launch(plan, pass_, 0, aligned, add), buffers, add)


class OnGpu(OnHost):
    """Each buffer ends where its own allocation does, so compute-sanitizer sees past it."""

    def put(self, array, at_end):
        import cupy

        lead = 0 if at_end else array.itemsize  # which misaligns it
        memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(lead + array.nbytes), 0)
        whole = cupy.ndarray(lead + array.nbytes, np.uint8, memory)
        whole.set(np.frombuffer(b"\xff" * lead + array.tobytes(), np.uint8))
        return whole, lead, array

    def get(self, buffer):
        whole, lead, like = buffer
        raw = whole.get().tobytes()
        assert raw[:lead] == b"\xff" * lead
        return np.frombuffer(raw[lead:], like.dtype).reshape(like.shape)

    def address(self, buffer):
        return buffer[0].data.ptr + buffer[1]


class Redirected(devices.Host):
    """Takes the place of the host, so that `mxpool.ops` pools NumPy arrays on `gpu`."""

    def __init__(self, gpu):
        self.gpu = gpu

    def run(self, planner, key, arrays):
        buffers = {name: self.gpu.put(array, True) for name, array in arrays.items()}
        self.gpu.launch(lambda aligned: planner(*key, 0, aligned), buffers)
        for name in {"result", "argmax"} & set(arrays):
            arrays[name][...] = self.gpu.get(buffers[name])


@cache
def cupy_sees_a_gpu():
    if not find_spec("cupy"):
        return False
    import cupy

    try:
        return cupy.cuda.runtime.getDeviceCount() > 0
    except cupy.cuda.runtime.CUDARuntimeError:
        return False
