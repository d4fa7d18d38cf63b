"""What a kernel does to its state. Each step is staged: it becomes a few instructions in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from . import memory
from . import vector as v
from .isa import target
from .places import Along, Columns, Pack, Rows, member_numbers, row_after, visit_site
from .reducers import State, select
from .site import Recipe, Site, Work
from .staging import staged
from .vector import F64, I32, I64, Value, where

#: The most columns that `across_stacked_columns` remembers. A power of two.
RING = 64


def total_blocks(lanes: int) -> int:
    """The most blocks whose totals `across_channels_long` keeps at once: 16 KiB of them."""
    return 2048 // lanes // target().members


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
    return _new_slots(types, total_blocks(lanes))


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
    """The targets of one vector, and the taps that they have left."""

    column: Value
    lanes: Along
    first: Value  # the least of any lane
    taps: Value  # of the lane with the most; 0 if there are no rows
    # Counted from `first`.
    lane_first: Value
    lane_last: Value


@staged
def chunk_at(work: Work, rows: Rows, index: Value) -> Chunk:
    recipe, job = work.recipe, work.job
    column = index * job.chunk
    end = v.minimum(column + job.chunk, job.target_row)
    first, taps = (work.table(name, index).to(I64) for name in ("chunk_first", "chunk_count"))
    lane_first, lane_last = (
        work.table(name, column, recipe.lanes).to(recipe.index)
        for name in ("lane_first", "lane_last")
    )
    return Chunk(column, Along(end), first, where(rows.taps > 0, taps, 0), lane_first, lane_last)


@staged
def after_batch(work: Work, chunk: Chunk) -> Chunk:
    distance = v.opaque(work.batch) * work.column_step
    return chunk._replace(
        first=chunk.first + distance,
        taps=chunk.taps - work.batch,
        lane_last=chunk.lane_last - distance,
    )


@staged
def next_tap(work: Work, index: Value) -> Value:
    return index + work.column_step


Strip = tuple[State, ...]


def _strip_vector(work: Work, pack: Pack, rows: Rows, column: Value, vector: int) -> State:
    return _column(
        work, pack, rows, column + vector * work.recipe.lanes, Along(work.job.source_row)
    )


LINE = 512


@staged
def new_line(work: Work) -> Slots:
    recipe = work.recipe
    elements = (recipe.number, recipe.index)[: recipe.reducer.sample_parts]
    count = (LINE // recipe.lanes + 3) * target().members
    return tuple(
        memory.address(Value(cgutils.alloca_once(v.builder(), v.shaped(x, recipe.lanes), count)), x)
        for x in elements
    )


def _in_line(line: Slots, at: Value, lanes: int) -> list[Value]:
    return [memory.address(x, x.type.pointee, member_numbers() * (LINE + 3 * lanes), at) for x in line]


@staged
def holds(work: Work, held: tuple[Value, Value], chunk: Chunk) -> Value:
    end = v.minimum(chunk.first + 2 * work.recipe.lanes, work.job.source_row)
    return (held[0] <= chunk.first) & (end <= held[1])


@staged
def stretch_from(work: Work, chunk: Chunk) -> tuple[Value, Value]:
    return chunk.first, v.minimum(chunk.first + LINE, work.job.source_row)


@staged
def read_vector(work: Work, pack: Pack, rows: Rows, column: Value) -> State:
    return _strip_vector(work, pack, rows, column, 0)


@staged
def stack_vector(work: Work, sample: State, pack: Pack, rows: Rows, column: Value) -> State:
    return work.recipe.reducer.stack(sample, _strip_vector(work, pack, rows, column, 0))


@staged
def keep_vector(line: Slots, at: Value, sample: State) -> None:
    for address, part in zip(_in_line(line, at, sample[0].lanes), sample, strict=True):
        memory.store(address, part)


@staged
def strip_at(work: Work, pack: Pack, rows: Rows, line: Slots, start: Value, column: Value) -> Strip:
    lanes = work.recipe.lanes
    if not work.recipe.stacks:
        return (_strip_vector(work, pack, rows, column, 0),)
    return tuple(
        tuple(memory.load(x, lanes) for x in _in_line(line, column - start + at, lanes))
        for at in (0, lanes)
    )


def _pick(work: Work, state: State | None, anchor: State, strip: Strip, chunk: Chunk, index: Value) -> State:
    """`state`, merged with the tap that each lane has at its `index` in the strip."""
    reducer = work.recipe.reducer
    sample = tuple(v.permute(index, *vectors) for vectors in zip(*strip, strict=True))
    term, exists = reducer.term(sample, anchor), chunk.lane_last >= index
    if state is None:  # a maximum that has no taps ignores its state
        return term
    return select(exists, reducer.merge(state, term), state)


@staged
def pick(
    work: Work, state: State, anchor: State, strip: Strip, chunk: Chunk, index: Value, fresh: Value
) -> State:
    def onto(state: State | None) -> State:
        return _pick(work, state, anchor, strip, chunk, index)

    if work.recipe.reducer.sums:
        return onto(state)
    return v.either(~fresh, lambda: onto(state), lambda: onto(None))


def _start(recipe: Recipe) -> State | None:
    """A maximum starts from its first tap. A sum that did so could come to -0.0."""
    return _identity(recipe, recipe.lanes) if recipe.reducer.sums else None


def _unrolled(bound: int, count: Value, state: State | None, step: Callable[[State | None, int], State], number: int = 0) -> State:
    """``state = step(state, number)``, `count` times, which is from 1 to `bound`."""
    state = step(state, number)
    if number + 1 == bound:
        return state
    return v.either(count > number + 1, lambda: _unrolled(bound, count, state, step, number + 1), lambda: state, likely=None)


@staged
def pick_window(work: Work, anchor: State, pack: Pack, window: Rows, chunk: Chunk) -> State:
    """All the taps of a chunk, which one strip holds."""
    recipe, rows, indices = work.recipe, [window], [chunk.lane_first]
    for _ in range(1, recipe.side):
        rows.append(row_after(work, rows[-1]))
        indices.append(indices[-1] + work.column_step)

    def picks(state: State | None, strip: Strip) -> State:
        def step(state: State | None, tap: int) -> State:
            return _pick(work, state, anchor, strip, chunk, indices[tap])

        return _unrolled(recipe.side, chunk.taps, state, step)

    def stacked(vector: int) -> State:
        def step(sample: State | None, row: int) -> State:
            below = _strip_vector(work, pack, rows[row], chunk.first, vector)
            return below if sample is None else recipe.reducer.stack(sample, below)

        return _unrolled(recipe.side, window.taps, None, step)

    def by_columns() -> State:
        low = stacked(0)
        return picks(_start(recipe), (low, v.either(work.job.strip > 1, lambda: stacked(1), lambda: low)))

    def by_rows() -> State:
        def step(state: State | None, row: int) -> State:
            return picks(state, (_strip_vector(work, pack, rows[row], chunk.first, 0),))

        return _unrolled(recipe.side, window.taps, _start(recipe), step)

    nothing = _identity(recipe, recipe.lanes)
    return v.either(chunk.taps > 0, by_columns if recipe.stacks else by_rows, lambda: nothing)


@staged
def take_window(work: Work, anchor: State, pack: Pack, window: Rows, columns: Columns, lanes: Any) -> State:
    recipe, rows = work.recipe, [window]
    for _ in range(1, recipe.side):
        rows.append(row_after(work, rows[-1]))

    def take_row(state: State | None, row: int) -> State:
        def take_tap(state: State | None, tap: int) -> State:
            position = rows[row].row, columns.first + work.column_step * tap
            term = recipe.reducer.term(visit_site(work, pack, "source", position, lanes, _read), anchor)
            return term if state is None else recipe.reducer.extend(state, term)

        return _unrolled(recipe.side, columns.taps, state, take_tap)

    nothing = _identity(recipe, recipe.lanes)
    return v.either((window.taps > 0) & (columns.taps > 0), lambda: _unrolled(recipe.side, window.taps, _start(recipe), take_row), lambda: nothing)
