"""States that a kernel keeps on the stack: a total per block, or a ring of stacked columns."""

from __future__ import annotations

from llvmlite import ir
from numba.core import cgutils

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.isa import target
from mxpool.jit.staging import staged
from mxpool.jit.vector import Value

from . import steps
from .places import member_numbers
from .reducers import State
from .site import Work

#: The most columns that `across_stacked_columns` remembers. A power of two.
RING = 64

#: An array for each part of a state.
Slots = tuple[Value, ...]


def new_slots(types: list[ir.Type], count: int) -> Slots:
    """Room for `count` states of every member."""
    return tuple(
        Value(cgutils.alloca_once(v.builder(), x, count * target().members)) for x in types
    )


def _addresses(slots: Slots, index: Value) -> list[Value]:
    return [
        memory.address(x, x.type.pointee, index * target().members, member_numbers()) for x in slots
    ]


def put(slots: Slots, index: Value, state: State) -> None:
    for address, value in zip(_addresses(slots, index), state, strict=True):
        v.each(v.builder().store, value, address)


def get(slots: Slots, index: Value) -> State:
    return tuple(v.each(v.builder().load, address) for address in _addresses(slots, index))


def most_blocks(lanes: int) -> int:
    """How many blocks `across_channels_long` keeps totals for at once: 16 KiB of them."""
    return 2048 // lanes // target().members


@staged
def block_totals(work: Work) -> Slots:
    return new_slots([x.type for x in steps.vector_total(work)], most_blocks(work.recipe.lanes))


total_at = staged(get)


@staged
def clear_total(work: Work, totals: Slots, index: Value) -> None:
    put(totals, index, steps.vector_total(work))


@staged
def add_to_total(work: Work, totals: Slots, index: Value, state: State) -> None:
    put(totals, index, work.recipe.reducer.extend(get(totals, index), state))


@staged
def column_ring(work: Work) -> Slots:
    return new_slots(work.recipe.sample_types, RING)


@staged
def keep_column(ring: Slots, column: Value, sample: State) -> None:
    put(ring, column & (RING - 1), sample)


@staged
def take_column(work: Work, state: State, anchor: State, ring: Slots, column: Value) -> State:
    reducer = work.recipe.reducer
    return reducer.merge(state, reducer.term(get(ring, column & (RING - 1)), anchor))
