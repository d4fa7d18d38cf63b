"""Cuts a pass into tiles, for `axis_by_axis`. They follow from the shape alone, as sums then do."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div
from mxpool.jit import team
from mxpool.jit.isa import target
from mxpool.jit.threads import thread_count, thread_number_address

from ..geometry import Taps
from .arguments import Arguments
from .frame import KernelKey
from .scatter import EXACT_CODES
from .tap_tables import Gather
from .tiles import COLUMNS, PARTS, RANK, ROOMS, TileAxis

#: The vectors of a tile that about fit the L2 cache, and the most that a thread may hold.
_CACHED_VECTORS, _MOST_VECTORS = 2**14, 2**18
#: Tiles are made smaller until there are this many tasks, if their windows are small enough.
_TASKS = 8
#: How much less willingly columns are cut, since long rows are read faster.
_LONG_ROWS = 4
#: Stands for the first tap of a window that has none, and is outside every tile.
_NOWHERE = -(2**30)


def _ends(taps: Taps) -> np.ndarray:
    """One past each window's last tap."""
    return taps.first + (taps.size - 1) * taps.step + 1


class _Cut:
    """An axis, cut every `size` targets."""

    def __init__(self, taps: Taps, size: int) -> None:
        self.taps, self.size = taps, size
        self.starts, holds = np.arange(0, taps.targets, size), taps.size > 0
        self.low = np.minimum.reduceat(np.where(holds, taps.first, taps.sources - 1), self.starts)
        high = np.maximum.reduceat(np.where(holds, _ends(taps), 0), self.starts)
        self.sources = np.maximum(high - self.low, 1)
        self.longest = max(int(self.sources.max()), size)
        #: The most that a window reaches over, in sources and in targets.
        self.reach = int(np.where(holds, _ends(taps) - taps.first, 1).max())
        self.least = ceil_div(self.reach * taps.targets, taps.sources)

    def halved(self) -> _Cut:
        return _Cut(self.taps, ceil_div(self.size, 2))

    @property
    def ranges(self) -> np.ndarray:
        targets = np.diff(self.starts, append=self.taps.targets)
        return np.stack([self.low, self.sources, self.starts, targets], 1)

    @property
    def step(self) -> int:
        return self.taps.step if self.reach > 1 else 1

    @property
    def windows(self) -> np.ndarray:
        """Only windows whose first taps are whole steps apart can share taps."""
        tile, number = np.divmod(np.arange(self.taps.targets), self.size)
        first = np.where(self.taps.size > 0, self.taps.first - self.low[tile], 0)
        end, kind = first + self.taps.size * self.step, tile * self.step + first % self.step
        order = np.lexsort((end, first, kind))
        restarts = (np.diff(kind[order], prepend=-1) != 0) | (np.diff(end[order], prepend=0) < 0)
        return np.stack([number[order], first[order], end[order], restarts], 1)


class Tiling:
    def __init__(self, gather: Gather, key: KernelKey, planes: int, inner: int) -> None:
        self.gather, self.key, self._planes, self._inner = gather, key, planes, inner
        vectors = planes * ceil_div(inner, key.lanes) if inner > 1 else ceil_div(planes, key.lanes)
        self.blocks = ceil_div(vectors, target().unroll)
        axes = gather.depth, gather.height, gather.columns
        self._cuts = cuts = [_Cut(taps, taps.targets) for taps in axes]
        while (is_large := self._volume > _CACHED_VECTORS) or self.tasks < _TASKS:
            # Neighbouring tiles share a window's reach, which bounds how small one should be.
            spare = [cut.size / cut.least for cut in cuts]
            least = 0 if self._volume > _MOST_VECTORS else 2 if is_large else 4
            axes_to_cut = [n for n in range(RANK) if spare[n] >= least and cuts[n].size > 1]
            if not axes_to_cut:
                break
            spare[COLUMNS] /= _LONG_ROWS
            axis = max(axes_to_cut, key=spare.__getitem__)
            cuts[axis] = cuts[axis].halved()

    @property
    def _volume(self) -> int:
        return target().unroll * math.prod(cut.longest for cut in self._cuts)

    @property
    def tasks(self) -> int:
        return self.blocks * math.prod(len(cut.starts) for cut in self._cuts)

    @property
    def is_possible(self) -> bool:
        outermost = self.gather.axes[0]
        codes = outermost.code_span * outermost.code_parts[-1].step
        exact = self.key.reducer.separable or len(self.gather.axes) == 1 or codes < EXACT_CODES
        return exact and self._volume <= _MOST_VECTORS

    @cached_property
    def operations(self) -> float:
        """Roughly, the vector instructions of the whole pass."""
        sources = [int(cut.sources.sum()) for cut in self._cuts]
        targets = [cut.taps.targets for cut in self._cuts]
        read, written = math.prod(sources), math.prod(targets)
        if self.key.reducer.separable:
            total = 0
            for axis in range(RANK - len(self.gather.axes), RANK):
                lines = math.prod(sources[:axis]) * math.prod(targets[axis + 1 :])
                total += lines * (4 * sources[axis] + 3 * targets[axis] + 8)
            total *= self.key.reducer.sample_parts
        else:
            total = 25 * read + 7 * written
        transposes = 6 * (read + written) * (self._inner == 1)
        return (total + transposes) * self.blocks * target().unroll

    def launch(self, kernel: int) -> tuple[Launch, int]:
        """With the bytes of scratch memory that it needs."""
        args = Arguments(
            planes=self._planes,
            channels=self._inner,
            blocks=self.blocks,
            tile_rank=len(self.gather.axes),
            part_bytes=self.part_bytes,
            threads=thread_count(),
            thread_number=thread_number_address(),
        )
        microseconds = self.operations / team.VECTOR_OPS_PER_US
        launch = team.launch(kernel, self.tasks, microseconds, args, **self.tables)
        return launch, args.threads * ROOMS * PARTS * args.part_bytes

    @property
    def part_bytes(self) -> int:
        """Room for one part of the states of a tile, or of the suffixes of a register block."""
        suffixes = target().unroll * max(cut.reach + cut.step for cut in self._cuts)
        return max(self._volume + target().unroll, suffixes) * target().vector_bytes

    @property
    def tables(self) -> dict[str, np.ndarray]:
        absent = RANK - len(self.gather.axes)
        if self.key.reducer.separable:
            windows = [cut.windows for cut in self._cuts]
        else:  # the first input of each of the forward pass's windows
            forward = (axis.taps for axis in self.gather.axes)
            windows = [np.zeros(1, np.int64)] * absent
            windows += [np.where(taps.size > 0, taps.first, _NOWHERE) for taps in forward]
        weights = [-_NOWHERE] * absent + [axis.code_parts[-1].step for axis in self.gather.axes]
        axes, ranges, listed = [], 0, 0
        for cut, weight, each in zip(self._cuts, weights, windows, strict=True):
            sizes = cut.taps.sources, cut.taps.targets, len(cut.starts)
            axes.append(TileAxis(*sizes, cut.step, weight, ranges, listed))
            ranges, listed = ranges + len(cut.starts), listed + len(each)
        return {
            **self.gather.tags(self.key),
            "tile_axes": np.array(axes, np.int64),
            "tile_ranges": np.concatenate([cut.ranges for cut in self._cuts]),
            "tile_windows": np.concatenate(windows),
        }
