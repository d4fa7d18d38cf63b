"""Picks the kernel for a pass, by estimating what each would cost."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mxpool.core.layout import ceil_div
from mxpool.jit.isa import target

from ..problem import MAX_CHAIN
from .accumulate import RING
from .permutes import LINE
from .tap_tables import Gather

#: Windows with more taps than this are read in memory order.
_MANY_TAPS = 64


class Strategy(NamedTuple):
    name: str
    #: Roughly, the vector instructions per target row.
    cost: float
    #: Column taps that are handled together.
    batch: int = 1
    #: Columns to a vector.
    pixels: int = 1
    #: Vectors of a source row that are stacked at once.
    strip: int = 1

    @property
    def has_totals(self) -> bool:
        return self.name in ("across_channels_long", "along_windows")


def choose(gather: Gather, inner: int) -> Strategy:
    options = _small(gather, inner) if gather.key.side else _any_size(gather, inner)
    return min(options, key=lambda option: (option.cost, -option.pixels))


def _tap_by_tap(gather: Gather, inner: int) -> Strategy:
    vectors = gather.columns.targets * ceil_div(inner, gather.key.lanes)
    return Strategy("across_channels", vectors * (gather.row_taps * gather.column_taps * 1.5 + 4))


def _small(gather: Gather, inner: int) -> Iterator[Strategy]:
    yield _tap_by_tap(gather, inner)
    yield from (each for each in _chunked(gather, inner) if each.batch >= gather.column_taps)


def _any_size(gather: Gather, inner: int) -> Iterator[Strategy]:
    key, plain = gather.key, _tap_by_tap(gather, inner)
    rows, columns, targets = gather.row_taps, gather.column_taps, gather.columns.targets
    vectors, dense = ceil_div(inner, key.lanes), gather.columns.step == 1
    chain = rows + columns if key.stacks else rows * columns
    short = chain <= MAX_CHAIN or not key.reducer.reduction.sums
    # A batch of taps is read for one block of channels after another. Out of cache, only strict
    # memory order, a batch of 1, is fast.
    batch = 64 if vectors <= target().unroll else 8 if gather.cached else 1
    totals = targets * vectors * rows * ceil_div(columns, max(batch, 8)) * 6
    yield Strategy("across_channels_long", plain.cost + totals, batch)
    if not key.overlapping:
        if rows * columns <= _MANY_TAPS and (batch > 1 or columns <= 8 or gather.backward):
            yield plain
    elif short and dense and columns <= RING:
        stacking = gather.columns.sources * (rows * 1.5 + 2)
        yield Strategy(
            "across_stacked_columns", vectors * (stacking + targets * (columns * 1.5 + 4))
        )
    if short:
        yield from _chunked(gather, inner)
    if inner == 1 and dense:
        cost = targets * (rows * ceil_div(columns, key.lanes) * 1.5 + 12)
        yield Strategy("along_windows", cost, batch=64)


def _chunked(gather: Gather, inner: int) -> Iterator[Strategy]:
    """The ways to cut a row. More targets to a vector leave less of a strip for their taps."""
    key, (_, _, step, sources) = gather.key, gather.columns
    if 2 * inner > key.lanes:
        return
    rows, columns = gather.row_taps, gather.column_taps
    per_vector, picks = rows * 2 + 2, columns * (1 if key.stacks else rows) * 2.5 + 6
    shares_line = 2 * columns * step * inner <= LINE * key.lanes
    widths = [1] if not key.stacks else [1, 2] if key.side else [2, *[LINE] * shares_line]
    spreads = _spreads(gather, key.lanes // inner)
    for strip in widths:
        room = min(strip, 2) * key.lanes // inner
        for pixels, spread in enumerate(spreads, 1):
            if spread >= room:
                break
            batch = (room - 1 - spread) // step + 1
            chunks = ceil_div(gather.columns.targets, pixels)
            reads = chunks * ceil_div(columns, batch)
            stacked = ceil_div(sources * inner, key.lanes) if strip == LINE else reads * strip
            cost = stacked * per_vector + chunks * picks + (0 if key.side else reads * 4)
            yield Strategy("along_rows", cost, batch, pixels, strip)


def _spreads(gather: Gather, pixels: int) -> list[int]:
    """At index `n`, a bound on how far apart the first taps of ``n + 1`` neighbours lie."""
    first = gather.columns.first[gather.columns.size > 0]
    spreads = [0]
    for distance in range(1, min(pixels, gather.columns.targets)):
        apart = np.abs(first[distance:] - first[:-distance]).max(initial=0)
        spreads.append(max(spreads[-1], int(apart)))
    return spreads
