"""What a kernel does to its state. Each step is staged: it becomes a few instructions in place."""

from __future__ import annotations

from typing import Any

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.isa import target
from mxpool.jit.staging import staged
from mxpool.jit.vector import F64, I32, Value

from .places import Along, Pack, Rows, visit_site
from .reducers import State, select
from .site import Recipe, Site, Work


def _filled(state: State, lanes: int) -> State:
    """With every member and lane spelled out, so that a state keeps one type around a loop."""
    members = target().members
    return tuple(Value(*x.splat(lanes).members * (members // len(x.members))) for x in state)


def _empty(recipe: Recipe, lanes: int, wide: bool) -> State:
    number = F64 if wide and recipe.reducer.sums else recipe.number
    zeros = v.constant(0, number), v.constant(0, recipe.index)
    return _filled(recipe.reducer.identity(*zeros), lanes)


def _read(site: Site) -> State:
    return _filled(site.work.recipe.reducer.read(site), site.work.recipe.lanes)


@staged
def identity(work: Work) -> State:
    return _empty(work.recipe, work.recipe.lanes, wide=False)


@staged
def anchor_at(work: Work, pack: Pack, row: Value, column: Value, lanes: Any) -> State:
    return visit_site(work, pack, "target", (row, column), lanes, work.recipe.reducer.anchor)


@staged
def take(
    work: Work,
    state: State | None,
    anchor: State,
    pack: Pack,
    row: Value,
    column: Value,
    lanes: Any,
) -> State:
    """`state`, if any, extended by the sources at one site."""
    reducer = work.recipe.reducer
    term = reducer.term(visit_site(work, pack, "source", (row, column), lanes, _read), anchor)
    if state is None:
        return term
    extended = reducer.extend(state, term)
    if not isinstance(lanes, Along):
        return extended
    return select(memory.first_lanes(lanes.end - column, work.recipe.lanes), extended, state)


@staged
def write(work: Work, state: State, pack: Pack, row: Value, column: Value, lanes: Any) -> None:
    finish = work.recipe.reducer.write
    visit_site(work, pack, "target", (row, column), lanes, lambda site: finish(site, state))


# Columns: each is reduced over the rows once, for every window that holds it


@staged
def read_column(work: Work, pack: Pack, rows: Rows, column: Value, lanes: Any) -> State:
    def read(site: Site) -> State:
        return _filled(work.recipe.reducer.column(site, rows.target), work.recipe.lanes)

    visit = read if work.recipe.stacks else _read
    return visit_site(work, pack, "source", (rows.row, column), lanes, visit)


@staged
def stack_column(
    work: Work, sample: State, pack: Pack, rows: Rows, column: Value, lanes: Any
) -> State:
    return work.recipe.reducer.stack(sample, read_column(work, pack, rows, column, lanes))


# Totals: long sums move from the accumulator to float64 every few terms


def vector_total(work: Work) -> State:
    return _empty(work.recipe, work.recipe.lanes, wide=True)


@staged
def scalar_total(work: Work) -> State:
    return _empty(work.recipe, 0, wide=True)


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
