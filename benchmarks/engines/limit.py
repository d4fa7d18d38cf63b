"""The memory's limit: read each input once and write each output once, into warm buffers.

No one loop is the quickest at every size, so each pass takes the best of several: more or fewer
streams, with and without prefetching, and with stores that go through the caches or past them.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from case import Case, Timed, Unsupported

from mxpool.ops.pooling.params import PoolingParams

VERSION = "the limit by limit.c"
_LINE = 64


@cache
def _move() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        flags = ("-O3", "-march=native", "-fopenmp", "-shared", "-fPIC")
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/limit.so"
        subprocess.run(["gcc", *flags, source, "-o", library], check=True)
        move = ctypes.CDLL(library).move
    move.argtypes = (*(ctypes.c_void_p, ctypes.c_size_t) * 2, *(ctypes.c_int,) * 3)
    return move


def _buffer(nbytes: int) -> tuple[Any, int]:
    """An aligned pointer, which keeps its array alive, and the cache lines behind it."""
    array = np.ones(nbytes + _LINE, np.uint8)
    return array[-array.ctypes.data % _LINE :].ctypes.data_as(ctypes.c_void_p), nbytes // _LINE


def _quickest(reads: int, writes: int) -> Callable[[], object]:
    move = partial(_move(), *_buffer(reads), *_buffer(writes))
    loops = (partial(move, *way) for way in itertools.product((1, 2, 4, 8), (0, 1), (0, 1)))
    return min(loops, key=lambda loop: min(timeit.repeat(loop, number=1, repeat=8)))


def prepare(case: Case) -> Timed:
    if case.is_network or case.interface == "unpool":
        raise Unsupported
    outputs = math.prod(PoolingParams.parse(case.params).output_shape(case.shape))
    sizes = (case.nbytes, case.nbytes * outputs // math.prod(case.shape))
    passes = [_quickest(*sizes), *([_quickest(*reversed(sizes))] if case.train else [])]
    return Timed(lambda: [each() for each in passes])
