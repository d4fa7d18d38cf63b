"""Runs a launch without MXNet, on the OpenMP runtime that MXNet and oneDNN also use."""

from __future__ import annotations

import ctypes
import logging  # noqa: F401  Numba logs, so its fork hook must run after ours, and be set first
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from mxpool.core.launch import SCRATCH_BYTES, Call, Launch

_Scratch = ctypes.c_char * (SCRATCH_BYTES + 128)


@cache
def _gomp() -> ctypes.CDLL:
    gomp = ctypes.CDLL("libgomp.so.1")
    gomp.GOMP_parallel.argtypes = (
        ctypes.c_void_p,
        ctypes.POINTER(Call),
        ctypes.c_uint,
        ctypes.c_uint,
    )
    return gomp


# A child inherits libgomp's record of a team but not its threads, and would wait for them forever.
os.register_at_fork(after_in_child=lambda: _gomp().omp_set_num_threads(1))


#: Held while a launch is made, which may import and compile. A fork waits for it, since a child
#: would inherit the locks of both with no thread to release them.
planning = threading.RLock()
os.register_at_fork(
    before=planning.acquire, after_in_parent=planning.release, after_in_child=planning.release
)


def thread_count() -> int:
    return int(_gomp().omp_get_max_threads())


@cache
def thread_number_address() -> int:
    """Of the C function that gives a thread its number in its team."""
    return ctypes.cast(_gomp().omp_get_thread_num, ctypes.c_void_p).value or 0


@contextmanager
def team_of(threads: int) -> Iterator[None]:
    """oneDNN shapes a primitive for the team size of the thread that describes it."""
    before = thread_count()
    _gomp().omp_set_num_threads(threads)
    try:
        yield
    finally:
        _gomp().omp_set_num_threads(before)


def run(launch: Launch, call: Call) -> None:
    call.arguments = ctypes.cast(launch.arguments, ctypes.c_void_p)  # type: ignore[arg-type]
    call.threads = min(launch.max_threads, thread_count())
    scratch = _Scratch()
    call.scratch = ctypes.addressof(scratch) + -ctypes.addressof(scratch) % 128
    if call.threads == 1:
        ctypes.CFUNCTYPE(None, ctypes.POINTER(Call))(launch.entry)(call)
    else:
        _gomp().GOMP_parallel(launch.entry, call, call.threads, 0)
    if call.status:
        raise RuntimeError(f"{launch.failure} (status {call.status})")
