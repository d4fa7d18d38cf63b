"""How a team of threads shares out a kernel's tasks. A task is what one thread takes at a time.

The tasks are cut into a region for each thread, and each region into shares::

    | region 0                  | region 1                  |
    | share | share | ... share | share | share | ... share |
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from mxpool.core.launch import COUNTERS, WORD, Launch

from . import memory
from . import vector as v
from .arguments import Header, header_of, pack
from .compiler import native
from .memory import word
from .staging import staged
from .threads import thread_number_address
from .vector import I32, I64, Value

Kernel = Callable[[Any, int], None]

#: Bytes of traffic per task: enough to hide a kernel's set-up, and few enough to share evenly.
TASK_BYTES = 2**16
#: What one core moves through its caches, and what it executes, in a microsecond.
BYTES_PER_US, VECTOR_OPS_PER_US = 70_000, 5_000
#: Work that makes another thread worth waking.
_THREAD_US = 4
_SHARES_PER_REGION = 8
#: The most threads that work is cut up for, where cutting has a cost.
CORES = len(os.sched_getaffinity(0))


@staged
def _next_number(call: Value, region: Value, regions: Value) -> Value:
    """The counters are spread out, since a cache line takes long to pass between cores."""
    spacing = v.constant(COUNTERS, I64) // regions
    return memory.fetch_increment(memory.address(call, I64, WORD["counters"], region * spacing))


@staged
def _sizes(call: Value) -> tuple[Value, Value]:
    """The number of tasks, and of regions."""
    return header_of(call).tasks, v.minimum(word(call, WORD["threads"]), COUNTERS)


@staged
def thread_number(call: Value) -> Value:
    """In the launch's own team. A lone thread is 0, even if it is part of another."""
    number = v.call_at(header_of(call).thread_number, I32).to(I64)
    return v.where(word(call, WORD["threads"]) > 1, number, 0)


@staged
def _run_task(call: Value, index: Value) -> None:
    v.call_at(header_of(call).kernel, ir.VoidType(), call, index)


@staged
def _drain_stores() -> None:
    """Streaming stores are not ordered with the ordinary ones that signal the end of the work."""
    v.call("llvm.x86.sse.sfence", ir.VoidType())


def work_through(call: Any) -> None:
    """Take shares of a region of one's own, and then of the others.

    Keeping to the same region in every call finds data in the core's own cache. Moving on covers
    for a thread that woke late or lost its core.
    """
    tasks, regions = _sizes(call)
    shares = regions * _SHARES_PER_REGION
    home = thread_number(call)
    for turn in range(regions):
        region = (home + turn) % regions
        taken = _next_number(call, region, regions)
        while taken < _SHARES_PER_REGION:
            share = region * _SHARES_PER_REGION + taken
            for index in range(share * tasks // shares, (share + 1) * tasks // shares):
                _run_task(call, index)
            taken = _next_number(call, region, regions)
    _drain_stores()


def threads_for(microseconds: float) -> int:
    return max(1, int(microseconds / _THREAD_US))


def tasks_for(microseconds: float) -> int:
    """Enough to share evenly, where tasks may have any size."""
    threads = min(threads_for(microseconds), CORES)
    return 1 if threads == 1 else min(int(microseconds), threads * _SHARES_PER_REGION * 2)


def launch(
    kernel: int, tasks: int, microseconds: float, fields: tuple, /, **tables: np.ndarray
) -> Launch:
    """`fields` and `tables` are the kernel's arguments, and `microseconds` is one thread's time."""
    packed = pack(Header(kernel, tasks, thread_number_address()), fields, tables)
    return Launch(native(work_through), packed, min(tasks, threads_for(microseconds)), microseconds)
