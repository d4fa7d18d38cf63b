"""Splits a global window, so that a few large planes can keep a team busy::

    target = merge(reduce(split 0), reduce(split 1), ...)

The kernels see each split as a target column. Its total goes to the call's scratch memory, and the
thread that finishes last merges them all, in a fixed order.
"""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from mxpool.core.launch import SCRATCH_BYTES, SPLITS, WORD
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.control import counting, either, when
from mxpool.jit.isa import target
from mxpool.jit.memory import word
from mxpool.jit.staging import staged
from mxpool.jit.vector import I8, I64, Value

from . import accumulate, tasks
from .access import ChannelLanes
from .accumulate import load_state, store_state
from .arguments import Task
from .cursors import RegisterBlock
from .frame import Frame
from .reducers import State, select
from .tap_tables import Gather
from .tasks import BandStep, Blocking, Extents

#: The least that a split should read.
_SPLIT_BYTES = 2**17
#: With this many register blocks, threads have enough to share as it is.
_MANY_BLOCKS = 8
#: Splits start at multiples of this, so that vectors are as aligned in each as in the first.
_ALIGNMENT = 64


class Splits(NamedTuple):
    blocking: Blocking
    band: BandStep
    tables: dict[str, np.ndarray]


def cut(gather: Gather, extents: Extents) -> Splits | None:
    """None unless it pays. The splits depend on the shape alone, and so the sums do too."""
    if not gather.is_one_window:
        return None
    whole, unroll = tasks.without_bands(extents), target().unroll
    if whole.volume >= _MANY_BLOCKS:
        return None
    banded = tasks.is_wasteful(whole, extents) and 2 * extents.planes * extents.vectors <= SPLITS
    windows = extents.planes * (extents.vectors if banded else whole.parts[0].blocks[1])
    count = min(SPLITS // windows, gather.traffic // whole.volume // _SPLIT_BYTES)
    if count < 2:
        return None
    length = gather.columns.sources
    if banded:  # a split covers the same stretch of every band; the last has what follows them
        size = length // unroll & -_ALIGNMENT
        first = np.append(np.arange(count - 1) * size // (count - 1) & -_ALIGNMENT, unroll * size)
        end = np.append(first[1:-1], [size, length])
        task = Task((0, extents.planes), (0, 1), (0, count - 1), (0, extents.vectors))
        blocking = Blocking([task._replace(banded=True), task._replace(columns=(count - 1, count))])
    else:
        size, first = 0, np.arange(count) * length // count & -_ALIGNMENT
        end = np.append(first[1:], length)
        blocking = tasks.without_bands(extents._replace(columns=count))
    tables = {
        "column_first": first.astype(np.int32),
        "column_count": (end - first).astype(np.int32),
    }
    return Splits(blocking, BandStep(sources=size), tables)


@staged
def write(
    frame: Frame,
    total: State,
    regs: RegisterBlock,
    group: Value,
    row: Value,
    column: Value,
    lanes: Any,
) -> None:
    """As `accumulate.write`, but a split's total waits for the others."""

    def alone() -> tuple[State, Value, Value, Value]:
        return total, column, regs.code_shift, v.constant(1, v.I1)

    def with_others() -> tuple[State, Value, Value, Value]:
        window = group * frame.args.blocks + (lanes.block if isinstance(lanes, ChannelLanes) else 0)
        whole, complete = _merged(frame, _of_all_bands(frame, total, regs), window, column)
        return whole, v.constant(0, I64), regs.code_shift * 0, complete

    state, at, code_shift, complete = either(frame.args.splits == 1, alone, with_others)
    with when(complete, likely=True):
        accumulate.write(frame, state, regs._replace(code_shift=code_shift), row, at, lanes)


def _of_all_bands(frame: Frame, total: State, regs: RegisterBlock) -> State:
    """`total`, or if the vectors are bands, the merge of them all in every vector."""
    reducer = frame.key.reducer
    shifted = reducer.with_codes_shifted(total, regs.code_shift)
    bands = (tuple(x[vector] for x in shifted) for vector in range(target().unroll))
    return select(regs.banded, reduce(reducer.merge, bands), total)


def _merged(frame: Frame, total: State, window: Value, split: Value) -> tuple[State, Value]:
    """The window's total, and whether this split completed it."""
    splits, scratch = frame.args.splits, word(frame.call, WORD["scratch"], I8.as_pointer())
    first, share = window * splits, SCRATCH_BYTES // len(total)
    totals = tuple(
        memory.address(memory.address(scratch, I8, part * share), x.type)
        for part, x in enumerate(total)
    )
    store_state(totals, first + split, total)
    earlier = memory.fetch_increment(memory.address(frame.call, I64, WORD["arrivals"], window))
    complete = earlier == splits - 1
    with counting(0, v.where(complete, splits - 1, 0)) as index:
        so_far, later = (load_state(totals, at) for at in (first, first + index + 1))
        store_state(totals, first, frame.key.reducer.merge(so_far, later))
    return either(complete, lambda: load_state(totals, first), lambda: total), complete
