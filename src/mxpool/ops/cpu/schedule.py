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
from .steps import RING, TOTAL_CHANNELS, Box, strip_vectors

#: The most terms that one float32 register adds up before they move to a float64 total.
MAX_CHAIN = 256
#: Windows with more taps than this are read in memory order.
_MANY_TAPS = 64
#: Traffic beyond this will not be in the caches, and is prefetched this far ahead.
_CACHED_BYTES = 2**24
_AHEAD_BYTES = 2**12
#: A gradient beyond this will have left the caches before anything reads it. An output this large
#: is on fresh pages, which the system has just zeroed in cache, so streaming does not help there.
_STREAM_BYTES = 2**25


@cache
def _compiled(recipe: Recipe) -> dict[str, int]:
    """Every strategy at once, so that no later size or format has to wait for the compiler."""
    return {make.__name__: native(make(recipe), recipe) for make in kernels.strategies(recipe)}


def _recipe(plan: Plan, pass_: Pass) -> Recipe:
    params, reducer = plan.params, reducer_for(plan.params, pass_)
    if not params.kernel or params.dilate[-1] > 1 or not (reducer.separable or reducer.splits):
        return Recipe(reducer, plan.dtype, overlapping=False)
    # The reads that stacking saves for each column of an output row.
    saved = (math.prod(params.kernel[:-1]) - 1) * (params.kernel[-1] / params.stride[-1] - 1)
    return Recipe(reducer, plan.dtype, overlapping=saved >= 6)


class Strategy(NamedTuple):
    name: str
    #: Roughly, the vector instructions per target row.
    cost: float
    batch: int = 1
    #: Columns to a vector.
    pixels: int = 1
    strip: int = 1


class Packing(NamedTuple):
    """Fields of `Job`."""

    groups: int
    blocks: int
    member_planes: int
    member_channels: int
    block_channels: int


def _pack(planes: int, channels: int, lanes: int) -> Packing:
    """Members are neighbouring vectors of channels, unless that leaves too many of them idle.

    Then they are planes, far enough apart for each to be a sequential stream of its own.
    """
    members, vectors = target().members, ceil_div(channels, lanes)
    groups, blocks = ceil_div(planes, members), ceil_div(vectors, members)
    if vectors == 1 or groups * vectors < 0.8 * planes * blocks:
        return Packing(groups, vectors, groups, 0, lanes)
    return Packing(planes, blocks, 0, lanes, lanes * members)


