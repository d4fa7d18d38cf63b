"""What a kernel does to a reducer's state. Each function becomes a few instructions in place."""

from __future__ import annotations

from functools import partial
from typing import Any

from llvmlite import ir

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.isa import target
from mxpool.jit.staging import staged
from mxpool.jit.vector import F64, I32, Value

from .access import RowLanes, visit_position
from .cursors import RegisterBlock, Rows, vector_numbers
from .frame import Frame, KernelKey
from .reducers import Position, State, select

#: The most columns that `across_stacked_columns` remembers. A power of two.
RING = 64

#: An array for each part of a state.
StateArray = tuple[Value, ...]


def _filled(state: State, lanes: int) -> State:
    """Broadcast to every vector and lane, so that a state keeps one type around a loop."""
    unroll = target().unroll
    return tuple(Value(*x.splat(lanes).registers * (unroll // len(x.registers))) for x in state)


def _empty(key: KernelKey, lanes: int, wide: bool) -> State:
    number = F64 if wide and key.reducer.reduction.sums else key.number
    zeros = v.constant(0, number), v.constant(0, key.index)
    return _filled(key.reducer.identity(*zeros), lanes)


def read_sample(frame: Frame, position: Position) -> State:
    return _filled(frame.key.reducer.read(position), frame.key.lanes)


@staged
def identity(frame: Frame) -> State:
    return _empty(frame.key, frame.key.lanes, wide=False)


@staged
def anchor_at(frame: Frame, regs: RegisterBlock, row: Value, column: Value, lanes: Any) -> State:
    return visit_position(frame, regs, "target", (row, column), lanes, frame.key.reducer.anchor)


@staged
def take(
    frame: Frame,
    state: State | None,
    anchor: State,
    regs: RegisterBlock,
    row: Value,
    column: Value,
    lanes: Any,
) -> State:
    """`state`, if any, extended by the sources at one position."""
    reducer = frame.key.reducer
    sample = visit_position(
        frame, regs, "source", (row, column), lanes, partial(read_sample, frame)
    )
    term = reducer.term(sample, anchor)
    if state is None:
        return term
    extended = reducer.extend(state, term)
    if not isinstance(lanes, RowLanes):
        return extended
    return select(memory.first_lanes(lanes.end - column, frame.key.lanes), extended, state)


@staged
def write(
    frame: Frame, state: State, regs: RegisterBlock, row: Value, column: Value, lanes: Any
) -> None:
    finish = partial(frame.key.reducer.write, state=state)
    visit_position(frame, regs, "target", (row, column), lanes, finish)


# Columns: each is reduced over the rows once, for every window that holds it


@staged
def read_column(frame: Frame, regs: RegisterBlock, rows: Rows, column: Value, lanes: Any) -> State:
    def read(position: Position) -> State:
        return _filled(frame.key.reducer.column(position, rows.target), frame.key.lanes)

    visit = read if frame.key.stacks else partial(read_sample, frame)
    return visit_position(frame, regs, "source", (rows.row, column), lanes, visit)


@staged
def stack_column(
    frame: Frame, sample: State, regs: RegisterBlock, rows: Rows, column: Value, lanes: Any
) -> State:
    return frame.key.reducer.stack(sample, read_column(frame, regs, rows, column, lanes))


# Totals: long sums move from the accumulator to float64 every few terms


def vector_total(frame: Frame) -> State:
    return _empty(frame.key, frame.key.lanes, wide=True)


@staged
def scalar_total(frame: Frame) -> State:
    return _empty(frame.key, 0, wide=True)


@staged
def add_lanes(frame: Frame, total: State, state: State) -> State:
    """`total`, merged with every lane of `state`."""
    merge, unroll, lanes = frame.key.reducer.merge, target().unroll, frame.key.lanes
    # Each round halves the lanes of each state. While there are several vectors, two fold into one.
    width = lanes
    while width > 1:
        half = width // 2
        if len(state[0].registers) > 1:
            pairs = [(x[::2], x[1::2]) for x in state]
            low = [i for i in range(2 * lanes) if i % width < half]
        else:
            pairs = [(x, x) for x in state]
            low = [i for i in range(state[0].lanes) if i % width < half]
        halves = [tuple(a.shuffle([i + at for i in low], b) for a, b in pairs) for at in (0, half)]
        state, width = merge(*halves), half

    def spread(x: Value) -> Value:
        return Value(*(v.builder().extract_element(x.only, I32(m)) for m in range(unroll)))

    return merge(total, tuple(map(spread, state)))


# States in memory: a total per block of channels, or a ring of stacked columns


def new_array(types: list[ir.Type], count: int) -> StateArray:
    """Room for `count` states."""
    return tuple(memory.local_array(x, count * target().unroll) for x in types)


def _addresses(array: StateArray, index: Value) -> list[Value]:
    return [
        memory.address(x, x.type.pointee, index * target().unroll, vector_numbers()) for x in array
    ]


def store_state(array: StateArray, index: Value, state: State) -> None:
    for address, value in zip(_addresses(array, index), state, strict=True):
        v.each(v.builder().store, value, address)


def load_state(array: StateArray, index: Value) -> State:
    return tuple(v.each(v.builder().load, address) for address in _addresses(array, index))


def most_blocks(lanes: int) -> int:
    """How many blocks `across_channels_long` keeps totals for at once: 16 KiB of them."""
    return 2048 // lanes // target().unroll


@staged
def block_totals(frame: Frame) -> StateArray:
    return new_array([x.type for x in vector_total(frame)], most_blocks(frame.key.lanes))


total_at = staged(load_state)


@staged
def clear_total(frame: Frame, totals: StateArray, index: Value) -> None:
    store_state(totals, index, vector_total(frame))


@staged
def add_to_total(frame: Frame, totals: StateArray, index: Value, state: State) -> None:
    store_state(totals, index, frame.key.reducer.extend(load_state(totals, index), state))


@staged
def column_ring(frame: Frame) -> StateArray:
    return new_array(frame.key.sample_types, RING)


@staged
def store_column(ring: StateArray, column: Value, sample: State) -> None:
    store_state(ring, column & (RING - 1), sample)


@staged
def take_column(
    frame: Frame, state: State, anchor: State, ring: StateArray, column: Value
) -> State:
    reducer = frame.key.reducer
    return reducer.merge(state, reducer.term(load_state(ring, column & (RING - 1)), anchor))
