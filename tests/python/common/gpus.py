"""The two places where the CUDA kernels run in tests. Each serves as `check_passes`'s device."""

from functools import cache
from importlib.util import find_spec

import numpy as np
from passes import Fenced

from mxpool.ops import devices


class OnHost(Fenced):
    """Needs `host_gpu.gpu` in the place of `cuda.gpu`."""

    checks_tangents, gpu = True, 0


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

    number = 0

    def __init__(self, gpu):
        self.gpu = gpu

    def run(self, use, pass_, arrays):
        buffers = {name: self.gpu.put(array, True) for name, array in arrays.items()}
        devices.run_at(use, pass_, {name: self.gpu.address(x) for name, x in buffers.items()})
        for name in ["d_data"] if pass_.is_backward else arrays.keys() - {*use.signature.inputs}:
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
