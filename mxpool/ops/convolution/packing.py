"""Weights as they are stored, and as the kernels read them: in *panels*, (tap, term, filter).

A *term* is a channel, or in bfloat16 a pair of them. A panel has a vector of filters or two, and
zeros where the filters run out.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.layout import Shape, ceil_div
from mxpool.core.routine import NOTHING, Array, Routine
from mxpool.jit import team
from mxpool.jit.compiler import native
from mxpool.jit.isa import lanes, target

from .packer import Arguments, KernelKey, packer

#: A task's vectors and tiles, where a filter's elements lie closer together than the filters do,
#: and where they do not.
_ALONG_ELEMENTS, _ALONG_FILTERS = (2, 64), (16, 4)
#: By how many tiles it prefetches in the first case, and by how many vectors in the second.
_AHEAD = 2
_TILE_OPERATIONS = 120


class Weights(NamedTuple):
    """As stored. `filters` and `channels` are those of a group, and steps are in elements."""

    dtype: DType
    groups: int
    filters: int
    channels: int
    taps: int
    group_step: int
    filter_step: int
    channel_step: int
    tap_step: int

    @classmethod
    def of(cls, dtype: DType, lengths: Shape, steps: Shape, rank: int) -> Weights:
        """From those of the axes: groups if there are several, filters, channels and each tap's."""
        ends = len(lengths) - rank
        sizes, strides = (1, *lengths[:ends])[-3:], (0, *steps[:ends])[-3:]
        return cls(dtype, *sizes, math.prod(lengths[ends:]), *strides, steps[-1])  # type: ignore[call-arg]

    @property
    def swapped(self) -> Weights:
        """With channels for filters."""
        lengths = {"filters": self.channels, "channels": self.filters}
        steps = {"filter_step": self.channel_step, "channel_step": self.filter_step}
        return self._replace(**lengths, **steps)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Packing:
    weights: Weights
    #: Whether a vector may have the filters of several groups.
    merges: bool = False
    panel_vectors: int = 1
    #: Whether it is in bfloat16.
    pairs: bool = False
    #: Whether a panel is (term, tap, filter) instead.
    taps_last: bool = False

    @property
    def format(self) -> str:
        return f"panels {self.merges} {self.panel_vectors} {self.pairs} {self.taps_last}"

    @property
    def terms(self) -> int:
        """Of one tap."""
        return self.weights.channels >> self.pairs

    @property
    def _line(self) -> int:
        return self.panel_vectors * target().vector_bytes

    @property
    def tap_bytes(self) -> int:
        """From one tap to the next."""
        return self._line * (1 if self.taps_last else self.terms)

    @property
    def term_bytes(self) -> int:
        return self._line * (self.weights.taps if self.taps_last else 1)

    @property
    def panel(self) -> int:
        """In bytes."""
        return self.weights.taps * self.terms * self._line

    @property
    def sets(self) -> int:
        """A set of filters fills whole panels. It is a group, or all of them."""
        return 1 if self.merges else self.weights.groups

    @property
    def set_filters(self) -> int:
        return self.weights.groups * self.weights.filters // self.sets

    @property
    def set_bytes(self) -> int:
        return ceil_div(self.set_filters, self.panel_vectors * lanes()) * self.panel

    @cached_property
    def nbytes(self) -> int:
        return self.sets * self.set_bytes

    def pack(self, routine: Routine, weight: Array, scales: Array, packed: Array) -> None:
        """`scales` has a factor for each filter, or is NOTHING."""
        routine.run(_launch(self, 0), weight, scales, packed)

    def unpack(self, routine: Routine, packed: Array, copies: int, weight: Array) -> None:
        """The sum of some copies in float32, which follow one another."""
        routine.run(_launch(self, copies), weight, NOTHING, packed)


@lru_cache(maxsize=1024)
def _launch(packing: Packing, copies: int) -> Launch:
    """That packs, or else unpacks this many copies."""
    w = packing.weights
    axes = [(w.taps, w.tap_step), (w.channels, w.channel_step)]
    channels_last = w.taps == 1 or (w.channels > 1 and w.channel_step < w.tap_step)
    (_, outer_step), (inner, inner_step) = axes if channels_last else axes[::-1]
    filter_step = w.filter_step if w.filters > 1 else w.group_step
    adjacent = filter_step == 1 and (not packing.merges or w.filters == 1)

    # A transpose needs its elements side by side in the stored weights.
    elements = w.taps * w.channels
    if adjacent or (inner_step, outer_step) == (1, inner):
        run = elements
    else:
        run = inner if inner_step == 1 else 1
    run_tiles = ceil_div(run, lanes())
    set_vectors = packing.set_bytes // packing.panel * packing.panel_vectors
    tiles, vectors = elements // run * run_tiles, packing.sets * set_vectors

    task, ahead = _ALONG_ELEMENTS, _AHEAD * lanes()
    if filter_step > max(w.channel_step, w.tap_step):
        aheads = ahead, ceil_div(ahead, 1 if channels_last else w.taps) * packing.term_bytes
    else:
        task = (math.prod(_ALONG_FILTERS), 1) if adjacent else _ALONG_FILTERS
        aheads = ahead * filter_step, _AHEAD // packing.panel_vectors * packing.panel
    args = Arguments(
        *(packing.set_filters, set_vectors, vectors, packing.panel_vectors),
        *(w.filters, w.group_step, w.filter_step, channels_last, inner, inner_step, outer_step),
        *(run, run_tiles, tiles, *task, *aheads),
        *(packing.tap_bytes, packing.term_bytes, packing.panel, packing.nbytes, copies),
    )
    kernel = native(packer, KernelKey(w.dtype, packing.pairs, not adjacent, copies > 0))
    microseconds = vectors * tiles * _TILE_OPERATIONS / team.VECTOR_OPS_PER_US
    tasks = ceil_div(vectors, task[0]) * ceil_div(tiles, task[1])
    return team.launch(kernel, tasks, microseconds, args)
