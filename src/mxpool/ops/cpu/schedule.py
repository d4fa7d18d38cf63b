"""Cuts a pass over one view of memory into packs and boxes, and writes its job."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from ..geometry import Geometry
from ..launch import Launch
from ..plan import Pass, Plan
from ..windows import ceil_div
from . import boxes, kernels, team
from .compiler import native
from .gather import Gather
from .isa import target
from .job import Job
from .site import Recipe
from .slots import most_blocks
from .strategy import Strategy, choose

#: The least distance at which data that is not cached is prefetched.
_AHEAD_BYTES = 2**12
#: Planes that are this small between them may be read in any order.
_TILE_BYTES = 2**13
#: A result this large, in a pass that moves 4 times as much, is out of the caches before it is read.
_STREAM_BYTES = 2**23


@cache
def _compiled(recipe: Recipe) -> dict[str, int]:
    """Every strategy at once, so that no later size or format has to wait for the compiler."""
    return {make.__name__: native(make(recipe), recipe) for make in kernels.strategies(recipe)}


class _Shift(NamedTuple):
    """From one band to the next, in positions along the outermost axis."""

    sources: int = 0
    targets: int = 0
    inputs: int = 0


class Schedule:
    """One pass of a plan, for any format that the data may be in."""

    def __init__(self, plan: Plan, geometry: Geometry, pass_: Pass) -> None:
        self.plan, self.geometry, self.gather = plan, geometry, Gather(plan, geometry, pass_)

    def strategy(self, inner: int) -> Strategy:
        return choose(self.gather, inner * self.geometry.trailing)

    def launch(self, inner: int) -> Launch:
        gather, strategy, lanes = self.gather, self.strategy(inner), self.gather.recipe.lanes
        planes = self.plan.outer(inner) * self.geometry.leading
        inner *= self.geometry.trailing
        rows = gather.depth.targets * gather.height.targets
        source_row, target_row = gather.columns.sources * inner, gather.columns.targets * inner
        source_plane = gather.depth.sources * gather.height.sources * source_row
        if strategy.name == "along_rows":  # which sees a row as elements, cut into chunks
            tables, channels = gather.chunk_tables(inner, strategy.pixels), 1
        else:
            tables, channels = gather.tables, inner
        per_column = inner // channels

        columns = ceil_div(gather.columns.targets, strategy.pixels)
        extents = (planes, rows, columns, ceil_div(channels, lanes))
        packing, shift = self._pack(extents, strategy)
        outermost = gather.taps[0]

        # Idle members cost as much as busy ones, and carrying a key doubles the work.
        operations = strategy.cost * packing.packs * target().members / math.prod(extents[2:])
        microseconds = max(
            gather.traffic / team.BYTES_PER_US,
            operations * gather.recipe.reducer.sample_parts / team.VECTOR_OPS_PER_US,
        )
        tables["box"] = boxes.table(packing, team.boxes_for(microseconds), most_blocks(lanes))
        job = Job(
            _compiled(gather.recipe)[strategy.name],
            len(tables["box"]),
            planes=planes,
            channels=channels,
            blocks=ceil_div(channels, packing.width * lanes),
            block_channels=packing.width * lanes,
            member_channels=lanes if packing.width > 1 else 0,
            band_source=shift.sources * source_plane // outermost.sources,
            band_target=shift.targets * rows * target_row // outermost.targets,
            band_key=shift.inputs * gather.axes[0].key_parts[-1].step,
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
            tile=max(1, _TILE_BYTES // (source_plane * self.plan.dtype.itemsize)),
        )
        if not gather.cached:
            job = job._replace(ahead=self._ahead(job, strategy), stream=self._streams(job))
        return team.launch(job.to_bytes(tables), job.boxes, microseconds)

    def _pack(self, extents: tuple[int, ...], strategy: Strategy) -> tuple[boxes.Packing, _Shift]:
        gather, plain = self.gather, boxes.without_bands(*extents)
        if not boxes.is_wasteful(plain, extents):
            return plain, _Shift()
        repeat = gather.axes[0].repeat(gather.backward)
        # The work's units are whole chunks of that axis, or the rows that lie within its targets.
        if len(gather.axes) == 1:
            axis, unit = "columns", Fraction(strategy.pixels)
        else:
            axis, unit = "rows", Fraction(gather.taps[0].targets, extents[1])
        stretch = range(math.ceil(repeat.begin / unit), repeat.end // unit)
        banded = boxes.in_bands(extents, axis, stretch, (repeat.period / unit).numerator)
        if not banded.band or banded.packs >= plain.packs:
            return plain, _Shift()
        targets = int(banded.band * unit)
        sources = targets // repeat.period * repeat.shift
        return banded, _Shift(sources, targets, targets if gather.backward else sources)

    def _ahead(self, job: Job, strategy: Strategy) -> int:
        """To the next batch or target row, unless that is so far that it would leave L1."""
        if strategy.name == "along_windows" and self.gather.row_taps == 1:
            return 0  # plain sequential streams, which the hardware follows
        if strategy.name == "across_channels_long":
            advance: int = job.batch * job.channels
        else:
            advance = (
                job.source_plane * job.target_row // job.target_plane
                if self.gather.row_taps <= 4
                else 0
            )
        least = _AHEAD_BYTES // self.plan.dtype.itemsize
        return min(max(advance, least), 16 * least)

    def _streams(self, job: Job) -> bool:
        itemsize, lanes = self.plan.dtype.itemsize, self.gather.recipe.lanes
        run = job.channels if job.channels > 1 else job.target_row
        per_store = job.block_channels if job.channels > 1 else job.chunk
        whole_lines = per_store % lanes == run % per_store == job.target_row * itemsize % 64 == 0
        size = job.planes * job.target_plane * itemsize
        return whole_lines and size > _STREAM_BYTES and self.gather.traffic > 4 * _STREAM_BYTES
