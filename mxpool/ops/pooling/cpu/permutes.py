"""Picks taps out of a row by permutes, for lanes that are neighbouring targets.

A *chunk* is the targets of one vector. A *strip* is a vector or two of consecutive sources, from
which each lane picks its own taps. A *line* is a buffer that holds a stretch of columns, each
already reduced over the window's rows.
"""

from __future__ import annotations

from typing import NamedTuple

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import either
from mxpool.jit.staging import staged
from mxpool.jit.vector import I64, Value, where

from . import accumulate
from .access import RowLanes
from .accumulate import StateArray, new_array
from .cursors import RegisterBlock, Rows, vector_numbers
from .frame import Frame
from .reducers import State, select

#: The most vectors in a line. It has room for two more, for a strip that starts at its end.
LINE = 32

Strip = tuple[State, ...]
#: The source columns that a line holds, as (begin, end).
Stretch = tuple[Value, Value]


class LaneTaps(NamedTuple):
    """Each lane's next tap, as a position in a strip, and the position just past its last tap."""

    next: Value
    end: Value


class Chunk(NamedTuple):
    column: Value
    lanes: RowLanes
    first: Value  # where its strip starts
    taps: Value  # the most that any lane has left; 0 if there are no rows
    taps_of_lanes: LaneTaps


@staged
def source_lanes(frame: Frame) -> RowLanes:
    return RowLanes(frame.args.source_row)


@staged
def chunk_at(frame: Frame, rows: Rows, index: Value) -> Chunk:
    key, args = frame.key, frame.args
    column = index * args.chunk
    lanes = RowLanes(v.minimum(column + args.chunk, args.target_row))
    first, taps = (frame.table(name, index).to(I64) for name in ("chunk_first", "chunk_count"))
    ends = (frame.table(x, column, key.lanes) for x in ("lane_first", "lane_end"))
    taps_of_lanes = LaneTaps(*(each.to(key.index) for each in ends))
    return Chunk(column, lanes, first, where(rows.taps > 0, taps, 0), taps_of_lanes)


@staged
def after_batch(frame: Frame, chunk: Chunk) -> Chunk:
    distance, taps = frame.batch * frame.column_step, chunk.taps_of_lanes
    return chunk._replace(
        first=chunk.first + distance,
        taps=chunk.taps - frame.batch,
        taps_of_lanes=taps._replace(end=taps.end - distance),
    )


@staged
def next_taps(frame: Frame, taps: LaneTaps) -> LaneTaps:
    return taps._replace(next=taps.next + frame.column_step)


def picked(frame: Frame, state: State | None, anchor: State, strip: Strip, taps: LaneTaps) -> State:
    """`state`, if any, merged with the next tap of each lane that has one."""
    reducer = frame.key.reducer
    sample = tuple(v.permute(taps.next, *vectors) for vectors in zip(*strip, strict=True))
    term = reducer.term(sample, anchor)
    if state is None:  # a maximum, which ignores its state in lanes that have no taps
        return term
    return select(taps.next < taps.end, reducer.merge(state, term), state)


@staged
def pick(
    frame: Frame, state: State, anchor: State, strip: Strip, taps: LaneTaps, fresh: Value
) -> State:
    """As `picked`, where `fresh` says that `state` is still the identity."""

    def onto(state: State | None) -> State:
        return picked(frame, state, anchor, strip, taps)

    if frame.key.reducer.reduction.sums:
        return onto(state)
    return either(~fresh, lambda: onto(state), lambda: onto(None))


@staged
def new_line(frame: Frame) -> StateArray:
    return new_array(frame.key.sample_types, LINE + 2)


def _in_line(line: StateArray, position: Value) -> list[Value]:
    starts = vector_numbers() * ((LINE + 2) * line[0].type.pointee.count)
    return [memory.address(x, x.type.pointee.element, starts, position) for x in line]


@staged
def holds(frame: Frame, held: Stretch, chunk: Chunk) -> Value:
    """Whether the line has the chunk's next strip."""
    end = v.minimum(chunk.first + 2 * frame.key.lanes, frame.args.source_row)
    return (held[0] <= chunk.first) & (end <= held[1])


@staged
def stretch_from(frame: Frame, chunk: Chunk) -> Stretch:
    end = chunk.first + frame.args.strip * frame.key.lanes
    return chunk.first, v.minimum(end, frame.args.source_row)


@staged
def store_in_line(line: StateArray, position: Value, sample: State) -> None:
    for address, part in zip(_in_line(line, position), sample, strict=True):
        memory.store(address, part)


@staged
def strip_at(
    frame: Frame, regs: RegisterBlock, rows: Rows, line: StateArray, begin: Value, chunk: Chunk
) -> Strip:
    """From the line, which starts at column `begin`, or else from one source row."""
    if not frame.key.stacks:
        return (accumulate.read_column(frame, regs, rows, chunk.first, source_lanes(frame)),)
    lanes, position = frame.key.lanes, chunk.first - begin
    return tuple(
        tuple(memory.load(x, lanes) for x in _in_line(line, position + at)) for at in (0, lanes)
    )
