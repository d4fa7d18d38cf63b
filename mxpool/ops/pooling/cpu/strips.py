"""Steps for lanes that run along a row.

A *chunk* is the targets of one vector. A *strip* is a vector or two of consecutive sources, from
which each lane picks its own taps. A *line* is a stretch of stacked source rows, on the stack.
"""

from __future__ import annotations

from typing import NamedTuple

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.staging import staged
from mxpool.jit.vector import I64, Value, where

from . import steps
from .places import Along, Pack, Rows, member_numbers
from .reducers import State, select
from .site import Work
from .slots import Slots, new_slots

#: The most vectors in a line. It has room for two more, for a strip that starts at its end.
LINE = 32

Strip = tuple[State, ...]
#: The source columns that a line holds, as (begin, end).
Stretch = tuple[Value, Value]


class LaneTaps(NamedTuple):
    """Each lane's next tap, as a position in a strip, and the position that its taps lie below."""

    next: Value
    end: Value


class Chunk(NamedTuple):
    column: Value
    lanes: Along
    first: Value  # where its strip starts
    taps: Value  # that the lane with the most has left; 0 if there are no rows
    taps_of_lanes: LaneTaps


@staged
def source_lanes(work: Work) -> Along:
    return Along(work.job.source_row)


@staged
def chunk_at(work: Work, rows: Rows, index: Value) -> Chunk:
    recipe, job = work.recipe, work.job
    column = index * job.chunk
    lanes = Along(v.minimum(column + job.chunk, job.target_row))
    first, taps = (work.table(name, index).to(I64) for name in ("chunk_first", "chunk_count"))
    ends = (work.table(x, column, recipe.lanes) for x in ("lane_first", "lane_end"))
    taps_of_lanes = LaneTaps(*(each.to(recipe.index) for each in ends))
    return Chunk(column, lanes, first, where(rows.taps > 0, taps, 0), taps_of_lanes)


@staged
def after_batch(work: Work, chunk: Chunk) -> Chunk:
    distance, taps = work.batch * work.column_step, chunk.taps_of_lanes
    return chunk._replace(
        first=chunk.first + distance,
        taps=chunk.taps - work.batch,
        taps_of_lanes=taps._replace(end=taps.end - distance),
    )


@staged
def next_taps(work: Work, taps: LaneTaps) -> LaneTaps:
    return taps._replace(next=taps.next + work.column_step)


def picked(work: Work, state: State | None, anchor: State, strip: Strip, taps: LaneTaps) -> State:
    """`state`, if any, merged with the next tap of each lane that has one."""
    reducer = work.recipe.reducer
    sample = tuple(v.permute(taps.next, *vectors) for vectors in zip(*strip, strict=True))
    term = reducer.term(sample, anchor)
    if state is None:  # a maximum, which ignores its state in lanes that have no taps
        return term
    return select(taps.next < taps.end, reducer.merge(state, term), state)


@staged
def pick(
    work: Work, state: State, anchor: State, strip: Strip, taps: LaneTaps, fresh: Value
) -> State:
    """As `picked`, where `fresh` says that `state` is still the identity."""

    def onto(state: State | None) -> State:
        return picked(work, state, anchor, strip, taps)

    if work.recipe.reducer.sums:
        return onto(state)
    return v.either(~fresh, lambda: onto(state), lambda: onto(None))


@staged
def new_line(work: Work) -> Slots:
    return new_slots(work.recipe.sample_types, LINE + 2)


def _in_line(line: Slots, position: Value) -> list[Value]:
    vector = line[0].type.pointee
    member = member_numbers() * ((LINE + 2) * vector.count)
    return [memory.address(x, x.type.pointee.element, member, position) for x in line]


@staged
def holds(work: Work, held: Stretch, chunk: Chunk) -> Value:
    end = v.minimum(chunk.first + 2 * work.recipe.lanes, work.job.source_row)
    return (held[0] <= chunk.first) & (end <= held[1])


@staged
def stretch_from(work: Work, chunk: Chunk) -> Stretch:
    return chunk.first, v.minimum(
        chunk.first + work.job.strip * work.recipe.lanes, work.job.source_row
    )


@staged
def keep(line: Slots, position: Value, sample: State) -> None:
    for address, part in zip(_in_line(line, position), sample, strict=True):
        memory.store(address, part)


@staged
def strip_at(work: Work, pack: Pack, rows: Rows, line: Slots, begin: Value, chunk: Chunk) -> Strip:
    """From the line, which starts at column `begin`, or else from one source row."""
    if not work.recipe.stacks:
        return (steps.read_column(work, pack, rows, chunk.first, source_lanes(work)),)
    lanes, position = work.recipe.lanes, chunk.first - begin
    return tuple(
        tuple(memory.load(x, lanes) for x in _in_line(line, position + at)) for at in (0, lanes)
    )
