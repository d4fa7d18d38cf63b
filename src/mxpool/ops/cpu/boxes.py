"""Cuts a pass into packs, whose members a kernel works on at once, and boxes for threads to share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..windows import ceil_div
from . import team
from .isa import target
from .places import Box

#: Members that lie far apart must leave at most this much of the work.
_WORTHWHILE = 0.8


class Packing(NamedTuple):
    """Members are neighbouring vectors of channels, or planes, or bands of one plane."""

    #: Boxes that hold all the work between them.
    parts: list[Box]
    #: Vectors of channels to a block.
    width: int = 1
    #: The rows or columns in a band.
    band: int = 0

    @property
    def packs(self) -> int:
        return sum(map(_volume, self.parts))


def _volume(box: Box) -> int:
    return math.prod(end - begin for begin, end in box[:4])


def without_bands(planes: int, rows: int, columns: int, vectors: int) -> Packing:
    members, positions = target().members, ((0, rows), (0, columns))
    blocks = ceil_div(vectors, members)
    if vectors > 1 and ceil_div(planes, members) * vectors >= _WORTHWHILE * planes * blocks:
        return Packing([Box((0, planes), *positions, (0, blocks))], members)
    # Far enough apart for each to be a sequential stream of its own.
    groups, left = divmod(planes, members)
    last = planes - left
    return Packing(
        [
            Box((0, groups), *positions, (0, vectors), groups, members - 1),
            Box((last, last + bool(left)), *positions, (0, vectors), 1, left - 1),
        ]
    )


def is_wasteful(packing: Packing, extents: tuple[int, ...]) -> bool:
    return math.prod(extents) < _WORTHWHILE * packing.packs * target().members


def in_bands(extents: tuple[int, ...], axis: str, stretch: range, period: int) -> Packing:
    """A stretch that repeats is a band for each member. On either side, only one is of use."""
    whole, members = Box(*((0, extent) for extent in extents)), target().members
    band = len(stretch) // (period * members) * period
    sides = (0, stretch.start), (stretch.start + band * members, getattr(whole, axis)[1])
    middle = whole._replace(**{axis: (stretch.start, stretch.start + band)}, banded=True)
    return Packing([middle, *(whole._replace(**{axis: side}) for side in sides)], band=band)


def table(packing: Packing, count: int, most_blocks: int) -> np.ndarray:
    """About `count` boxes, flattened."""
    rows = []
    for part in filter(_volume, packing.parts):
        share = ceil_div(count * _volume(part), packing.packs)
        if packing.band:  # part of one plane is contiguous, but not that part of several
            share = max(share, part.groups[1])
        rows += [(*itertools.chain(*edges), *part[4:]) for edges in _cut(part, share, most_blocks)]
    return np.array(rows, np.int64)


def _cut(part: Box, count: int, most_blocks: int) -> Iterator[tuple[tuple[int, int], ...]]:
    """From the outermost axis in, so that a box with all the blocks is contiguous."""
    blocks = part.blocks[1]
    # Cutting the channels breaks up contiguous reads, so do it only to give threads work.
    wanted = ceil_div(min(count, team.PARTS), _volume(part) // blocks)
    cuts = [_evenly(*part.blocks, max(wanted, ceil_div(blocks, most_blocks)))]
    for edges in part[:3]:
        cuts.insert(-1, _evenly(*edges, ceil_div(count, math.prod(map(len, cuts)))))
    return itertools.product(*cuts)


def _evenly(begin: int, end: int, count: int) -> list[tuple[int, int]]:
    count = min(count, end - begin)
    return list(itertools.pairwise(begin + i * (end - begin) // count for i in range(count + 1)))
