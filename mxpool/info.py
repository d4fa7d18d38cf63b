"""`mxpool info`: the versions and settings, which `mxpool check` prints too."""

from __future__ import annotations

import importlib.util
import platform

import numba
import numpy

from . import __version__
from .backends import nvrtc
from .backends.onednn import library
from .core import settings
from .core.errors import OperatorError
from .jit import isa, threads


def summary() -> str:
    mxnet_version, team = "not installed", threads.thread_count()
    on_gpus = "only CuPy arrays, since no CUDA wheel of MXNet is installed"
    if importlib.util.find_spec("mxnet"):
        import mxnet

        from .native import loader
        from .native.abi import builds

        mxnet_version = f"{mxnet.__version__} ({builds.wheel()})"
        team = loader.bridge().mxpool_threads()
        if builds.has_cuda():
            obstacle = nvrtc.obstacle()
            on_gpus = f"stock's pooling, since {obstacle}" if obstacle else "mxpool's kernels"
    try:
        onednn_version = library.version()
    except OperatorError as error:
        onednn_version = str(error)
    preferred = settings.preference() or "numba"
    rows = {
        "mxpool": __version__,
        "MXNet": mxnet_version,
        "Python": platform.python_version(),
        "NumPy": numpy.__version__,
        "Numba": numba.__version__,
        "oneDNN": onednn_version,
        "CuPy": nvrtc.cupy_version() or "not installed",
        "NVRTC": nvrtc.version() or "none of 11.2 or later on the library path",
        "system": platform.platform(),
        "ISA": isa.target().name,
        "threads": f"{team} (set OMP_NUM_THREADS to change)",
        "backends": f"{', '.join(settings.BACKENDS)}; preferring {preferred}",
        "GPUs": on_gpus,
    }
    return "\n".join(f"{name:10}{value}" for name, value in rows.items())


def info() -> None:
    print(summary())
    if importlib.util.find_spec("mxnet"):
        from .patches import PATCHES

        print("patches", *(f"  {each.target}\n      {each.reason}" for each in PATCHES), sep="\n")
