"""Kernels need the channels of an output pixel side by side. Where the data does not have them so,
they work on a copy that does::

    packed[image, group, slab, pixel, channel of the slab]

A *slab* is few enough channels that its pixels stay in the cache from one box to the next. Only the
pixels that some box taps are copied, so a few boxes on a large map cost little.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import table_of, unpack
from mxpool.jit.blocks import Lines, for_each_block, transpose
from mxpool.jit.compiler import native
from mxpool.jit.control import counting, when
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I64, Value
from mxpool.ops.resize.feature_maps import Maps

from .bins import RUN

SLAB = 64


class View(NamedTuple):
    """In elements, the distances between images, groups, pixels and output channels."""

    image: Any
    group: Any
    pixel: Any
    channel: Any
    #: The channels of a slab, and the distance between slabs.
    slab_channels: Any
    slab: Any


class _Arguments(NamedTuple):
    groups: Any
    pixels: Any
    channels: Any
    runs: Any
    task_runs: Any
    slabs: Any
    #: A table of two Views: the data's, and the copy's.
    views: Any = 0


@dataclass(frozen=True)
class _KernelKey(Static):
    dtype: str
    unpacks: bool
    transposes: bool


@staged
def _copy(key: _KernelKey, call: Value, task: Value) -> None:
    """A task is some runs of pixels, in one slab of one image."""
    args, arrays = unpack(_Arguments, call)
    groups, pixels, channels, runs, task_runs, slabs, views = args
    words = [memory.word(table_of(call, views), index) for index in range(12)]
    data, packed = View(*words[:6]), View(*words[6:])
    parts = (runs + task_runs - 1) // task_runs
    image, slab, first = task // parts // slabs, task // parts % slabs, task % parts * task_runs
    real = memory.ELEMENTS[key.dtype]
    plain, dense = (
        memory.address(array, real, image * view.image, slab * view.slab)
        for array, view in zip(arrays, (data, packed), strict=False)
    )
    channels = v.minimum(channels - slab * packed.slab_channels, packed.slab_channels)
    end = v.minimum(first + task_runs, runs)
    if not key.transposes:
        with counting(first * RUN, v.minimum(end * RUN, pixels)) as pixel:
            to, origin = Lines(plain, data.pixel).at(pixel), Lines(dense, packed.pixel).at(pixel)
            for_each_block(channels, real, lambda block: block.store(to, block.load(origin)))
        return
    # What follows a channel in memory is transposed with it: a run of pixels, or a pixel's groups.
    planar = data.pixel == 1
    sides = (
        (plain, data, data.channel),
        (dense, packed, v.where(planar, packed.pixel, packed.group)),
    )
    with counting(0, v.where(planar, groups, 1)) as group:
        stop = v.minimum(end * RUN, pixels)
        with counting(first * RUN, stop, v.where(planar, v.constant(RUN, I64), 1)) as pixel:
            columns = v.where(planar, v.minimum(pixels - pixel, RUN), groups)
            by_channel, by_pixel = (
                Lines(memory.advanced(start, group * view.group, pixel * view.pixel), step)
                for start, view, step in sides
            )
            if key.unpacks:
                transpose(by_channel, by_pixel, columns, channels)
            else:
                with when(memory.load(memory.advanced(arrays[2], image * runs, pixel // RUN)) > 0):
                    transpose(by_pixel, by_channel, channels, columns)


def copy(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _copy(key, call, task)

    return kernel


class Packing:
    """For an output of `channels`. Input channel ``c * groups + g`` is group `g` of `c`."""

    def __init__(
        self, data: Maps, channels_last: bool, channels: int, groups: int, width: int, dtype: DType
    ) -> None:
        """A slab has up to `width` channels."""
        self._data, self._channels, self._groups, self._dtype = data, channels, groups, dtype
        group, pixel = (1, data.channels) if channels_last else (data.pixels, 1)
        width, channel = min(channels, width), groups * group
        plane = ceil_div(channels, width) * data.pixels * width
        self.plain = View(math.prod(data[1:]), group, pixel, channel, width, width * channel)
        self.packed = View(groups * plane, plane, width, 1, width, data.pixels * width)
        self.size = data.batch * self.packed.image
        self.flags = data.batch * ceil_div(data.pixels, RUN)

    def launch(self, unpacks: bool) -> Launch:
        """It takes the data, the copy, and to pack also the flags that `bins.Records` has set."""
        images, runs = self._data.batch, ceil_div(self._data.pixels, RUN)
        slabs = ceil_div(self._channels, self.packed.slab_channels)
        microseconds = 2 * self.size * self._dtype.itemsize / team.BYTES_PER_US
        task_runs = ceil_div(runs, ceil_div(team.tasks_for(microseconds), images * slabs))
        args = _Arguments(self._groups, self._data.pixels, self._channels, runs, task_runs, slabs)
        transposes = not unpacks or self.plain.channel > 1
        kernel = native(copy, _KernelKey(self._dtype.name, unpacks, transposes))
        tasks, views = images * slabs * ceil_div(runs, task_runs), [self.plain, self.packed]
        return team.launch(kernel, tasks, microseconds, args, views=np.array(views))
