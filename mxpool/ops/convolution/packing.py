"""Weights as they are stored, and as the kernels read them: in *panels*, (tap, term, filter).

A *term* is a channel, or in bfloat16 a pair of them. A panel has a vector of filters or two, and
zeros where the filters run out. One kernel packs, and one sums and unpacks gradients. Both work on
tiles of a vector of filters by as many *elements* of a filter, which a transpose turns from rows of
the one form into rows of the other.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.layout import Shape, ceil_div
from mxpool.core.routine import NOTHING, Array, Routine
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of
from mxpool.jit.blocks import transposed
from mxpool.jit.compiler import native
from mxpool.jit.control import Variable, counting, either, when
from mxpool.jit.isa import lanes, target
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, F64, I8, I16, I64, Value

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


class _Arguments(NamedTuple):
    # A set of filters fills whole panels. It is a group, or all of them.
    set_filters: Any
    set_vectors: Any
    vectors: Any
    panel_vectors: Any
    group_filters: Any
    group_step: Any
    filter_step: Any
    # A filter's elements are numbered along its channels and its taps, the quicker axis last.
    channels_last: Any
    inner_length: Any
    inner_step: Any
    outer_step: Any
    # They come in runs that a tile does not cross.
    run_length: Any
    run_tiles: Any
    tiles: Any
    task_vectors: Any
    task_tiles: Any
    stored_ahead: Any
    # In bytes.
    packed_ahead: Any
    tap_bytes: Any
    term_bytes: Any
    panel: Any
    copy: Any
    copies: Any


@dataclass(frozen=True)
class _KernelKey(Static):
    stored: DType
    pairs: bool
    #: False if a vector's filters lie side by side already.
    transposes: bool
    unpacks: bool


def _divided(first: Value, divisor: Value) -> tuple[Value, Value]:
    """The quotients and the remainders of a vector of consecutive numbers."""
    numbers = v.iota(I64, lanes()) + first
    quotients = (numbers.to(F64) / divisor.to(F64)).to(I64)  # integers have no vector division
    return quotients, numbers - quotients * divisor


def _places(start: Value, offsets: Value, count: Value) -> list[Value]:
    """Those past the count repeat the first."""
    table = memory.local_array(I64, lanes())
    firsts = offsets.shuffle([0] * lanes())
    memory.store(table, v.where(memory.first_lanes(count, lanes()), offsets, firsts))
    table = v.opaque(table)  # a load is quicker than extracting a lane
    return [memory.advanced(start, memory.word(table, n)) for n in range(lanes())]


class _Vector(NamedTuple):
    """Of filters. It may have none."""

    filters: Value
    stored: list[Value]
    packed: Value


class _Tile(NamedTuple):
    filters: Value
    elements: Value
    #: Where each line of it lies.
    stored: list[Value]
    packed: list[Value]


def _tile(key: _KernelKey, args: InMemory, vector: _Vector, number: Value) -> _Tile:
    """Also prefetches a later one."""
    run, start = number // args.run_tiles, number % args.run_tiles * lanes()
    elements = v.minimum(args.run_length - start, lanes())
    outer, inner = _divided(run * args.run_length + start, args.inner_length)
    last = (args.channels_last > 0).splat(lanes())
    channel, tap = v.where(last, inner, outer), v.where(last, outer, inner)
    targets = tap * args.tap_bytes + (channel >> int(key.pairs)) * args.term_bytes
    packed = _places(vector.packed, targets + (channel & 1) * (2 * key.pairs), elements)
    sources = outer * args.outer_step + inner * args.inner_step
    if key.transposes:
        stored = [memory.advanced(row, sources.lane(0)) for row in vector.stored]
    else:
        stored = _places(vector.stored[0], sources, elements)
    memory.prefetch(memory.advanced(v.joined(stored), args.stored_ahead), level=2)
    memory.prefetch(memory.advanced(v.joined(packed), args.packed_ahead), level=2)
    return _Tile(vector.filters, elements, stored, packed)


def _pack(key: _KernelKey, tile: _Tile, scales: Value) -> None:
    length = tile.elements if key.transposes else tile.filters
    lines = [
        memory.decode(memory.load_lanes(x, lanes(), length), key.stored.name, F32)
        for x in tile.stored
    ]
    present = memory.first_lanes(tile.filters, lanes())
    pairs = zip(tile.packed, transposed(lines) if key.transposes else lines, strict=True)
    for place, line in reversed(list(pairs)):  # so that the first replaces those past the end
        value = v.where(present, line * scales, 0.0)
        if key.pairs:
            memory.store_every_other(
                memory.address(place, I16), memory.encode(value, "bfloat16", False)
            )
        else:
            memory.store(memory.address(place, F32), value)


def _unpack(key: _KernelKey, tile: _Tile, args: InMemory) -> None:
    totals = [Variable(v.constant(0, F32, lanes())) for _ in tile.packed]
    with counting(0, args.copies, unroll=False) as copy:
        for total, place in zip(totals, tile.packed, strict=True):
            total.value += memory.load(
                memory.address(memory.advanced(place, copy * args.copy), F32), lanes()
            )
    lines, (rows, length) = [total.value for total in totals], (tile.elements, tile.filters)
    if key.transposes:
        lines, rows, length = transposed(lines), length, rows
    for row, (place, line) in enumerate(zip(tile.stored, lines, strict=True)):
        with when(rows > row):
            memory.store_lanes(place, memory.encode(line, key.stored.name), length)


@staged
def _move(key: _KernelKey, call: Value, task: Value) -> None:
    args, (stored, scales, packed) = InMemory.of(_Arguments, call), arrays_of(call, 3)
    shares = (args.tiles + args.task_tiles - 1) // args.task_tiles
    low, start = task // shares * args.task_vectors, task % shares * args.task_tiles
    stored = memory.address(stored, memory.ELEMENTS[key.stored.name])
    with counting(low, v.minimum(low + args.task_vectors, args.vectors)) as index:
        local = index % args.set_vectors * lanes()
        first, count = (
            index // args.set_vectors * args.set_filters + local,
            args.set_filters - local,
        )
        group, within = _divided(v.where(count > 0, first, 0), args.group_filters)
        column = index % args.panel_vectors * target().vector_bytes
        vector = _Vector(
            count,
            _places(stored, group * args.group_step + within * args.filter_step, count),
            memory.address(packed, I8, index // args.panel_vectors * args.panel, column),
        )
        factors = either(
            memory.given(scales),
            lambda: memory.load_lanes(memory.address(scales, F32, first), lanes(), count),
            lambda: v.constant(1, F32, lanes()),
        )
        with counting(start, v.minimum(start + args.task_tiles, args.tiles), unroll=False) as n:
            tile = _tile(key, args, vector, n)
            _unpack(key, tile, args) if key.unpacks else _pack(key, tile, factors)


def mover(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _move(key, call, task)

    return kernel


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
    def tap_bytes(self) -> int:
        """From one tap to the next."""
        return self.panel_vectors * target().vector_bytes * (1 if self.taps_last else self.terms)

    @property
    def term_bytes(self) -> int:
        return (
            self.panel_vectors
            * target().vector_bytes
            * (self.weights.taps if self.taps_last else 1)
        )

    @property
    def panel(self) -> int:
        """In bytes."""
        return self.weights.taps * self.terms * self.panel_vectors * target().vector_bytes

    @property
    def _sets(self) -> int:
        return 1 if self.merges else self.weights.groups

    @property
    def _set_filters(self) -> int:
        return self.weights.groups * self.weights.filters // self._sets

    @property
    def set_bytes(self) -> int:
        """Of a group, unless it `merges` them."""
        return ceil_div(self._set_filters, self.panel_vectors * lanes()) * self.panel

    @cached_property
    def nbytes(self) -> int:
        return self._sets * self.set_bytes

    def pack(self, routine: Routine, weight: Array, scales: Array, packed: Array) -> None:
        """`scales` has a factor for each filter, or is NOTHING."""
        routine.run(self._launch(0), weight, scales, packed)

    def unpack(self, routine: Routine, packed: Array, copies: int, weight: Array) -> None:
        """The sum of some copies in float32, which follow one another."""
        routine.run(self._launch(copies), weight, NOTHING, packed)

    @lru_cache(maxsize=1024)  # noqa: B019  equal packings share it, and hold no memory
    def _launch(self, copies: int) -> Launch:
        w = self.weights
        axes = [(w.taps, w.tap_step), (w.channels, w.channel_step)]
        channels_last = w.taps == 1 or (w.channels > 1 and w.channel_step < w.tap_step)
        (_, outer_step), (inner, inner_step) = axes if channels_last else axes[::-1]
        elements, filter_step = (
            w.taps * w.channels,
            w.filter_step if w.filters > 1 else w.group_step,
        )
        adjacent = filter_step == 1 and (not self.merges or w.filters == 1)
        run = 1 if inner_step > 1 else elements if outer_step == inner else inner
        run = elements if adjacent else run
        run_tiles, set_vectors = (
            ceil_div(run, lanes()),
            self.set_bytes // self.panel * self.panel_vectors,
        )
        tiles, vectors = elements // run * run_tiles, self._sets * set_vectors
        if filter_step > max(w.channel_step, w.tap_step):
            task, by = _ALONG_ELEMENTS, _AHEAD * lanes()
            ahead = by, ceil_div(by, 1 if channels_last else w.taps) * self.term_bytes
        else:
            task = (math.prod(_ALONG_FILTERS), 1) if adjacent else _ALONG_FILTERS
            ahead = _AHEAD * lanes() * filter_step, _AHEAD // self.panel_vectors * self.panel
        args = _Arguments(
            *(self._set_filters, set_vectors, vectors, self.panel_vectors),
            *(w.filters, w.group_step, w.filter_step, channels_last, inner, inner_step, outer_step),
            *(run, run_tiles, tiles, *task, *ahead),
            *(self.tap_bytes, self.term_bytes, self.panel, self.nbytes, copies),
        )
        kernel = native(mover, _KernelKey(w.dtype, self.pairs, not adjacent, copies > 0))
        microseconds = vectors * tiles * _TILE_OPERATIONS / team.VECTOR_OPS_PER_US
        tasks = ceil_div(vectors, task[0]) * ceil_div(tiles, task[1])
        return team.launch(kernel, tasks, microseconds, args)
