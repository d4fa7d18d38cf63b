"""The kernel that packs weights, or sums packed copies of their gradient and unpacks that.

It works on tiles of a vector of filters by as many *elements* of a filter. A transpose turns the
lines of the one form into those of the other.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from mxpool.core.dtypes import DType
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of
from mxpool.jit.blocks import transposed
from mxpool.jit.control import Variable, counting, either, when
from mxpool.jit.isa import lanes, target
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, F64, I8, I16, I32, I64, Value

from .writer import element_at, loaded


class Arguments(NamedTuple):
    # As `Packing` and its `Weights` have them.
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
class KernelKey(Static):
    stored: DType
    pairs: bool
    #: False if a vector's filters lie side by side already.
    transposes: bool
    unpacks: bool


def _divided(first: Value, divisor: Value) -> tuple[Value, Value]:
    """The quotients and the remainders of a vector of consecutive numbers."""
    numbers, divisor = v.iota(I32, lanes()) + first, divisor.to(I32)
    quotients = (numbers.to(F64) / divisor.to(F64)).to(I32)  # integers have no vector division
    return quotients, numbers - quotients * divisor


def _times(numbers: Value, step: Value) -> Value:
    """In 64 bits, as one instruction can multiply two of 32."""
    return numbers.cast("zext", I64) * step.to(I32).cast("zext", I64)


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


def _tile(key: KernelKey, args: InMemory, vector: _Vector, number: Value) -> _Tile:
    """Also prefetches a later one."""
    run, start = number // args.run_tiles, number % args.run_tiles * lanes()
    elements = v.minimum(args.run_length - start, lanes())
    outer, inner = _divided(run * args.run_length + start, args.inner_length)
    last = (args.channels_last > 0).splat(lanes())
    channel, tap = v.where(last, inner, outer), v.where(last, outer, inner)
    targets = _times(tap, args.tap_bytes) + _times(channel >> int(key.pairs), args.term_bytes)
    packed = _places(vector.packed, targets + ((channel & 1) * (2 * key.pairs)).to(I64), elements)
    sources = _times(outer, args.outer_step) + _times(inner, args.inner_step)
    if key.transposes:
        stored = [memory.advanced(row, sources.lane(0)) for row in vector.stored]
    else:
        stored = _places(vector.stored[0], sources, elements)
    memory.prefetch(memory.advanced(v.joined(stored), args.stored_ahead), level=2)
    memory.prefetch(memory.advanced(v.joined(packed), args.packed_ahead), level=2)
    return _Tile(vector.filters, elements, stored, packed)


def _pack(key: KernelKey, tile: _Tile, scales: Value) -> None:
    length = tile.elements if key.transposes else tile.filters
    lines = [loaded(place, key.stored, length) for place in tile.stored]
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


def _unpack(key: KernelKey, tile: _Tile, args: InMemory) -> None:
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
def _move(key: KernelKey, call: Value, task: Value) -> None:
    args, (stored, scales, packed) = InMemory.of(Arguments, call), arrays_of(call, 3)
    shares = (args.tiles + args.task_tiles - 1) // args.task_tiles
    low, start = task // shares * args.task_vectors, task % shares * args.task_tiles
    stored = element_at(stored, key.stored)
    with counting(low, v.minimum(low + args.task_vectors, args.vectors)) as index:
        local = index % args.set_vectors * lanes()
        first = index // args.set_vectors * args.set_filters + local
        count = args.set_filters - local
        group, within = _divided(v.where(count > 0, first, 0), args.group_filters)
        column = index % args.panel_vectors * target().vector_bytes
        vector = _Vector(
            count,
            _places(
                stored, _times(group, args.group_step) + _times(within, args.filter_step), count
            ),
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


def packer(key: KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _move(key, call, task)

    return kernel
