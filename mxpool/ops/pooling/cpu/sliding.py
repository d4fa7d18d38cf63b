"""A separable reducer over a tile, at a cost that does not depend on the windows' size.

It takes one axis after another, the last first, so that of equal maxima the first in row-major
order wins. Along an axis a window is cut at a *split*, which many windows share::

    sources   a b c d e | f g h i       Each source is combined once with those up to the split,
    window        c d e | f g           and once with those from the split on. A window is one
    window          d e | f g h         *suffix* and one *prefix*.

That is van Herk's, and Gil and Werman's, method. Nothing is subtracted, so a sum is as accurate as
tap by tap, and an infinity or a NaN reaches only its own windows.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from mxpool.jit import vector as v
from mxpool.jit.control import Variable, counting, when
from mxpool.jit.staging import staged
from mxpool.jit.vector import I64, Operand, Value, where

from . import accumulate as a
from .frame import Frame, KernelKey
from .reducers import State
from .tiles import COLUMNS, RANK, ROWS, Tile, TileAxis, rooms_of, row_of, states_in, tiles_of


class Window(NamedTuple):
    """A row of the table `tile_windows`, which has each tile's in the order that it takes them."""

    #: These count from the start of the tile. `end` is a step past the last tap.
    target: Any
    first: Any
    end: Any
    #: Whether it cannot share a split with the window before it.
    restarts: Any


def _slide(
    tile: Tile,
    axis_number: Operand,
    suffixes: a.StateArray,
    load: Callable[[Value], State],
    store: Callable[[Value, State], None],
) -> None:
    """Along one line of the tile of targets, given how to load a source and to store a target."""
    frame, reducer, identity = tile.frame, tile.frame.key.reducer, a.identity(tile.frame)
    axis, targets = row_of(frame, "tile_axes", TileAxis, axis_number), tile.along(axis_number)
    running = [Variable(part) for part in identity]
    split, ready = (Variable(v.constant(0, I64)) for _ in range(2))

    def state() -> State:
        return tuple(part.value for part in running)

    def keep(new: State) -> None:
        for part, value in zip(running, new, strict=True):
            part.value = value

    first = axis.windows + targets.start
    with counting(first, first + targets.size) as number:
        window = row_of(frame, "tile_windows", Window, number)
        with when((window.restarts > 0) | (window.first > split.value), likely=False):
            keep(identity)
            with counting(axis.step, window.end - window.first + 1, axis.step) as distance:
                keep(reducer.prepend(state(), load(window.end - distance)))
                a.store_state(suffixes, distance, state())
            keep(identity)
            split.value = ready.value = window.end
        with counting(ready.value, window.end, axis.step) as position:
            keep(reducer.extend(state(), load(position)))
        ready.value = window.end
        suffix = a.load_state(suffixes, split.value - window.first)
        store(window.target, reducer.extend(suffix, state()))


@staged
def reduce_tile(key: KernelKey, call: Value, task: Value) -> None:
    """The first axis that it takes is read from the arrays, and the last is written to them."""
    frame = Frame.of(key, call)
    (source, result), rooms, rank = tiles_of(frame, task), rooms_of(frame), frame.args.tile_rank
    _, sheets, suffixes = (states_in(frame, room) for room in rooms)
    a.store_state(suffixes, v.constant(0, I64), a.identity(frame))
    (depth, rows, _), (_, height, width) = (
        [each.size for each in t.ranges] for t in (source, result)
    )

    read = source.staged(rooms[0]).accessor()
    with counting(0, depth) as level, counting(0, rows) as row:
        line = (level * rows + row) * width
        _slide(
            result,
            COLUMNS,
            suffixes,
            lambda column: a.read_sample(frame, read(level, row, column)),
            lambda column, state: a.store_state(sheets, line + column, state),
        )

    deep = rank == RANK
    with when(deep), counting(0, depth) as level, counting(0, width) as column:
        _slide(
            result,
            ROWS,
            suffixes,
            lambda row: a.load_state(sheets, (level * rows + row) * width + column),
            lambda row, state: a.store_state(
                states_in(frame, rooms[0]), (level * height + row) * width + column, state
            ),
        )

    full, free = (v.each(v.builder().select, deep, *pair) for pair in (rooms[:2], rooms[1::-1]))
    states, staging = states_in(frame, full), result.staged(free)
    with when(rank == 1):
        staging.write(partial(a.load_state, states))
    write, lines = staging.accessor(), where(deep, height, 1)
    with when(rank > 1), counting(0, lines) as row, counting(0, width) as column:
        _slide(
            result,
            RANK - rank,
            suffixes,
            lambda index: a.load_state(states, (index * lines + row) * width + column),
            lambda index, state: key.reducer.write(
                write(where(deep, index, 0), where(deep, row, index), column), state
            ),
        )
    result.unstage(free)
