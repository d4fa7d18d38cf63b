"""A "GPU" that runs the kernels' own source on the host, behind a stand-in for the CUDA driver."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from mxpool.backends import cuda
from mxpool.ops.pooling.cuda.source import templates

HERE = Path(__file__).parent
_FLAGS = ("-shared", "-fPIC", "-pipe")
#: A misaligned vector is a trap, as on a GPU.
_CXX = ("g++", "-std=c++17", "-mf16c", "-fno-strict-aliasing", "-Wno-unknown-pragmas", *_FLAGS)
_CXX += ("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
_CALLER = """
template <class Args> void call(void (*kernel)(Arrays, Args), void** arguments) {
  kernel(*static_cast<Arrays*>(arguments[0]), *static_cast<Args*>(arguments[1]));
}
"""


@cache
def _folder():
    return tempfile.TemporaryDirectory()


def _build(*command, source):
    """Processes that run one after another may share their libraries, in HOST_GPU_CACHE."""
    name = hashlib.sha256(repr((command, source)).encode()).hexdigest()
    path = f"{os.environ.get('HOST_GPU_CACHE') or _folder().name}/{name}.so"
    if not os.path.exists(path):
        done = subprocess.run([*command, "-o", path], input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr[:4000]
    return path


@cache
def driver():
    path = _build("gcc", "-O1", *_FLAGS, "-xc", "-", source=(HERE / "driver.c").read_text())
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def counter(name, kind=ctypes.c_int):
    return kind.in_dll(driver(), name).value


class HostGpu(cuda.Gpu):
    def __init__(self, number):
        super().__init__(number, driver()._name)

    def compile(self, source):
        return compiled(source.removeprefix(templates()))


@cache
def compiled(specialisation):
    entry = f'extern "C" void entry(void** arguments) {{ call({cuda.KERNEL}, arguments); }}'
    source = templates(HERE / "device.h") + specialisation + _CALLER + entry
    driver()
    library = ctypes.CDLL(
        _build(*_CXX, "-Wl,-Bsymbolic", "-fno-gnu-unique", "-xc++", "-", source=source)
    )
    return SimpleNamespace(ptr=ctypes.cast(library.entry, ctypes.c_void_p).value)


#: Takes the place of `cuda.gpu`.
gpu = cache(HostGpu)
