"""How a team of threads shares out a job's boxes. Any job that starts like `Job` will do."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir

from mxpool.core.launch import COUNTERS, WORD, Launch

from . import memory
from . import vector as v
from .compiler import native
from .memory import word
from .staging import staged
from .vector import I8, I64, Value

Kernel = Callable[[Any, int], None]

#: Bytes of traffic per box: enough to hide a kernel's set-up, and few enough to share evenly.
BOX_BYTES = 2**16
#: What one core moves through its caches, and what it executes, in a microsecond.
BYTES_PER_US, VECTOR_OPS_PER_US = 70_000, 5_000
#: Work that makes another thread worth waking.
_THREAD_US = 4
_SHARES_PER_REGION = 8
#: The most threads that a job is cut up for, where cutting has a cost.
PARTS = len(os.sched_getaffinity(0))


def _job_word(call: Value, name: str, element: ir.Type = I64) -> Value:
    return word(
        word(call, WORD["arguments"], I8.as_pointer()), ("kernel", "boxes").index(name), element
    )


@staged
def _count_off(call: Value, counter: Value) -> Value:
    return memory.count_off(memory.address(call, I64, WORD["counters"], counter))


@staged
def _sizes(call: Value) -> tuple[Value, Value]:
    """The number of boxes, and of regions."""
    return _job_word(call, "boxes"), v.minimum(word(call, WORD["threads"]), COUNTERS - 1)


@staged
def _run_box(call: Value, index: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [call.type, I64])
    v.builder().call(
        _job_word(call, "kernel", signature.as_pointer()).only, [call.only, index.only]
    )


@staged
def _drain_stores() -> None:
    """Streaming stores are not ordered with the ordinary ones that signal the end of the work."""
    v.call("llvm.x86.sse.sfence", ir.VoidType())


def work_through(call: Any) -> None:
    """Take shares of a region of one's own, and then of the others.

    Keeping to a region finds data in the core's own cache. Moving on covers for a thread that woke
    late or lost its core.
    """
    boxes, regions = _sizes(call)
    shares = regions * _SHARES_PER_REGION
    seat = _count_off(call, regions)
    for turn in range(regions):
        region = (seat + turn) % regions
        taken = _count_off(call, region)
        while taken < _SHARES_PER_REGION:
            share = region * _SHARES_PER_REGION + taken
            for index in range(share * boxes // shares, (share + 1) * boxes // shares):
                _run_box(call, index)
            taken = _count_off(call, region)
    _drain_stores()


@cache
def _entry() -> int:
    return native(work_through)


def threads_for(microseconds: float) -> int:
    return max(1, int(microseconds / _THREAD_US))


def boxes_for(microseconds: float) -> int:
    """Enough to share evenly, where boxes may have any size."""
    threads = min(threads_for(microseconds), PARTS)
    return 1 if threads == 1 else min(int(microseconds), threads * _SHARES_PER_REGION * 2)


def launch(job: bytes, boxes: int, microseconds: float) -> Launch:
    return Launch(_entry(), job, min(boxes, threads_for(microseconds)), microseconds)
