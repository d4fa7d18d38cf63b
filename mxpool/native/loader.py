"""Loads the bridge, if this MXNet is a build whose binary interface it knows."""

from __future__ import annotations

import ctypes
import importlib.util
from functools import cache
from pathlib import Path

from mxpool.core.settings import plan_cache_bytes

from . import protocol
from .abi import builds


@cache
def bridge() -> ctypes.CDLL:
    builds.wheel()
    spec = importlib.util.find_spec("mxpool.native._bridge")
    if spec is None:
        raise ImportError(
            f"the mxpool in {Path(__file__).parents[2]} has no built bridge; if that is a "
            "checkout, install it with pip install --editable, or start Python in another folder"
        )
    library = ctypes.CDLL(spec.origin)  # it links to libmxnet.so by name, which is loaded by now
    library.mxpool_layouts.restype = ctypes.c_char_p
    protocol.check(library.mxpool_layouts().decode())
    library.mxpool_limit_replies(ctypes.c_size_t(plan_cache_bytes()))
    return library
