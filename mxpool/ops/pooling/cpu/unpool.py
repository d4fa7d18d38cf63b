"""Max unpooling: ``y[indices] = x`` over zeros, and its gradient ``dx = dy[indices]``.

Indices are data, so this is the one pass that scatters. Each box owns whole planes of its channels,
which keeps duplicate indices in order and off other threads.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from numba.core import cgutils

from mxpool.core.dtypes import DType
from mxpool.core.launch import WORD, Launch
from mxpool.core.layout import Layout, Shape, ceil_div
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.compiler import native
from mxpool.jit.memory import word
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I8, I32, I64, Value

from ..unpool import BAD_INDEX
from .site import Buffers


class _Job(NamedTuple):
    kernel: Any
    boxes: Any
    planes: Any
    channels: Any
    pooled: Any  # positions in a plane of x
    unpooled: Any  # and of y
    box_planes: Any
    box_channels: Any


@dataclass(frozen=True)
class _Elements(Static):
    dtype: DType

    def at(self, buffer: Value, offset: Value) -> Value:
        return memory.address(buffer, memory.ELEMENTS[self.dtype.name], offset)


@staged
def _open(call: Value) -> tuple[_Job, Buffers, Value]:
    buffers = Buffers.of(call)
    job = _Job(*(word(buffers.job, index) for index in range(len(_Job._fields))))
    return job, buffers, word(call, WORD["add"]) > 0


@staged
def _index(buffers: Buffers, offset: Value) -> Value:
    return memory.load(memory.address(buffers.argmax, I32, offset)).to(I64)


@staged
def _is_below(index: Value, limit: Value) -> Value:
    return index.below(limit)


@staged
def _fail(call: Value) -> None:
    memory.store(memory.address(call, I64, WORD["status"]), v.constant(1, I64))


@staged
def _clear(elements: _Elements, buffers: Buffers, offset: Value, count: Value) -> None:
    start = memory.address(elements.at(buffers.result, offset), I8)
    cgutils.memset(v.builder(), start.only, (count * elements.dtype.itemsize).only, 0)


@staged
def _move(elements: _Elements, buffers: Buffers, to: Value, source: Value, add: Value) -> None:
    name, number = elements.dtype.name, memory.ELEMENTS[elements.dtype.accumulator]
    target, value = (
        elements.at(buffers.result, to),
        memory.load(elements.at(buffers.source, source)),
    )

    def total() -> Value:
        old, new = (memory.decode(x, name, number) for x in (memory.load(target), value))
        return memory.encode(old + new, name)

    memory.store(target, v.either(~add, lambda: value, total))


def unpool(elements: _Elements, backward: bool) -> Kernel:
    def kernel(call: Any, box: int) -> None:
        job, buffers, add = _open(call)
        first_plane, tile = divmod(box, -(-job.channels // job.box_channels))
        first_plane *= job.box_planes
        low = tile * job.box_channels
        width = min(job.box_channels, job.channels - low)
        # The inner loop runs over a position's channels or, if there is only one, over the plane.
        is_channel = int(job.channels > 1)
        runs, length = (job.pooled, width) if is_channel else (1, job.pooled)
        for plane in range(first_plane, min(first_plane + job.box_planes, job.planes)):
            x = plane * job.pooled * job.channels + low
            y = plane * job.unpooled * job.channels + low
            if not backward and width == job.channels:
                _clear(elements, buffers, y, job.unpooled * width)
            elif not backward:
                for position in range(job.unpooled):
                    _clear(elements, buffers, y + position * job.channels, width)
            for run in range(runs):
                start = x + run * job.channels
                for item in range(length):
                    index = _index(buffers, start + item)
                    if _is_below(index, job.unpooled):
                        found = y + index * job.channels + item * is_channel
                        to, source = (start + item, found) if backward else (found, start + item)
                        _move(elements, buffers, to, source, backward and add)
                    elif index != -1:
                        _fail(call)
                    elif backward and not add:
                        _clear(elements, buffers, start + item, 1)

    return kernel


@cache
def _compiled(dtype: DType, backward: bool) -> int:
    return native(unpool(_Elements(dtype), backward), (dtype, backward))


def launch(layout: Layout, shape: Shape, result: Shape, dtype: DType, backward: bool) -> Launch:
    channels = layout.inner(shape)
    planes = shape[0] * shape[layout.channel_axis] // channels
    pooled, unpooled = (math.prod(layout.spatial(each)) for each in (shape, result))
    plane_bytes = (2 * pooled + unpooled) * channels * dtype.itemsize
    microseconds = planes * (plane_bytes / team.BYTES_PER_US + pooled * channels / 2000)
    threads = team.threads_for(microseconds)
    # Channels are cut only where there are too few planes to share, and never into short pieces.
    piece = 512 // dtype.itemsize
    box_channels = ceil_div(channels, piece * ceil_div(min(threads, team.PARTS), planes)) * piece
    box_planes = max(1, team.BOX_BYTES // plane_bytes)
    boxes = ceil_div(planes, box_planes) * ceil_div(channels, box_channels)
    sizes = (planes, channels, pooled, unpooled, box_planes, box_channels)
    job = struct.pack("8q", *_Job(_compiled(dtype, backward), boxes, *sizes))
    return team.launch(job, boxes, microseconds)._replace(failure=BAD_INDEX)
