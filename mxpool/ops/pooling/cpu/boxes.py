"""Cuts a pass into packs, whose members a kernel takes at once, and boxes for threads to share."""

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
from .places import Box

#: Members that lie far apart must leave at most this much of the work.
_WORTHWHILE = 0.8


class Extents(NamedTuple):
    planes: int
    rows: int
    #: Or chunks of them.
    columns: int
    #: Of channels.
    vectors: int


class Band(NamedTuple):
    """From one band to the next, in positions along their axis."""

    targets: int = 0
    sources: int = 0


class Packing(NamedTuple):
    """Members are neighbouring vectors of channels, or planes, or bands of one plane."""

    #: Boxes that hold all the work between them.
    parts: list[Box]
    #: Vectors of channels to a block.
    width: int = 1

    @property
    def packs(self) -> int:
        return sum(map(_volume, self.parts))


def _volume(box: Box) -> int:
    return math.prod(end - begin for begin, end in box[:4])


def without_bands(extents: Extents) -> Packing:
    planes, rows, columns, vectors = extents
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


def is_wasteful(packing: Packing, extents: Extents) -> bool:
    return math.prod(extents) < _WORTHWHILE * packing.packs * target().members


def in_bands(extents: Extents, axis: str, unit: Fraction, repeat: Repeat) -> tuple[Packing, Band]:
    """The stretch that repeats is a band for each member. On either side, only one is of use.

    `unit` is the targets of the stretch's axis in one of the work's rows or columns.
    """
    whole, members = Box(*((0, extent) for extent in extents)), target().members
    end = getattr(extents, axis)
    begin, period = min(math.ceil(repeat.begin / unit), end), (repeat.period / unit).numerator
    length = max(repeat.end // unit - begin, 0) // (period * members) * period
    middle, before, after = (
        whole._replace(**{axis: edges})
        for edges in ((begin, begin + length), (0, begin), (begin + length * members, end))
    )
    targets = int(length * unit)
    band = Band(targets, targets // repeat.period * repeat.shift)
    return Packing([middle._replace(banded=True), before, after]), band


def table(packing: Packing, count: int, most_blocks: int) -> np.ndarray:
    """About `count` boxes, flattened."""
    rows = []
    for part in filter(_volume, packing.parts):
        share = ceil_div(count * _volume(part), packing.packs)
        if packing.parts[0].banded:  # part of one plane is contiguous, but not that part of several
            share = max(share, part.groups[1])
        rows += [(*itertools.chain(*edges), *part[4:]) for edges in _cut(part, share, most_blocks)]
    return np.array(rows, np.int64)


def _cut(part: Box, count: int, most_blocks: int) -> Iterator[tuple[tuple[int, int], ...]]:
    """From the outermost axis in, so that a box with all the blocks is contiguous."""
    blocks = part.blocks[1]
    # Cutting the channels breaks up contiguous reads, so do it only to give threads work.
    wanted = ceil_div(min(count, team.PARTS), _volume(part) // blocks)
    cuts = [_evenly(part.blocks, max(wanted, ceil_div(blocks, most_blocks)))]
    for edges in part[:3]:
        cuts.insert(-1, _evenly(edges, ceil_div(count, math.prod(map(len, cuts)))))
    return itertools.product(*cuts)


def _evenly(edges: tuple[int, int], count: int) -> list[tuple[int, int]]:
    begin, end = edges
    count = min(count, end - begin)
    return list(itertools.pairwise(begin + i * (end - begin) // count for i in range(count + 1)))
