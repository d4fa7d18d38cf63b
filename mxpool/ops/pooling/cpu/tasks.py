"""Cuts a pass into register blocks, and groups those into tasks for threads to share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from mxpool.core.layout import ceil_div
from mxpool.jit import team
from mxpool.jit.isa import target

from ..geometry import Repeat
from .arguments import Task

#: Vectors are taken from far apart only if that cuts the work to this fraction or less.
_WORTHWHILE = 0.8


class Extents(NamedTuple):
    planes: int
    rows: int
    columns: int  # or chunks of columns, where lanes run along a row
    vectors: int  # of channels


class BandStep(NamedTuple):
    """From one band to the next, in positions along their axis."""

    targets: int = 0
    sources: int = 0


class Blocking(NamedTuple):
    """How a pass is cut into register blocks."""

    #: Tasks that hold all the work between them.
    parts: list[Task]
    #: Vectors of channels to a block.
    width: int = 1

    @property
    def volume(self) -> int:
        """Of register blocks."""
        return sum(map(_volume, self.parts))


def _volume(task: Task) -> int:
    return math.prod(end - begin for begin, end in task[:4])


def without_bands(extents: Extents) -> Blocking:
    """A register block is neighbouring vectors of channels or, if those are few, several planes."""
    planes, rows, columns, vectors = extents
    unroll, positions = target().unroll, ((0, rows), (0, columns))
    blocks = ceil_div(vectors, unroll)
    if vectors > 1 and ceil_div(planes, unroll) * vectors >= _WORTHWHILE * planes * blocks:
        return Blocking([Task((0, planes), *positions, (0, blocks))], unroll)
    # The planes are far enough apart for each to be a sequential stream of its own.
    groups, left = divmod(planes, unroll)
    last = planes - left
    full = Task((0, groups), *positions, (0, vectors), groups, unroll - 1)
    rest = Task((last, last + bool(left)), *positions, (0, vectors), 1, left - 1)
    return Blocking([full, rest])


def is_wasteful(blocking: Blocking, extents: Extents) -> bool:
    return math.prod(extents) < _WORTHWHILE * blocking.volume * target().unroll


def in_bands(
    extents: Extents, axis: str, unit: Fraction, repeat: Repeat
) -> tuple[Blocking, BandStep]:
    """Cuts the periodic stretch of an axis into a band for each vector of a register block.

    Bands have the same taps but for a shift, so they share the first one's tables. Before and after
    the stretch, every vector repeats the same work::

        | before | band 0 | band 1 | band 2 | band 3 | after |

    `unit` is the targets of the stretch's axis in one of the work's rows or columns.
    """
    whole, unroll = Task(*((0, extent) for extent in extents)), target().unroll
    end = getattr(extents, axis)
    begin, period = min(math.ceil(repeat.begin / unit), end), (repeat.period / unit).numerator
    length = max(repeat.end // unit - begin, 0) // (period * unroll) * period
    middle, before, after = (
        whole._replace(**{axis: edges})
        for edges in ((begin, begin + length), (0, begin), (begin + length * unroll, end))
    )
    targets = int(length * unit)
    band = BandStep(targets, targets // repeat.period * repeat.shift)
    return Blocking([middle._replace(banded=True), before, after]), band


def table(blocking: Blocking, count: int, most_blocks: int) -> np.ndarray:
    """About `count` tasks, each as a row of integers."""
    rows = []
    for part in filter(_volume, blocking.parts):
        share = ceil_div(count * _volume(part), blocking.volume)
        if blocking.parts[0].banded:  # a task per plane or more, so that each is contiguous
            share = max(share, part.groups[1])
        rows += [(*itertools.chain(*edges), *part[4:]) for edges in _cut(part, share, most_blocks)]
    return np.array(rows, np.int64)


def _cut(part: Task, count: int, most_blocks: int) -> Iterator[tuple[tuple[int, int], ...]]:
    """From the outermost axis in, so that a task with all the blocks is contiguous."""
    blocks = part.blocks[1]
    # Cutting the channels breaks up contiguous reads, so do it only to give threads work.
    wanted = ceil_div(min(count, team.CORES), _volume(part) // blocks)
    cuts = [_evenly(part.blocks, max(wanted, ceil_div(blocks, most_blocks)))]
    for edges in part[:3]:
        cuts.insert(-1, _evenly(edges, ceil_div(count, math.prod(map(len, cuts)))))
    return itertools.product(*cuts)


def _evenly(edges: tuple[int, int], count: int) -> list[tuple[int, int]]:
    begin, end = edges
    count = min(count, end - begin)
    return list(itertools.pairwise(begin + i * (end - begin) // count for i in range(count + 1)))
