"""A whole small window as straight-line code. Loops over it would cost more than its taps do."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from mxpool.jit import vector as v
from mxpool.jit.staging import staged
from mxpool.jit.vector import Value

from . import steps, strips
from .places import Columns, Pack, Rows, next_row
from .reducers import State
from .site import Work
from .strips import Chunk, Strip

Step = Callable[[State | None, Any], Any]


def _fold(step: Step, state: State | None, items: list[Any], count: Value, done: int = 0) -> State:
    """``state = step(state, item)`` for the first `count` items, which must be at least one."""
    after: State = step(state, items[done])
    done += 1
    if done == len(items):
        return after
    return v.either(
        count > done, lambda: _fold(step, after, items, count, done), lambda: after, likely=None
    )


def _sequence(work: Work, first: Any, following: Callable[[Work, Any], Any]) -> list[Any]:
    """As many items as a side of the window can have."""
    later = range(1, work.recipe.side)
    return list(accumulate(later, lambda item, _: following(work, item), initial=first))


def _start(work: Work) -> State | None:
    """A maximum starts from its first tap. A sum that did so could come to -0.0."""
    return steps.identity(work) if work.recipe.reducer.sums else None


@staged
def take_all(
    work: Work, anchor: State, pack: Pack, window: Rows, columns: Columns, lanes: Any
) -> State:
    """The state of a target whose lanes are channels."""
    rows = _sequence(work, window, next_row)
    taps = _sequence(work, columns.first, lambda _, column: column + work.column_step)

    def take_row(state: State | None, at: Rows) -> State:
        def take(state: State | None, column: Value) -> Any:
            return steps.take(work, state, anchor, pack, at.row, column, lanes)

        return _fold(take, state, taps, columns.taps)

    return v.either(
        (window.taps > 0) & (columns.taps > 0),
        lambda: _fold(take_row, _start(work), rows, window.taps),
        lambda: steps.identity(work),
    )


@staged
def pick_all(work: Work, anchor: State, pack: Pack, window: Rows, chunk: Chunk) -> State:
    """The state of a chunk whose taps all lie in one strip."""
    rows, sources = _sequence(work, window, next_row), strips.source_lanes(work)
    taps = _sequence(work, chunk.taps_of_lanes, strips.next_taps)

    def pick_from(state: State | None, strip: Strip) -> State:
        def pick(state: State | None, at: strips.LaneTaps) -> State:
            return strips.picked(work, state, anchor, strip, at)

        return _fold(pick, state, taps, chunk.taps)

    def stacked(column: Value) -> State:
        def stack(sample: State | None, at: Rows) -> Any:
            if sample is None:
                return steps.read_column(work, pack, at, column, sources)
            return steps.stack_column(work, sample, pack, at, column, sources)

        return _fold(stack, None, rows, window.taps)

    def by_columns() -> State:
        low, middle = stacked(chunk.first), chunk.first + work.recipe.lanes
        high = v.either(work.job.strip > 1, lambda: stacked(middle), lambda: low)
        return pick_from(_start(work), (low, high))

    def by_rows() -> State:
        def pick_row(state: State | None, at: Rows) -> State:
            return pick_from(state, (steps.read_column(work, pack, at, chunk.first, sources),))

        return _fold(pick_row, _start(work), rows, window.taps)

    taken = by_columns if work.recipe.stacks else by_rows
    return v.either(chunk.taps > 0, taken, lambda: steps.identity(work))
