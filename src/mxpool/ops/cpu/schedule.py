"""Picks the kernel for a pass over one view of memory, and writes its job."""

from __future__ import annotations

import math
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ..launch import Launch
from ..plan import Pass, Plan
from ..windows import ceil_div
from . import kernels, team
from .compiler import native
from .geometry import Geometry, Taps, outer, with_long_rows
from .isa import target
from .job import Job
from .reducers import reducer_for
from .site import Recipe
from .steps import TOTAL_CHANNELS, strip_vectors

#: The most terms that one float32 register adds up before they move to a float64 total.
MAX_CHAIN = 256
#: Windows with more taps than this are read in memory order.
_MANY_TAPS = 64
#: Traffic beyond this will not be in a core's own caches, and is prefetched this far ahead.
_CACHED_BYTES = 2**21
_AHEAD_BYTES = 2**12


@cache
def _compiled(recipe: Recipe) -> dict[str, int]:
    """Every strategy at once, so that no later size or format has to wait for the compiler."""
    return {make.__name__: native(make(recipe), recipe) for make in kernels.STRATEGIES}


class Chunks(NamedTuple):
    """How `along_rows` cuts a row."""

    pixels: int  # per vector
    batch: int  # taps that one strip serves
    cost: float  # per row, in vector instructions


class Schedule:
    """One pass of a plan. What does not depend on the memory format is worked out once."""

    def __init__(self, plan: Plan, geometry: Geometry, pass_: Pass) -> None:
        backward = pass_ is Pass.BACKWARD
        self.plan = plan
        self.geometry = geometry
        self.recipe = Recipe(reducer_for(plan.params, pass_), plan.dtype)
        self.axes = with_long_rows(geometry.axes, backward)
        *above, self.columns = (x.taps.transposed() if backward else x.taps for x in self.axes)
        one = Taps(np.zeros(1, np.int64), np.ones(1, np.int64), 1, 1)
        self.depth, self.height = (one, one, *above)[-2:]
        self.row_taps = int(self.depth.count.max() * self.height.count.max())
        self.column_taps = int(self.columns.count.max())

    def strategy(self, inner: int) -> str:
        return self._choose(inner * self.geometry.trailing)[0]

    def launch(self, inner: int) -> Launch:
        planes = self.plan.outer(inner) * self.geometry.leading
        inner *= self.geometry.trailing
        strategy, chunks = self._choose(inner)
        lanes, members = self.recipe.lanes, target().members
        tables = {**self._row_tables, **self._column_tables}
        columns, column_step, chunk, batch = self.columns.targets, self.columns.step, 1, 64
        channels = inner
        if chunks:
            tables.update(self._element_tables(inner, chunks.pixels))
            columns, column_step = len(tables["chunk_first"]), column_step * inner
            chunk, batch, channels = chunks.pixels * inner, chunks.batch, 1

        # A pack is several vectors of one plane's channels if that wastes no more than planes do.
        vectors = ceil_div(channels, lanes)
        by_planes = ceil_div(planes, members) * vectors < planes * ceil_div(vectors, members) * 0.8
        by_planes = by_planes or vectors == 1
        groups = ceil_div(planes, members) if by_planes else planes
        block_channels = lanes if by_planes else lanes * members
        blocks = ceil_div(channels, block_channels)
        if strategy == "across_channels_long" and blocks > 1:
            batch = 8

        rows = self.depth.targets * self.height.targets
        source_row, target_row = self.columns.sources * inner, self.columns.targets * inner
        source_plane = self.depth.sources * self.height.sources * source_row
        itemsize = self.plan.dtype.itemsize
        traffic = planes * (source_plane + rows * target_row) * itemsize
        extents = (groups, rows, columns, blocks)
        box = _box(extents, traffic, TOTAL_CHANNELS // (lanes * members))
        boxes = math.prod(map(ceil_div, extents, box))
        # Prefetch one target row ahead, unless the windows are so large that this would leave L1.
        advance = source_plane // rows if self.row_taps <= 4 else 0
        ahead = _AHEAD_BYTES // itemsize if traffic > _CACHED_BYTES else 0
        job = Job(
            _compiled(self.recipe)[strategy],
            boxes,
            *extents,
            *box,
            planes=planes,
            channels=channels,
            member_planes=groups if by_planes else 0,
            block_channels=block_channels,
            member_channels=0 if by_planes else lanes,
            source_plane=source_plane,
            source_row=source_row,
            target_plane=rows * target_row,
            target_row=target_row,
            depth_step=self.depth.step * self.height.sources,
            row_step=self.height.step,
            column_step=column_step,
            source_ahead=min(max(advance, ahead), 8 * ahead),
            target_ahead=0,
            chunk=chunk,
            batch=batch,
        )
        threads = max(1, min(boxes, traffic // team.THREAD_BYTES))
        return Launch(team.entry(), job.to_bytes(tables), threads, can_add=True)

    def _choose(self, inner: int) -> tuple[str, Chunks | None]:
        reducer, lanes = self.recipe.reducer, self.recipe.lanes
        taps = self.row_taps * self.column_taps
        if 2 * inner <= lanes:
            chain = self.row_taps + self.column_taps if reducer.separable else taps
            chunks = self._chunks(inner) if chain <= MAX_CHAIN or not reducer.sums else None
            if inner == 1 and self.columns.step == 1:
                per_window = self.row_taps * ceil_div(self.column_taps, lanes) * 1.5 + 12
                if chunks is None or self.columns.targets * per_window < chunks.cost:
                    return "along_windows", None
            if chunks:
                return "along_rows", chunks
        return "across_channels_long" if taps > _MANY_TAPS else "across_channels", None

    def _chunks(self, inner: int) -> Chunks:
        """The cheapest cut. More targets to a vector leave less of a strip for their taps."""
        step = self.columns.step
        vectors = strip_vectors(self.recipe)
        room = vectors * self.recipe.lanes // inner
        options = []
        for pixels, spread in enumerate(self._spreads[: self.recipe.lanes // inner], 1):
            if spread < room:
                batch = (room - 1 - spread) // step + 1
                reads = ceil_div(self.column_taps, batch) * (self.row_taps * vectors * 1.5 + 2)
                picks = self.column_taps * (1 if vectors == 2 else self.row_taps) * 2.5
                cost = ceil_div(self.columns.targets, pixels) * (reads + picks + 4)
                options.append(Chunks(pixels, batch, cost))
        return min(reversed(options), key=lambda option: option.cost)

    @cached_property
    def _spreads(self) -> list[int]:
        """At index `n`, a bound on how far apart the first taps of ``n + 1`` neighbours lie."""
        first = self.columns.first[self.columns.count > 0]
        spreads = [0]
        for distance in range(1, min(self.recipe.lanes, self.columns.targets)):
            apart = np.abs(first[distance:] - first[:-distance]).max(initial=0)
            spreads.append(max(spreads[-1], int(apart)))
        return spreads

    @cached_property
    def _row_tables(self) -> dict[str, np.ndarray]:
        depth, height = self.depth, self.height
        return {
            "row_first": _int32(outer(np.add, [depth.first * height.sources, height.first])),
            "row_depth": _int32(depth.count.repeat(height.targets)),
            "row_height": _int32(np.tile(height.count, depth.targets)),
            **self._tags("row", slice(-1)),
        }

    @cached_property
    def _column_tables(self) -> dict[str, np.ndarray]:
        return {
            "column_first": _int32(self.columns.first),
            "column_count": _int32(self.columns.count),
            **self._tags("column", slice(-1, None)),
        }

    @cached_property
    def _axis_tags(self) -> list[tuple[np.ndarray | None, np.ndarray | None]]:
        return [self.recipe.reducer.tags(axis) for axis in self.axes]

    def _tags(self, name: str, axes: slice) -> dict[str, np.ndarray]:
        tables = {}
        for side, tags in zip(
            ("source", "target"), zip(*self._axis_tags, strict=True), strict=True
        ):
            if tags[0] is None:
                continue
            if self.recipe.reducer.tags_multiply:
                table = outer(np.multiply, tags[axes]).astype(self.recipe.accumulator)
            else:
                table = _int32(np.maximum(outer(np.add, tags[axes]), -1))
            tables[f"{side}_{name}_tag"] = table
        return tables

    def _element_tables(self, inner: int, pixels: int) -> dict[str, np.ndarray]:
        """The column tables with an entry per element of a row, and those of its chunks."""
        first, count, _, sources = self.columns
        tables = {name: table.repeat(inner) for name, table in self._column_tables.items()}
        tables["column_first"] = _int32(outer(np.add, [first * inner, np.arange(inner)]))
        starts = np.arange(0, len(first), pixels)
        least = np.minimum.reduceat(np.where(count > 0, first, sources), starts)
        tables["chunk_first"] = _int32(least * inner)
        tables["chunk_count"] = _int32(np.maximum.reduceat(count, starts))
        return tables


def _int32(table: np.ndarray) -> np.ndarray:
    return table.astype(np.int32)


def _box(extents: tuple[int, ...], traffic: int, max_blocks: int) -> tuple[int, ...]:
    """A box of about `team.BOX_BYTES`, filled from the innermost axis out and dividing evenly."""
    budget = max(1, math.prod(extents) * team.BOX_BYTES // traffic)
    *others, blocks = extents
    # Cutting the channels breaks up contiguous reads, so do it only to give threads work.
    wanted = ceil_div(min(traffic // team.THREAD_BYTES, team.PARTS) or 1, math.prod(others))
    box = [ceil_div(blocks, max(wanted, ceil_div(blocks, max_blocks)))]
    for extent in reversed(others):
        budget = max(1, budget // box[0])
        box.insert(0, ceil_div(extent, ceil_div(extent, budget)))
    return tuple(box)
