"""A global window that is cut into pieces, so that a few large planes can keep a team busy.

Each piece stands where a target column would. Its total goes to the call's scratch memory, and
whichever thread brings the last one merges them all, in their own order.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.core import cgutils

from ..launch import PIECES, SCRATCH_BYTES, WORD
from . import memory, slots, steps
from . import vector as v
from .places import Across, Pack
from .reducers import State
from .site import Work, word
from .staging import staged
from .vector import I8, I64, Value

#: The least that a piece should read.
_PIECE_BYTES = 2**17
#: With this many packs, threads have enough to share as it is.
_MANY_PACKS = 8


def count(packs: int, windows: int, traffic: int) -> int:
    """How many to cut. It depends on the shape alone, and so the sums do too."""
    if packs >= _MANY_PACKS:
        return 1
    return max(1, min(PIECES // windows, traffic // packs // _PIECE_BYTES))


def tables(length: int, pieces: int) -> dict[str, np.ndarray]:
    edges = np.arange(pieces + 1, dtype=np.int64) * length // pieces
    edges[:-1] &= -64  # so that vectors are as aligned in every piece as in the first
    return {
        "column_first": edges[:-1].astype(np.int32),
        "column_count": np.diff(edges).astype(np.int32),
    }


@staged
def write(
    work: Work, total: State, pack: Pack, group: Value, row: Value, column: Value, lanes: Any
) -> None:
    """As `steps.write`, but a piece's total waits for the others."""

    def pooled() -> tuple[State, Value, Value]:
        window = group * work.job.blocks + (lanes.block if isinstance(lanes, Across) else 0)
        return _merged(work, total, window, column)

    def alone() -> tuple[State, Value, Value]:
        return total, column, v.constant(1, v.I1)

    total_, column_, complete = v.either(work.job.pieces == 1, alone, pooled)
    with v.builder().if_then(complete.only, likely=True):
        steps.write(work, total_, pack, row, column_, lanes)


def _merged(work: Work, total: State, window: Value, piece: Value) -> tuple[State, Value, Value]:
    """The window's total and its column, and whether this piece completed it."""
    pieces, scratch = work.job.pieces, word(work.call, WORD["scratch"], I8.as_pointer())
    first, share = window * pieces, SCRATCH_BYTES // len(total)
    kept = tuple(
        memory.address(memory.address(scratch, I8, part * share), x.type)
        for part, x in enumerate(total)
    )
    slots.put(kept, first + piece, total)
    complete = memory.count_off(memory.address(work.call, I64, WORD["arrivals"], window))
    complete = complete == pieces - 1
    with cgutils.for_range(v.builder(), v.where(complete, pieces - 1, 0).only) as loop:
        later = slots.get(kept, first + Value(loop.index) + 1)
        slots.put(kept, first, work.recipe.reducer.merge(slots.get(kept, first), later))
    whole = v.either(complete, lambda: slots.get(kept, first), lambda: total)
    return whole, v.constant(0, I64), complete
