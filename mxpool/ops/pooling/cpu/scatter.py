"""A maximum's gradient over a tile: each window's gradient is added to its winner.

Neighbouring windows mostly have the same winner, so each lane first sums a run of them, within
a row. The sums are then added one by one, in the windows' order.
"""

from __future__ import annotations

from llvmlite import ir

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.blocks import Block
from mxpool.jit.control import Variable, counting, either
from mxpool.jit.isa import target
from mxpool.jit.staging import staged
from mxpool.jit.vector import F32, I32, I64, Value, where

from . import accumulate as a
from .access import Access
from .cursors import vector_numbers
from .frame import Frame, KernelKey
from .tiles import (
    COLUMNS,
    DEPTH,
    RANK,
    ROWS,
    Tile,
    TileAxis,
    part_of,
    rooms_of,
    row_of,
    states_in,
    tiles_of,
)

#: Argmax codes that differ by less than this are taken apart exactly in float32.
EXACT_CODES = 2**20


def _winners(access: Access, argmax: Value, windows: list[Value], result: Tile) -> Value:
    """Each lane's position in the tile, or the one just past it if the winner is outside."""
    frame, rest = access.frame, (argmax - access.tag()).to(I32)
    if frame.key.reducer.reduction.argmax_dtype == "uint8":
        rest = rest & 0xFF

    def along(number: int, rest: Value, index: Value, inside: Value) -> tuple[Value, ...]:
        axis, tap = row_of(frame, "tile_axes", TileAxis, number), rest
        if number != COLUMNS:
            tap = ((rest.to(F32) + 0.5) * (v.constant(1, F32) / axis.code_weight.to(F32))).to(I32)
            rest = rest - tap * axis.code_weight.to(I32)
        first = frame.table("tile_windows", axis.windows + windows[number], element=I64)
        start, size, _ = result.ranges[number]
        place = tap + (first - start).to(I32)
        return rest, index * size.to(I32) + place, inside & place.below(size.to(I32))

    zeros = rest & 0
    start = rest, zeros, zeros == 0
    found = either(frame.args.tile_rank < RANK, lambda: start, lambda: along(DEPTH, *start), None)
    _, index, inside = along(COLUMNS, *along(ROWS, *found))
    return where(inside, index, result.positions.to(I32))


def _append(lists: list[Value], count: Variable, chosen: Value, run: tuple[Value, Value]) -> None:
    """The chosen lanes of the sums and their places. Where that is slow, the others too, as 0."""
    added = v.constant(chosen.lanes, I64)
    if target().name == "AVX-512":
        run = _compressed(run[0], chosen), _compressed(run[1], chosen)
        flags = Value(v.builder().bitcast(chosen.only, ir.IntType(chosen.lanes)))
        added = v.math("ctpop", flags.cast("zext", I64))
    else:
        run = where(chosen, run[0], 0.0), run[1]
    for start, part in zip(lists, run, strict=True):
        memory.store(memory.advanced(start, count.value), part)
    count.value += added


def _compressed(value: Value, chosen: Value) -> Value:
    name, zeros = f"llvm.x86.avx512.mask.compress.{v.type_name(value.type)}", value.type(None)
    return Value(v.call(name, value.type, value.only, zeros, chosen.only))


@staged
def scatter_tile(key: KernelKey, call: Value, task: Value) -> None:
    frame, vectors = Frame.of(key, call), range(target().unroll)
    (source, result), rooms = tiles_of(frame, task), rooms_of(frame)
    # The runs that have ended: their sums, and the elements of the tile that those go to.
    ended = [
        memory.address(part_of(frame, rooms[1], part), element)
        for part, element in enumerate((key.number, I32))
    ]
    count, own = Variable(v.constant(0, I64)), Block(v.constant(0, I64), key.lanes, len(vectors))
    sums, places = own.filled(0, key.number), own.filled(0, I32)

    own_lanes = v.iota(I32, key.lanes) + vector_numbers() * key.lanes

    def end_runs(chosen: Value) -> None:
        for n in vectors:
            _append(ended, count, chosen[n], (sums.value[n], places.value[n]))

    read = source.staged(rooms[0]).accessor()
    with source.each_position() as position:
        dy, argmax = key.reducer.read(access := read(*position))
        windows = [each.start + index for each, index in zip(source.ranges, position, strict=True)]
        winners = _winners(access, argmax, windows, result) * result.pitch + own_lanes
        goes_on = (winners == places.value) & (position[COLUMNS] > 0)
        end_runs(~goes_on)
        sums.value, places.value = where(goes_on, sums.value + dy, dy), winners
    end_runs(places.value >= 0)

    totals = memory.address(rooms[0], key.number)
    memory.clear(totals, (result.positions + 1) * len(vectors) * target().vector_bytes)
    with counting(0, count.value) as index:
        term, place = (memory.load(memory.advanced(each, index)) for each in ended)
        total = memory.advanced(totals, place)
        memory.store(total, memory.load(total) + term)
    result.staged(rooms[1]).write(lambda index: a.load_state(states_in(frame, rooms[0])[:1], index))
    result.unstage(rooms[1])
