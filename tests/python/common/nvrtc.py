"""NVIDIA's run-time compiler, from its wheel. It needs no driver."""

import ctypes
from importlib.util import find_spec
from pathlib import Path


def library():
    """None if it is not installed."""
    spec = find_spec("nvidia") and find_spec("nvidia.cuda_nvrtc")
    if not spec:
        return None
    folder = Path(spec.submodule_search_locations[0]) / "lib"
    ctypes.CDLL(next(folder.glob("libnvrtc-builtins.so.*")))
    return ctypes.CDLL(next(folder.glob("libnvrtc.so.*")))


def compile_for(architecture, source):
    """The PTX and the machine code, with the options that CuPy passes."""
    nvrtc, program = library(), ctypes.c_void_p()
    options = [b"--std=c++17", b"-ftz=true", f"-arch={architecture}".encode()]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, 3, (ctypes.c_char_p * 3)(*options))

    def output(kind):
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{kind}"](program, buffer)
        return buffer.raw

    try:
        assert status == 0, output("ProgramLog").decode()
        return output("PTX").decode(), output("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
