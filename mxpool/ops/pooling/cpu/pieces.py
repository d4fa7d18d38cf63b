"""A global window that is cut into pieces, so that a few large planes can keep a team busy.

Each piece stands where a target column would. Its total goes to the call's scratch memory, and
whichever thread brings the last one merges them all, in their own order.
"""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils

from mxpool.core.launch import PIECES, SCRATCH_BYTES, WORD
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.isa import target
from mxpool.jit.memory import word
from mxpool.jit.staging import staged
from mxpool.jit.vector import I8, I64, Value

from . import boxes, slots, steps
from .boxes import Band, Extents, Packing
from .gather import Gather
from .places import Across, Box, Pack
from .reducers import State, select
from .site import Work

#: The least that a piece should read.
_PIECE_BYTES = 2**17
#: With this many packs, threads have enough to share as it is.
_MANY_PACKS = 8
#: Pieces start at multiples of this, so that vectors are as aligned in each as in the first.
_ALIGNMENT = 64


class Pieces(NamedTuple):
    packing: Packing
    band: Band
    tables: dict[str, np.ndarray]


def cut(gather: Gather, extents: Extents) -> Pieces | None:
    """If it pays. The pieces depend on the shape alone, and so the sums do too."""
    if not gather.is_one_window:
        return None
    whole, members = boxes.without_bands(extents), target().members
    if whole.packs >= _MANY_PACKS:
        return None
    banded = boxes.is_wasteful(whole, extents) and 2 * extents.planes * extents.vectors <= PIECES
    windows = extents.planes * (extents.vectors if banded else whole.parts[0].blocks[1])
    count = min(PIECES // windows, gather.traffic // whole.packs // _PIECE_BYTES)
    if count < 2:
        return None
    length = gather.columns.sources
    if banded:  # every piece but the last, which has what is left over, is one of each band
        size = length // members & -_ALIGNMENT
        first = np.append(np.arange(count - 1) * size // (count - 1) & -_ALIGNMENT, members * size)
        end = np.append(first[1:-1], [size, length])
        box = Box((0, extents.planes), (0, 1), (0, count - 1), (0, extents.vectors))
        packing = Packing([box._replace(banded=True), box._replace(columns=(count - 1, count))])
    else:
        size, first = 0, np.arange(count) * length // count & -_ALIGNMENT
        end = np.append(first[1:], length)
        packing = boxes.without_bands(extents._replace(columns=count))
    tables = {
        "column_first": first.astype(np.int32),
        "column_count": (end - first).astype(np.int32),
    }
    return Pieces(packing, Band(sources=size), tables)


@staged
def write(
    work: Work, total: State, pack: Pack, group: Value, row: Value, column: Value, lanes: Any
) -> None:
    """As `steps.write`, but a piece's total waits for the others."""

    def alone() -> tuple[State, Value, Value, Value]:
        return total, column, pack.key_shift, v.constant(1, v.I1)

    def with_others() -> tuple[State, Value, Value, Value]:
        window = group * work.job.blocks + (lanes.block if isinstance(lanes, Across) else 0)
        whole, complete = _merged(work, _of_all_bands(work, total, pack), window, column)
        return whole, v.constant(0, I64), pack.key_shift * 0, complete

    state, at, key_shift, complete = v.either(work.job.pieces == 1, alone, with_others)
    with v.builder().if_then(complete.only, likely=True):
        steps.write(work, state, pack._replace(key_shift=key_shift), row, at, lanes)


def _of_all_bands(work: Work, total: State, pack: Pack) -> State:
    """`total`, or if members are bands, their merged totals in each."""
    reducer = work.recipe.reducer
    shifted = reducer.with_keys_shifted(total, pack.key_shift)
    bands = (tuple(x[member] for x in shifted) for member in range(target().members))
    return select(pack.banded, reduce(reducer.merge, bands), total)


def _merged(work: Work, total: State, window: Value, piece: Value) -> tuple[State, Value]:
    """The window's total, and whether this piece completed it."""
    pieces, scratch = work.job.pieces, word(work.call, WORD["scratch"], I8.as_pointer())
    first, share = window * pieces, SCRATCH_BYTES // len(total)
    kept = tuple(
        memory.address(memory.address(scratch, I8, part * share), x.type)
        for part, x in enumerate(total)
    )
    slots.put(kept, first + piece, total)
    earlier = memory.count_off(memory.address(work.call, I64, WORD["arrivals"], window))
    complete = earlier == pieces - 1
    with cgutils.for_range(v.builder(), v.where(complete, pieces - 1, 0).only) as loop:
        later = slots.get(kept, first + Value(loop.index) + 1)
        slots.put(kept, first, work.recipe.reducer.merge(slots.get(kept, first), later))
    return v.either(complete, lambda: slots.get(kept, first), lambda: total), complete
