"""Picks the kernel for a pass, by estimating what each would cost."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..windows import ceil_div
from .gather import Gather
from .isa import target
from .steps import RING, strip_vectors

#: The most terms that one float32 register adds up before they move to a float64 total.
MAX_CHAIN = 256
#: Windows with more taps than this are read in memory order.
_MANY_TAPS = 64


class Strategy(NamedTuple):
    name: str
    #: Roughly, the vector instructions per target row.
    cost: float
    batch: int = 1
    #: Columns to a vector.
    pixels: int = 1
    strip: int = 1


def choose(gather: Gather, inner: int) -> Strategy:
    reducer, lanes = gather.recipe.reducer, gather.recipe.lanes
    taps, targets = gather.row_taps * gather.column_taps, gather.columns.targets
    vectors = ceil_div(inner, lanes)
    cost = targets * vectors * (taps * 1.5 + 4)
    if side := gather.recipe.side:
        options = [Strategy("across_channels_unrolled", cost)]
        if 2 * inner <= lanes and max(gather.row_taps, gather.column_taps) <= side:
            options += (
                each._replace(name="along_rows_unrolled")
                for each in _chunks(gather, inner)
                if each.batch >= gather.column_taps
            )
        return min(options, key=_rank)
    chain = gather.row_taps + gather.column_taps if gather.recipe.stacks else taps
    short = chain <= MAX_CHAIN or not reducer.sums
    # Batches of taps take turns at each block. From main memory, only strict order is fast.
    batch = 64 if vectors <= target().members else 8 if gather.cached else 1
    totals = targets * vectors * gather.row_taps * ceil_div(gather.column_taps, max(batch, 8)) * 6
    options = [Strategy("across_channels_long", cost + totals, batch)]
    if not gather.recipe.overlapping:
        if taps <= _MANY_TAPS and (batch > 1 or gather.column_taps <= 8 or gather.backward):
            options.append(Strategy("across_channels", cost))
    elif short and gather.column_taps <= RING and gather.columns.step == 1:
        stacking = gather.columns.sources * (gather.row_taps * 1.5 + 2)
        cost = vectors * (stacking + targets * (gather.column_taps * 1.5 + 4))
        options.append(Strategy("across_stacked_columns", cost))
    if 2 * inner <= lanes and short:
        options += _chunks(gather, inner)
    if inner == 1 and gather.columns.step == 1:
        cost = targets * (gather.row_taps * ceil_div(gather.column_taps, lanes) * 1.5 + 12)
        options.append(Strategy("along_windows", cost, batch=64))
    return min(options, key=_rank)


def _rank(option: Strategy) -> tuple[float, int]:
    return option.cost, -option.pixels


def _chunks(gather: Gather, inner: int) -> list[Strategy]:
    """The ways to cut a row. More targets to a vector leave less of a strip for their taps."""
    lanes, step = gather.recipe.lanes, gather.columns.step
    options, spreads = [], _spreads(gather, lanes // inner)
    for vectors in range(1, strip_vectors(gather.recipe) + 1):
        room = vectors * lanes // inner
        for pixels, spread in enumerate(spreads, 1):
            if spread < room:
                batch = (room - 1 - spread) // step + 1
                reads = ceil_div(gather.column_taps, batch) * (gather.row_taps * vectors * 2 + 2)
                picks = gather.column_taps * (1 if gather.recipe.stacks else gather.row_taps) * 2.5
                stacking = 0
                if gather.recipe.stacks and not gather.recipe.side:
                    reads = ceil_div(gather.column_taps, batch) * 6
                    stacking = ceil_div(gather.columns.sources * inner, lanes) * (gather.row_taps * 2 + 2)
                cost = stacking + ceil_div(gather.columns.targets, pixels) * (reads + picks + 6)
                options.append(Strategy("along_rows", cost, batch, pixels, vectors))
    return options


def _spreads(gather: Gather, pixels: int) -> list[int]:
    """At index `n`, a bound on how far apart the first taps of ``n + 1`` neighbours lie."""
    first = gather.columns.first[gather.columns.size > 0]
    spreads = [0]
    for distance in range(1, min(pixels, gather.columns.targets)):
        apart = np.abs(first[distance:] - first[:-distance]).max(initial=0)
        spreads.append(max(spreads[-1], int(apart)))
    return spreads
