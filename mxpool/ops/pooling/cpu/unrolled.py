"""A whole small window as straight-line code. Loops over it would cost more than its taps do."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from mxpool.jit.control import either
from mxpool.jit.staging import staged
from mxpool.jit.vector import Value

from . import accumulate, permutes
from .cursors import Columns, RegisterBlock, Rows, next_row
from .frame import Frame
from .permutes import Chunk, Strip
from .reducers import State

_Fold = Callable[[State | None, Any], Any]


def _fold(step: _Fold, state: State | None, items: list[Any], count: Value, done: int = 0) -> State:
    """``state = step(state, item)`` for the first `count` items, which must be at least one."""
    after: State = step(state, items[done])
    done += 1
    if done == len(items):
        return after
    return either(
        count > done, lambda: _fold(step, after, items, count, done), lambda: after, likely=None
    )


def _sequence(frame: Frame, first: Any, following: Callable[[Frame, Any], Any]) -> list[Any]:
    """As many items as a side of the window can have."""
    later = range(1, frame.key.side)
    return list(itertools.accumulate(later, lambda item, _: following(frame, item), initial=first))


def _start(frame: Frame) -> State | None:
    """A maximum starts from its first tap. A sum that did so could come to -0.0."""
    return accumulate.identity(frame) if frame.key.reducer.reduction.sums else None


@staged
def take_all(
    frame: Frame, anchor: State, regs: RegisterBlock, window: Rows, columns: Columns, lanes: Any
) -> State:
    """The state of a target whose lanes are channels."""
    rows = _sequence(frame, window, next_row)
    taps = _sequence(frame, columns.first, lambda _, column: column + frame.column_step)

    def take_row(state: State | None, at: Rows) -> State:
        def take(state: State | None, column: Value) -> Any:
            return accumulate.take(frame, state, anchor, regs, at.row, column, lanes)

        return _fold(take, state, taps, columns.taps)

    return either(
        (window.taps > 0) & (columns.taps > 0),
        lambda: _fold(take_row, _start(frame), rows, window.taps),
        lambda: accumulate.identity(frame),
    )


@staged
def pick_all(frame: Frame, anchor: State, regs: RegisterBlock, window: Rows, chunk: Chunk) -> State:
    """The state of a chunk whose taps all lie in one strip."""
    rows, sources = _sequence(frame, window, next_row), permutes.source_lanes(frame)
    taps = _sequence(frame, chunk.taps_of_lanes, permutes.next_taps)

    def pick_from(state: State | None, strip: Strip) -> State:
        def pick(state: State | None, at: permutes.LaneTaps) -> State:
            return permutes.picked(frame, state, anchor, strip, at)

        return _fold(pick, state, taps, chunk.taps)

    def stacked(column: Value) -> State:
        def stack(sample: State | None, at: Rows) -> Any:
            if sample is None:
                return accumulate.read_column(frame, regs, at, column, sources)
            return accumulate.stack_column(frame, sample, regs, at, column, sources)

        return _fold(stack, None, rows, window.taps)

    def by_columns() -> State:
        low, middle = stacked(chunk.first), chunk.first + frame.key.lanes
        high = either(frame.args.strip > 1, lambda: stacked(middle), lambda: low)
        return pick_from(_start(frame), (low, high))

    def by_rows() -> State:
        def pick_row(state: State | None, at: Rows) -> State:
            sample = accumulate.read_column(frame, regs, at, chunk.first, sources)
            return pick_from(state, (sample,))

        return _fold(pick_row, _start(frame), rows, window.taps)

    taken = by_columns if frame.key.stacks else by_rows
    return either(chunk.taps > 0, taken, lambda: accumulate.identity(frame))
