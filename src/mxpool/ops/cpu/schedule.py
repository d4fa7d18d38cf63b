"""Cuts a pass over one view of memory into packs and boxes, and writes its job."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from ..geometry import Geometry
from ..launch import Launch
from ..plan import Pass, Plan
from ..windows import ceil_div
from . import kernels, team
from .compiler import native
from .gather import Gather
from .isa import target
from .job import Job
from .places import Box
from .site import Recipe
from .steps import TOTAL_CHANNELS
from .strategy import Strategy, choose

#: The least distance at which data that is not cached is prefetched.
_AHEAD_BYTES = 2**12
#: A gradient beyond this will have left the caches before anything reads it. An output this large
#: is on fresh pages, which the system has just zeroed in cache, so streaming does not help there.
_STREAM_BYTES = 2**25


@cache
def _compiled(recipe: Recipe) -> dict[str, int]:
    """Every strategy at once, so that no later size or format has to wait for the compiler."""
    return {make.__name__: native(make(recipe), recipe) for make in kernels.strategies(recipe)}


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
    """One pass of a plan, for any format that the data may be in."""

    def __init__(self, plan: Plan, geometry: Geometry, pass_: Pass) -> None:
        self.plan, self.geometry, self.gather = plan, geometry, Gather(plan, geometry, pass_)

    def strategy(self, inner: int) -> Strategy:
        return choose(self.gather, inner * self.geometry.trailing)

    def launch(self, inner: int) -> Launch:
        gather, strategy = self.gather, self.strategy(inner)
        planes, inner = (
            self.plan.outer(inner) * self.geometry.leading,
            inner * self.geometry.trailing,
        )
        tables, columns, channels, per_column = gather.tables, gather.columns.targets, inner, 1
        if strategy.name == "along_rows":  # which sees a row as elements, cut into chunks
            tables.update(gather.element_tables(inner, strategy.pixels))
            columns, channels, per_column = len(tables["chunk_first"]), 1, inner
        packing = _pack(planes, channels, gather.recipe.lanes)
        rows = gather.depth.targets * gather.height.targets
        source_row, target_row = gather.columns.sources * inner, gather.columns.targets * inner
        source_plane = gather.depth.sources * gather.height.sources * source_row

        # Idle members cost as much as busy ones, and carrying a key doubles the work.
        members = packing.groups * packing.blocks * target().members
        operations = rows * strategy.cost * members / ceil_div(channels, gather.recipe.lanes)
        microseconds = max(
            gather.traffic / team.BYTES_PER_US,
            operations * gather.recipe.reducer.sample_parts / team.VECTOR_OPS_PER_US,
        )
        extents = (packing.groups, rows, columns, packing.blocks)
        box = _box(extents, microseconds, TOTAL_CHANNELS // packing.block_channels)
        job = Job(
            _compiled(gather.recipe)[strategy.name],
            math.prod(map(ceil_div, extents, box)),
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
            depth_step=gather.depth.step * gather.height.sources,
            row_step=gather.height.step,
            column_step=gather.columns.step * per_column,
            key_span=gather.axes[-1].key_span,
            strip=strategy.strip,
            chunk=strategy.pixels * per_column,
            batch=strategy.batch,
        )
        if not gather.cached:
            job = job._replace(ahead=self._ahead(job, strategy), stream=self._streams(job))
        return team.launch(job.to_bytes(tables), job.boxes, microseconds)

    def _ahead(self, job: Job, strategy: Strategy) -> int:
        """To the next batch or target row, unless that is so far that it would leave L1."""
        if strategy.name == "along_windows" and self.gather.row_taps == 1:
            return 0  # plain sequential streams, which the hardware follows
        if strategy.name == "across_channels_long":
            advance: int = job.batch * job.channels
        else:
            advance = job.source_plane // job.rows if self.gather.row_taps <= 4 else 0
        least = _AHEAD_BYTES // self.plan.dtype.itemsize
        return min(max(advance, least), 16 * least)

    def _streams(self, job: Job) -> bool:
        itemsize, lanes = self.plan.dtype.itemsize, self.gather.recipe.lanes
        run = job.channels if job.channels > 1 else job.target_row
        per_store = job.block_channels if job.channels > 1 else job.chunk
        whole_lines = per_store % lanes == run % per_store == job.target_row * itemsize % 64 == 0
        size = job.planes * job.target_plane * itemsize
        return bool(self.gather.backward and whole_lines and size > _STREAM_BYTES)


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