class Schedule:
    """One pass of a plan. What does not depend on the memory format is worked out once."""

    def __init__(self, plan: Plan, geometry: Geometry, pass_: Pass) -> None:
        self.backward = backward = pass_ is Pass.BACKWARD
        self.plan = plan
        self.geometry = geometry
        self.recipe = _recipe(plan, pass_)
        self.axes = with_long_rows(geometry.axes, backward)
        *above, self.columns = (x.taps.transposed() if backward else x.taps for x in self.axes)
        one = Taps(np.zeros(1, np.int64), np.ones(1, np.int64), 1, 1)
        self.depth, self.height = (one, one, *above)[-2:]
        elements = math.prod(plan.shape) + math.prod(plan.output_shape)
        self.traffic = elements * plan.dtype.itemsize
        self.cached = self.traffic <= _CACHED_BYTES
        self.row_taps = int(self.depth.size.max() * self.height.size.max())
        self.column_taps = int(self.columns.size.max())

    def strategy(self, inner: int) -> str:
        return self._choose(inner * self.geometry.trailing).name

    def launch(self, inner: int) -> Launch:
        planes = self.plan.outer(inner) * self.geometry.leading
        inner *= self.geometry.trailing
        strategy = self._choose(inner)
        tables = {**self._row_tables, **self._column_tables}
        columns, channels, per_column = self.columns.targets, inner, 1
        if strategy.name == "along_rows":  # which sees a row as elements, cut into chunks
            tables.update(self._element_tables(inner, strategy.pixels))
            columns, channels, per_column = len(tables["chunk_first"]), 1, inner
        packing = _pack(planes, channels, self.recipe.lanes)

        rows = self.depth.targets * self.height.targets
        source_row, target_row = self.columns.sources * inner, self.columns.targets * inner
        source_plane = self.depth.sources * self.height.sources * source_row
        itemsize = self.plan.dtype.itemsize
        microseconds = max(
            self.traffic / team.BYTES_PER_US, planes * rows * strategy.cost / team.VECTOR_OPS_PER_US
        )
        extents = (packing.groups, rows, columns, packing.blocks)
        box = _box(extents, microseconds, TOTAL_CHANNELS // packing.block_channels)
        boxes = math.prod(map(ceil_div, extents, box))
        # Prefetch one target row ahead, unless the windows are so large that this would leave L1.
        advance = source_plane // rows if self.row_taps <= 4 else 0
        if strategy.name == "across_channels_long":
            advance = strategy.batch * inner
        ahead = 0 if self.cached else _AHEAD_BYTES // itemsize
        per_pack = packing.block_channels if channels > 1 else strategy.pixels * inner
        whole_lines = (
            per_pack % self.recipe.lanes == 0 == target_row % per_pack
            and (channels == 1 or channels % per_pack == 0)
            and target_row * itemsize % 64 == 0
        )
        job = Job(
            _compiled(self.recipe)[strategy.name],
            boxes,
            **dict(zip(Box._fields, extents, strict=True)),
            **{f"box_{axis}": size for axis, size in zip(Box._fields, box, strict=True)},
            planes=planes,
            channels=channels,
            member_planes=packing.member_planes,
            block_channels=packing.block_channels,
            member_channels=packing.member_channels,
            source_plane=source_plane,
            source_row=source_row,
            target_plane=rows * target_row,
            target_row=target_row,
            depth_step=self.depth.step * self.height.sources,
            row_step=self.height.step,
            column_step=self.columns.step * per_column,
            ahead=min(max(advance, ahead), 16 * ahead),
            stream=self.backward
            and whole_lines
            and planes * rows * target_row * itemsize > _STREAM_BYTES,
            key_span=self.axes[-1].key_span,
            strip=strategy.strip,
            chunk=strategy.pixels * per_column,
            batch=strategy.batch,
        )
        return team.launch(job.to_bytes(tables), boxes, microseconds)

    def _choose(self, inner: int) -> Strategy:
        reducer, lanes = self.recipe.reducer, self.recipe.lanes
        taps, targets = self.row_taps * self.column_taps, self.columns.targets
        vectors = ceil_div(inner, lanes)
        cost = targets * vectors * (taps * 1.5 + 4)
        chain = self.row_taps + self.column_taps if self.recipe.stacks else taps
        short = chain <= MAX_CHAIN or not reducer.sums
        # Batches of taps take turns at each block. From main memory, only strict order is fast.
        batch = 64 if vectors <= target().members else 8 if self.cached else 1
        totals = targets * vectors * self.row_taps * ceil_div(self.column_taps, max(batch, 8)) * 6
        options = [Strategy("across_channels_long", cost + totals, batch)]
        if not self.recipe.overlapping:
            if taps <= _MANY_TAPS and (batch > 1 or self.column_taps <= 8 or self.backward):
                options.append(Strategy("across_channels", cost))
        elif short and self.column_taps <= RING and self.columns.step == 1:
            stacking = self.columns.sources * (self.row_taps * 1.5 + 2)
            cost = vectors * (stacking + targets * (self.column_taps * 1.5 + 4))
            options.append(Strategy("across_stacked_columns", cost))
        if 2 * inner <= lanes and short:
            options.append(self._chunks(inner))
        if inner == 1 and self.columns.step == 1:
            cost = targets * (self.row_taps * ceil_div(self.column_taps, lanes) * 1.5 + 12)
            options.append(Strategy("along_windows", cost, batch=64))
        return min(options, key=lambda option: option.cost)

    def _chunks(self, inner: int) -> Strategy:
        """The cheapest cut. More targets to a vector leave less of a strip for their taps."""
        lanes, step = self.recipe.lanes, self.columns.step
        options = []
        for vectors in range(1, strip_vectors(self.recipe) + 1):
            room = vectors * lanes // inner
            for pixels, spread in enumerate(self._spreads[: lanes // inner], 1):
                if spread < room:
                    batch = (room - 1 - spread) // step + 1
                    reads = ceil_div(self.column_taps, batch) * (self.row_taps * vectors * 2 + 2)
                    picks = self.column_taps * (1 if self.recipe.stacks else self.row_taps) * 2.5
                    cost = ceil_div(self.columns.targets, pixels) * (reads + picks + 6)
                    options.append(Strategy("along_rows", cost, batch, pixels, vectors))
        return min(options, key=lambda option: (option.cost, -option.pixels))

    @cached_property
    def _spreads(self) -> list[int]:
        """At index `n`, a bound on how far apart the first taps of ``n + 1`` neighbours lie."""
        first = self.columns.first[self.columns.size > 0]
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
            "row_depth": _int32(depth.size.repeat(height.targets)),
            "row_height": _int32(np.tile(height.size, depth.targets)),
            **self._tags("row", slice(-1)),
        }

    @cached_property
    def _column_tables(self) -> dict[str, np.ndarray]:
        return {
            "column_first": _int32(self.columns.first),
            "column_count": _int32(self.columns.size),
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


def _box(extents: tuple[int, ...], microseconds: float, max_blocks: int) -> tuple[int, ...]:
    """A box of about `team.BOX_BYTES`, filled from the innermost axis out and dividing evenly."""
    budget = max(1, int(math.prod(extents) * team.BOX_BYTES / team.BYTES_PER_US / microseconds))
    *others, blocks = extents
    # Cutting the channels breaks up contiguous reads, so do it only to give threads work.
    wanted = ceil_div(min(team.threads_for(microseconds), team.PARTS), math.prod(others))
    box = [ceil_div(blocks, max(wanted, ceil_div(blocks, max_blocks)))]
    for extent in reversed(others):
        budget = max(1, budget // box[0])
        box.insert(0, ceil_div(extent, ceil_div(extent, budget)))
    return tuple(box)
