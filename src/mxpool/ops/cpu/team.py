"""How a team of threads shares out a job's boxes. Any job that starts like `Job` will do."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

from llvmlite import ir

from ..launch import WORD
from . import memory
from . import vector as v
from .compiler import native
from .job import Job
from .site import word
from .staging import staged
from .vector import I8, I64, Value

#: Bytes of traffic per box: enough to hide a kernel's set-up, and few enough to share evenly.
BOX_BYTES = 2**16
#: Bytes of traffic that make another thread worth waking.
THREAD_BYTES = 2**17
#: The most threads that a job is cut up for, where cutting has a cost.
PARTS = len(os.sched_getaffinity(0))


def _job_word(call: Value, name: str, element: ir.Type = I64) -> Value:
    return word(word(call, WORD["job"], I8.as_pointer()), Job._fields.index(name), element)


@staged
def _claim(call: Value) -> tuple[Value, Value]:
    """The next share of boxes that no thread has taken. Empty when there is none.

    A share is contiguous and the first thread to arrive takes the first, so a thread tends to meet
    the data that it wrote in the previous operator.
    """
    counter = memory.address(call, I64, WORD["claimed"])
    share = Value(v.builder().atomic_rmw("add", counter.only, I64(1), "monotonic"))
    boxes, shares = _job_word(call, "boxes"), word(call, WORD["threads"])
    size = (boxes + shares - 1) // shares
    return share * size, v.minimum(share * size + size, boxes)


@staged
def _run_box(call: Value, index: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [call.type, I64])
    v.builder().call(
        _job_word(call, "kernel", signature.as_pointer()).only, [call.only, index.only]
    )


def work_through(call: Any) -> None:
    begin, end = _claim(call)
    while begin < end:
        for index in range(begin, end):
            _run_box(call, index)
        begin, end = _claim(call)


@cache
def entry() -> int:
    return native(work_through)
