"""How a product is cut into tasks.

A cache line is slow to pass from one core to another. So each thread takes a band of the output's
rows, the same in one layer after another, unless the weights are so large that it should take
some of the filters instead.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mxpool.core.layout import Shape, ceil_div
from mxpool.jit import team
from mxpool.jit.isa import target
from mxpool.jit.threads import thread_count
from mxpool.jit.vector import round_up

from ..zones import AxisZones, Stretch
from .arguments import TASK_POSITIONS, Run, heights

#: The bytes of data that a task should read and write, so that they stay in the cache.
_TASK_BYTES = 128 << 10
#: The fewest register blocks of a task. Between them they prefetch the next block's weights.
_LEAST_BLOCKS = 4
#: How many times as large as the feature maps the weights must be, to share out the filters.
_DEEP = 4


class Cut(NamedTuple):
    #: A table of each `Run`. There is a task for each of these with each share of the filters.
    runs: np.ndarray
    shares: int
    by_filter: bool
    microseconds: float


def cut(axes: Sequence[AxisZones], result: Shape, blocks: int, weights: int, traffic: int) -> Cut:
    """`weights` and `traffic` are the bytes of the packed weights, and of both feature maps."""
    positions, (tall, _) = math.prod(result[:-1]), heights()
    phases = math.prod(axis.output_step for axis in axes)
    products = weights / target().vector_bytes * positions / phases
    microseconds = products / team.VECTOR_OPS_PER_US + traffic / team.BYTES_PER_US
    threads = min(thread_count(), team.threads_for(microseconds))
    wanted = team.tasks_for(microseconds) if threads > 1 else 1
    by_filter = weights > _DEEP * traffic and blocks >= threads
    if by_filter:
        most = ceil_div(positions, ceil_div(wanted, blocks))
    else:
        most = min(ceil_div(positions, wanted), _TASK_BYTES * positions // traffic)
    most = min(round_up(max(most, _LEAST_BLOCKS * tall), tall), TASK_POSITIONS)
    runs = _runs(axes, result, 1 if by_filter else threads, most)
    shares = blocks if by_filter else min(ceil_div(wanted, len(runs)), blocks)
    return Cut(np.array(runs), shares, by_filter, microseconds)


def _runs(axes: Sequence[AxisZones], result: Shape, bands: int, most: int) -> list[Run]:
    """Band by band, with as many in each, so that the team gives each thread one band."""
    (rows, columns), (tall, _) = axes, heights()

    def before(band: int, down: Stretch, across: Stretch) -> int:
        """A zone's positions before the band."""
        if len(rows.stretches) == len(columns.stretches) == 1:
            return round(band * math.prod(result[:-1]) / bands)
        image, row = divmod(band * math.prod(result[:2]) // bands, result[1])
        lines = min(max(ceil_div(row - down.output, rows.output_step), 0), down.outputs)
        return (image * down.outputs + lines) * across.outputs

    found: list[list[Run]] = [[] for _ in range(bands)]
    for zone, pair in enumerate(itertools.product(rows.stretches, columns.stretches)):
        edges = itertools.pairwise(before(band, *pair) for band in range(bands + 1))
        for runs, (start, end) in zip(found, edges, strict=True):
            if count := end - start:
                size = round_up(ceil_div(count, ceil_div(count, most)), tall)
                runs += [Run(zone, n, min(size, end - n)) for n in range(start, end, size)]
    lines = itertools.zip_longest(*found, fillvalue=Run(0, 0, 0))
    return [run for runs in zip(*lines, strict=True) for run in runs]
