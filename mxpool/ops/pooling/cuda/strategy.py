"""Chooses between `kernels/unrolled.cuh` and `kernels/table_walk.cuh`, and what a thread takes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from mxpool.core.launch import VECTOR_BYTES
from mxpool.core.layout import ceil_div

from ..geometry import Taps
from ..windows import Sliding
from .source import MAX_THREADS, template
from .stencil import Stencil, stencil
from .view import View

#: The most that a tile may take of the 48 KB that any GPU gives a block.
MAX_TILE_BYTES = 40 << 10
#: Threads that fill a large GPU. It is a constant so that every GPU adds in the same order.
FULL_THREADS = 2**18
#: The longest span that is unrolled.
_MAX_SPAN = 16
#: The most targets with the same sources that one thread writes.
MAX_RUN = 8
#: A team grows while each thread has more loads than this, in a direct and in a staged tile.
TEAM_TAPS, STAGED_TEAM_TAPS = 8, 16
#: A contiguous row of a window is read as vectors from this length.
ROW_VECTOR_BYTES = 64
#: Loads that a thread of TableWalk has in flight.
BATCH = 4
#: What memory delivers at a time. Fewer channels than this need neighbouring threads to share it.
_SECTOR_BYTES = 32


@dataclass
class GpuStrategy:
    #: The C++ type.
    name: str
    #: Per axis, the groups that its targets fall into. A thread takes one group of each axis.
    groups: list[int]
    #: The most terms that one thread adds up.
    chain: int
    #: Vectors in a slice of the channels. Neighbouring threads cover a slice, then the next group.
    width: int
    may_stage: bool
    #: For Unrolled, per axis.
    stencils: list[Stencil] = field(default_factory=list)
    #: For TableWalk, per axis: the table, and log2 of the threads that share a window.
    runs: list[np.ndarray] = field(default_factory=list)
    team_bits: list[int] = field(default_factory=list)


def choose(view: View) -> GpuStrategy:
    stencils = view.sliding and _register_block(view, view.sliding)
    if not stencils:
        return _table_walk(view)
    return GpuStrategy(
        template("Unrolled", *stencils),
        [ceil_div(n, each.targets) for n, each in zip(view.targets, stencils, strict=True)],
        chain=_size(stencils),
        width=_width(view.vectors, 32),
        stencils=stencils,
        may_stage=view.lanes == 1,
    )


def _width(vectors: int, most: int) -> int:
    """The widest slice of channels that leaves few threads idle."""
    if vectors <= most:
        return vectors
    return min(range(most, most // 2 - 1, -2), key=lambda width: ceil_div(vectors, width) * width)


def _size(stencils: list[Stencil]) -> int:
    """The sources or the targets of a register block, whichever are more."""
    return max(math.prod(s.sources for s in stencils), math.prod(s.targets for s in stencils))


def _register_block(view: View, windows: list[Sliding]) -> list[Stencil] | None:
    """Per axis, the stencil of a block that is worth its registers. None for large windows."""
    if any(max(window.span, window.stride) > _MAX_SPAN for window in windows):
        return None

    def stencils(counts: list[int], limit: int) -> list[Stencil] | None:
        found = [stencil(*each, view.backward) for each in zip(windows, counts, strict=True)]
        return found if _size(found) <= limit and all(s.fits_a_word for s in found) else None

    # One window must fit. The block then doubles along rows, rows and columns, up to a limit that
    # is higher where windows overlap and share loads, and lower for vectors, of 4 registers each.
    counts = [1] * len(windows)
    best = stencils(counts, 64 if view.lanes == 1 else 36)
    overlap = any(window.kernel > window.stride for window in windows)
    limit = (32 if overlap else 16) if view.lanes == 1 else (18 if overlap else 4)
    rows, columns = max(len(windows) - 2, 0), len(windows) - 1
    for axis in (rows, rows, columns) if best else ():
        counts[axis] *= 2
        larger = stencils(counts, limit)
        if larger and (view.lanes == 1 or math.prod(s.targets for s in larger) <= 8):
            best = larger
        else:
            counts[axis] //= 2
    return best


def _runs(taps: Taps, longest: int) -> np.ndarray:
    """Rows of (first source, sources, first target, targets)."""
    targets = np.arange(taps.targets)
    differs = (np.diff(taps.first, prepend=-1) != 0) | (np.diff(taps.size, prepend=-1) != 0)
    (starts,) = ((targets - np.maximum.accumulate(targets * differs)) % longest == 0).nonzero()
    columns = (taps.first[starts], taps.size[starts], starts, np.diff(starts, append=taps.targets))
    return np.array(columns, np.int32).T


def _run_axis(view: View, staged: bool) -> int:
    """The axis along which a thread writes one value many times, or -1."""
    if not view.backward or view.reduction.argmax_dtype or view.reads_saved:
        return -1
    last = len(view.axes) - 1
    if view.inner * view.dtype.itemsize >= _SECTOR_BYTES:
        return last
    return last - 1 if last or not staged else last  # neighbouring threads must share sectors


def _table_walk(view: View) -> GpuStrategy:
    staged = view.lanes == 1 and view.plane_bytes <= MAX_TILE_BYTES
    run_axis = _run_axis(view, staged)
    runs = [_runs(taps, MAX_RUN if axis == run_axis else 1) for axis, taps in enumerate(view.taps)]
    groups = list(map(len, runs))
    sizes = [max(int(taps.size.max()), 1) for taps in view.taps]
    by_vectors = not view.backward and view.inner == view.taps[-1].step == 1
    by_vectors = by_vectors and sizes[-1] * view.dtype.itemsize >= ROW_VECTOR_BYTES
    per_load = VECTOR_BYTES // view.dtype.itemsize if by_vectors else 1
    loads = [*sizes[:-1], ceil_div(sizes[-1], per_load)]
    bits, width = _team(view, loads, math.prod(groups), staged)
    mine = [ceil_div(count, 1 << each) for count, each in zip(loads, bits, strict=True)]
    return GpuStrategy(
        template("TableWalk", min(BATCH, 1 << (mine[-1] - 1).bit_length()), by_vectors, run_axis),
        groups,
        chain=math.prod(mine) * per_load,
        width=width,
        runs=runs,
        team_bits=bits,
        may_stage=staged,
    )


def _team(view: View, loads: list[int], groups: int, staged: bool) -> tuple[list[int], int]:
    """Per axis, log2 of the threads that split a window; and a width that fits them in a block."""
    tasks, bits = view.planes * groups * view.vectors, [0] * len(loads)
    width = 1 if staged else _width(view.vectors, 32)
    narrow = view.inner * view.dtype.itemsize < _SECTOR_BYTES
    while True:
        team = 1 << sum(bits)
        mine = [ceil_div(count, 1 << each) for count, each in zip(loads, bits, strict=True)]
        axis = mine.index(max(mine))
        if staged:
            wanted = math.prod(mine) > STAGED_TEAM_TAPS and team < 128
        elif narrow and mine[-1] > 1 and (width << bits[-1]) < 32:  # to coalesce a warp's loads
            wanted, axis = True, len(loads) - 1
        else:
            wanted = math.prod(mine) > TEAM_TAPS and (tasks * team < FULL_THREADS or narrow)
        if wanted and 2 * team * width > MAX_THREADS and not staged:
            least = 8 if tasks * team > FULL_THREADS // 8 else 2
            width = _width(view.vectors, max(MAX_THREADS // (2 * team), least))
        if not wanted or 2 * team * width > MAX_THREADS:
            return bits, width
        bits[axis] += 1
