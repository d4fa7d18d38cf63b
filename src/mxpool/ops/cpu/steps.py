"""What a kernel does to its state. Each step is staged: it becomes a few instructions in place."""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from . import memory
from . import vector as v
from .isa import target
from .places import Along, Pack, Rows, member_numbers, visit_site
from .reducers import State, select
from .site import Recipe, Site, Work
from .staging import staged
from .vector import F64, I32, I64, Value, where

#: The most channels whose totals `across_channels_long` keeps at once: 16 KiB of them.
TOTAL_CHANNELS = 2048
#: The most columns that `across_stacked_columns` remembers. A power of two.
RING = 64


def strip_vectors(recipe: Recipe) -> int:
    """How many vectors of a source row `along_rows` holds at once."""
    return 2 if recipe.stacks else 1


# States


def _filled(state: State, lanes: int) -> State:
    """With every member and lane spelled out, so that a state keeps one type around a loop."""
    members = target().members
    return tuple(Value(*x.splat(lanes).members * (members // len(x.members))) for x in state)


def _identity(recipe: Recipe, lanes: int, wide: bool = False) -> State:
    number = F64 if wide and recipe.reducer.sums else recipe.number
    zeros = v.constant(0, number), v.constant(0, recipe.index)
    return _filled(recipe.reducer.identity(*zeros), lanes)


def _read(site: Site) -> State:
    return _filled(site.work.recipe.reducer.read(site), site.work.recipe.lanes)


def _column(work: Work, pack: Pack, rows: Rows, column: Value, lanes: Any) -> State:
    def read(site: Site) -> State:
        return _filled(work.recipe.reducer.column(site, rows.target), work.recipe.lanes)

    return visit_site(
        work, pack, "source", (rows.row, column), lanes, read if work.recipe.stacks else _read
    )


@staged
def identity(work: Work) -> State:
    return _identity(work.recipe, work.recipe.lanes)


@staged
def anchor_at(work: Work, pack: Pack, row: Value, column: Value, lanes: Any) -> State:
    return visit_site(work, pack, "target", (row, column), lanes, work.recipe.reducer.anchor)


@staged
def take(
    work: Work, state: State, anchor: State, pack: Pack, row: Value, column: Value, lanes: Any
) -> State:
    """`state`, extended by the sources at one site."""
    reducer = work.recipe.reducer
    sample = visit_site(work, pack, "source", (row, column), lanes, _read)
    extended = reducer.extend(state, reducer.term(sample, anchor))
    if not isinstance(lanes, Along):
        return extended
    return select(memory.first_lanes(lanes.end - column, work.recipe.lanes), extended, state)


@staged
def write(work: Work, state: State, pack: Pack, row: Value, column: Value, lanes: Any) -> None:
    finish = work.recipe.reducer.write
    visit_site(work, pack, "target", (row, column), lanes, lambda site: finish(site, state))


# States on the stack

Slots = tuple[Value, ...]


def _new_slots(types: list[ir.Type], count: int) -> Slots:
    return tuple(
        Value(cgutils.alloca_once(v.builder(), x, count * target().members)) for x in types
    )


def _addresses(slots: Slots, index: Value) -> list[Value]:
    return [
        memory.address(x, x.type.pointee, index * target().members, member_numbers()) for x in slots
    ]


def _set_slot(slots: Slots, index: Value, state: State) -> None:
    for address, value in zip(_addresses(slots, index), state, strict=True):
        v.each(v.builder().store, value, address)


def _slot(slots: Slots, index: Value) -> State:
    return tuple(v.each(v.builder().load, address) for address in _addresses(slots, index))


# Totals: long sums move from the accumulator to float64 every few terms


@staged
def scalar_total(work: Work) -> State:
    return _identity(work.recipe, 0, wide=True)


@staged
def add_lanes(work: Work, total: State, state: State) -> State:
    """`total`, merged with every lane of `state`."""
    merge, members, lanes = work.recipe.reducer.merge, target().members, work.recipe.lanes
    # Each round halves every member's lanes. While there are several vectors, two share the result.
    width = lanes
    while width > 1:
        half = width // 2
        if len(state[0].members) > 1:
            pairs = [(x[::2], x[1::2]) for x in state]
            low = [i for i in range(2 * lanes) if i % width < half]
        else:
            pairs = [(x, x) for x in state]
            low = [i for i in range(state[0].lanes) if i % width < half]
        halves = [tuple(a.shuffle([i + at for i in low], b) for a, b in pairs) for at in (0, half)]
        state, width = merge(*halves), half

    def spread(x: Value) -> Value:
        return Value(*(v.builder().extract_element(x.only, I32(m)) for m in range(members)))

    return merge(total, tuple(map(spread, state)))


@staged
def block_totals(work: Work) -> Slots:
    """Room for a total per block."""
    lanes = work.recipe.lanes
    types = [x.type for x in _identity(work.recipe, lanes, wide=True)]
    return _new_slots(types, TOTAL_CHANNELS // lanes // target().members)


total_at = staged(_slot)


@staged
def clear_total(work: Work, totals: Slots, index: Value) -> None:
    _set_slot(totals, index, _identity(work.recipe, work.recipe.lanes, wide=True))


@staged
def add_to_total(work: Work, totals: Slots, index: Value, state: State) -> None:
    _set_slot(totals, index, work.recipe.reducer.extend(_slot(totals, index), state))


# Stacked columns: each is reduced over the rows once, and kept for every window that holds it


read_column = staged(_column)


@staged
def stack_column(
    work: Work, sample: State, pack: Pack, rows: Rows, column: Value, lanes: Any
) -> State:
    return work.recipe.reducer.stack(sample, _column(work, pack, rows, column, lanes))


@staged
def column_ring(work: Work) -> Slots:
    recipe = work.recipe
    elements = (recipe.number, recipe.index)[: recipe.reducer.sample_parts]
    return _new_slots([v.shaped(element, recipe.lanes) for element in elements], RING)


@staged
def keep_column(ring: Slots, column: Value, sample: State) -> None:
    _set_slot(ring, column & (RING - 1), sample)


@staged
def take_column(work: Work, state: State, anchor: State, ring: Slots, column: Value) -> State:
    reducer = work.recipe.reducer
    return reducer.merge(state, reducer.term(_slot(ring, column & (RING - 1)), anchor))


# Strips: consecutive elements of a source row, from which each lane picks its own taps


class Chunk(NamedTuple):
    """The targets of one vector."""

    column: Value
    lanes: Along
    first: Value  # the least of any lane
    taps: Value  # of the lane with the most; 0 if there are no rows
    lane_first: Value  # less `first`
    lane_taps: Value


@staged
def chunk_at(work: Work, rows: Rows, index: Value) -> Chunk:
    recipe, job = work.recipe, work.job
    column = index * job.chunk
    end = v.minimum(column + job.chunk, job.target_row)
    first, taps = (work.table(name, index) for name in ("chunk_first", "chunk_count"))
    lane_first, lane_taps = (
        work.table(name, column, recipe.lanes) for name in ("column_first", "column_count")
    )
    lane_first, lane_taps = (lane_first - first).to(recipe.index), lane_taps.to(recipe.index)
    taps = where(rows.taps > 0, taps.to(I64), 0)
    return Chunk(column, Along(end), first.to(I64), taps, lane_first, lane_taps)


Strip = tuple[State, ...]


def _strip_vector(work: Work, pack: Pack, rows: Rows, column: Value, vector: int) -> State:
    return _column(
        work, pack, rows, column + vector * work.recipe.lanes, Along(work.job.source_row)
    )


@staged
def read_strip(work: Work, pack: Pack, rows: Rows, column: Value) -> Strip:
    low = _strip_vector(work, pack, rows, column, 0)
    if strip_vectors(work.recipe) == 1:
        return (low,)
    return low, v.either(
        work.job.strip > 1, lambda: _strip_vector(work, pack, rows, column, 1), lambda: low
    )


@staged
def stack_strip(work: Work, strip: Strip, pack: Pack, rows: Rows, column: Value) -> Strip:
    def stacked(vector: int) -> State:
        return work.recipe.reducer.stack(
            strip[vector], _strip_vector(work, pack, rows, column, vector)
        )

    return stacked(0), v.either(work.job.strip > 1, lambda: stacked(1), lambda: strip[1])


@staged
def pick(
    work: Work, state: State, anchor: State, strip: Strip, chunk: Chunk, first: Value, tap: Value
) -> State:
    """`state`, merged with each lane's `tap`, out of a strip that starts at its tap `first`."""
    reducer = work.recipe.reducer
    index = chunk.lane_first + (tap - first) * work.job.column_step
    sample = tuple(v.permute(index, *vectors) for vectors in zip(*strip, strict=True))
    term = reducer.term(sample, anchor)

    def merged() -> State:
        return select(chunk.lane_taps > tap, reducer.merge(state, term), state)

    # A maximum starts from its first tap. Where there is none, it ignores its state.
    return merged() if reducer.sums else v.either(tap > 0, merged, lambda: term)
