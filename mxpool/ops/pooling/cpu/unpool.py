"""Max unpooling: ``y[indices] = x`` over zeros, and its gradient ``dx = dy[indices]``.

Indices are data, so this is the one pass that scatters. Each task owns whole planes of its
channels, which keeps duplicate indices in order and off other threads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from mxpool.core.dtypes import DType
from mxpool.core.launch import WORD, Launch
from mxpool.core.layout import Layout, Shape, ceil_div
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import unpack
from mxpool.jit.compiler import native
from mxpool.jit.control import either
from mxpool.jit.memory import word
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I32, I64, Value

from ..problem import ARRAYS
from ..unpool import BAD_INDEX


class _Arguments(NamedTuple):
    planes: Any
    channels: Any
    pooled: Any  # positions in a plane of x
    unpooled: Any  # and of y
    task_planes: Any
    task_channels: Any


class _Arrays(NamedTuple):
    source: Value
    result: Value
    argmax: Value


@dataclass(frozen=True)
class _Elements(Static):
    dtype: DType

    def at(self, buffer: Value, offset: Value) -> Value:
        return memory.address(buffer, memory.ELEMENTS[self.dtype.name], offset)


@staged
def _open(call: Value) -> tuple[_Arguments, _Arrays, Value]:
    args, arrays = unpack(_Arguments, call)
    buffers = _Arrays(*(arrays[ARRAYS.index(name)] for name in _Arrays._fields))
    return args, buffers, word(call, WORD["add"]) > 0


@staged
def _index(buffers: _Arrays, offset: Value) -> Value:
    return memory.load(memory.address(buffers.argmax, I32, offset)).to(I64)


_is_below = staged(Value.below)


@staged
def _fail(call: Value) -> None:
    memory.store(memory.address(call, I64, WORD["status"]), v.constant(1, I64))


@staged
def _clear(elements: _Elements, buffers: _Arrays, offset: Value, count: Value) -> None:
    memory.clear(elements.at(buffers.result, offset), count * elements.dtype.itemsize)


@staged
def _move(elements: _Elements, buffers: _Arrays, to: Value, source: Value, add: Value) -> None:
    name, number = elements.dtype.name, memory.ELEMENTS[elements.dtype.accumulator]
    target = elements.at(buffers.result, to)
    value = memory.load(elements.at(buffers.source, source))

    def total() -> Value:
        old, new = (memory.decode(x, name, number) for x in (memory.load(target), value))
        return memory.encode(old + new, name)

    memory.store(target, either(~add, lambda: value, total))


def unpool(elements: _Elements, backward: bool) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        args, buffers, add = _open(call)
        first_plane, part = divmod(task, -(-args.channels // args.task_channels))
        first_plane *= args.task_planes
        low = part * args.task_channels
        width = min(args.task_channels, args.channels - low)
        # The inner loop runs over a position's channels or, if there is only one, over the plane.
        is_channel = int(args.channels > 1)
        runs, length = (args.pooled, width) if is_channel else (1, args.pooled)
        for plane in range(first_plane, min(first_plane + args.task_planes, args.planes)):
            x = plane * args.pooled * args.channels + low
            y = plane * args.unpooled * args.channels + low
            if not backward and width == args.channels:
                _clear(elements, buffers, y, args.unpooled * width)
            elif not backward:
                for position in range(args.unpooled):
                    _clear(elements, buffers, y + position * args.channels, width)
            for run in range(runs):
                start = x + run * args.channels
                for item in range(length):
                    index = _index(buffers, start + item)
                    if _is_below(index, args.unpooled):
                        found = y + index * args.channels + item * is_channel
                        to, source = (start + item, found) if backward else (found, start + item)
                        _move(elements, buffers, to, source, backward and add)
                    elif index != -1:
                        _fail(call)
                    elif backward and not add:
                        _clear(elements, buffers, start + item, 1)

    return kernel


def launch(layout: Layout, shape: Shape, result: Shape, dtype: DType, backward: bool) -> Launch:
    channels = layout.inner(shape)
    planes = shape[0] * shape[layout.channel_axis] // channels
    pooled, unpooled = (math.prod(layout.spatial(each)) for each in (shape, result))
    plane_bytes = (2 * pooled + unpooled) * channels * dtype.itemsize
    microseconds = planes * (plane_bytes / team.BYTES_PER_US + pooled * channels / 2000)
    threads = team.threads_for(microseconds)
    # Channels are cut only where there are too few planes to share, and never into short runs.
    shortest = 512 // dtype.itemsize
    parts = ceil_div(min(threads, team.CORES), planes)
    task_channels = ceil_div(channels, shortest * parts) * shortest
    task_planes = max(1, team.TASK_BYTES // plane_bytes)
    tasks = ceil_div(planes, task_planes) * ceil_div(channels, task_channels)
    args = _Arguments(planes, channels, pooled, unpooled, task_planes, task_channels)
    kernel = native(unpool, _Elements(dtype), backward)
    return team.launch(kernel, tasks, microseconds, args)._replace(failure=BAD_INDEX)
