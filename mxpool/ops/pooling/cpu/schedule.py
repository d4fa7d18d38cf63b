"""Writes the job of one pass over one view of memory."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import cache

from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div
from mxpool.core.routine import Pass
from mxpool.jit import team
from mxpool.jit.compiler import native
from mxpool.jit.isa import target
from mxpool.jit.team import Kernel

from ..geometry import Geometry
from ..problem import Problem
from . import boxes, pieces
from .boxes import Extents, Packing
from .gather import Gather
from .job import Job
from .kernels import strategies
from .site import Recipe
from .slots import most_blocks
from .strategy import Strategy, choose

#: The processor's own prefetcher stops at the end of a page.
_PAGE_BYTES = 2**12
#: Planes that are this small between them may be read in any order.
_TILE_BYTES = 2**13
#: A result of this size, in a pass that moves 4 times as much, leaves the caches before it is read.
_STREAM_BYTES = 2**23


@cache
def _address(make: Callable[[Recipe], Kernel], recipe: Recipe) -> int:
    return native(make(recipe), recipe)


@cache
def _compiled(recipes: tuple[Recipe, ...]) -> dict[tuple[Recipe, str], int]:
    """Every strategy at once, so that no later size or format has to wait for the compiler."""
    return {
        (recipe, make.__name__): _address(make, needed)
        for recipe in recipes
        for make, needed in strategies(recipe).items()
    }


class Schedule:
    """One pass of a problem, for any format that the data may be in."""

    def __init__(self, problem: Problem, geometry: Geometry, pass_: Pass) -> None:
        self.problem, self.geometry, self.gather = (
            problem,
            geometry,
            Gather(problem, geometry, pass_),
        )

    def strategy(self, inner: int) -> Strategy:
        return choose(self.gather, inner * self.geometry.trailing)

    def launch(self, inner: int) -> Launch:
        gather, strategy, lanes = self.gather, self.strategy(inner), self.gather.recipe.lanes
        planes = self.problem.outer(inner) * self.geometry.leading
        inner *= self.geometry.trailing
        if strategy.name == "along_rows":  # which sees a row as elements, cut into chunks
            tables, channels = gather.chunk_tables(inner, strategy.pixels), 1
        else:
            tables, channels = gather.tables, inner
        columns = ceil_div(gather.columns.targets, strategy.pixels)
        extents = Extents(planes, gather.rows, columns, ceil_div(channels, lanes))
        packing, band = self._pack(extents, strategy)
        count = 1
        if strategy.has_totals and (cut := pieces.cut(gather, extents)):
            packing, band, tables = cut.packing, cut.band, tables | cut.tables
            count = len(tables["column_first"])
        microseconds = self._microseconds(
            strategy, extents._replace(columns=columns * count), packing
        )
        tables["box"] = boxes.table(packing, team.boxes_for(microseconds), most_blocks(lanes))

        source_row, target_row = gather.columns.sources * inner, gather.columns.targets * inner
        source_plane = gather.depth.sources * gather.height.sources * source_row
        target_plane, outermost = gather.rows * target_row, gather.taps[0]
        band_inputs = band.targets if gather.backward else band.sources
        job = Job(
            _compiled(gather.recipes)[gather.recipe, strategy.name],
            len(tables["box"]),
            planes=planes,
            channels=channels,
            blocks=ceil_div(extents.vectors, packing.width),
            block_channels=packing.width * lanes,
            member_channels=lanes if packing.width > 1 else 0,
            band_source=band.sources * source_plane // outermost.sources,
            band_target=band.targets * target_plane // outermost.targets,
            band_key=band_inputs * gather.axes[0].code_parts[-1].step,
            source_plane=source_plane,
            source_row=source_row,
            target_plane=target_plane,
            target_row=target_row,
            depth_step=gather.depth.step * gather.height.sources,
            row_step=gather.height.step,
            column_step=gather.columns.step * inner // channels,
            chunk=strategy.pixels * inner // channels,
            key_span=gather.axes[-1].code_span,
            strip=strategy.strip,
            batch=strategy.batch,
            tile=max(1, _TILE_BYTES // (source_plane * self.problem.dtype.itemsize)),
            pieces=count,
        )
        if not gather.cached:
            job = job._replace(ahead=self._ahead(job, strategy), stream=self._streams(job))
        return team.launch(job.to_bytes(tables), job.boxes, microseconds)

    def _pack(self, extents: Extents, strategy: Strategy) -> tuple[Packing, boxes.Band]:
        """Bands, if there are too few planes and channels, lie along the outermost axis."""
        gather, plain = self.gather, boxes.without_bands(extents)
        if not boxes.is_wasteful(plain, extents):
            return plain, boxes.Band()
        if len(gather.axes) == 1:
            axis, unit = "columns", Fraction(strategy.pixels)
        else:
            axis, unit = "rows", Fraction(gather.taps[0].targets, extents.rows)
        banded, band = boxes.in_bands(extents, axis, unit, gather.axes[0].repeat(gather.backward))
        return (banded, band) if banded.packs < plain.packs else (plain, boxes.Band())

    def _microseconds(self, strategy: Strategy, extents: Extents, packing: Packing) -> float:
        """Idle members cost as much as busy ones, and carrying a key doubles the work."""
        rows = packing.packs * target().members / (extents.columns * extents.vectors)
        operations = rows * strategy.cost * self.gather.recipe.reducer.sample_parts
        return max(self.gather.traffic / team.BYTES_PER_US, operations / team.VECTOR_OPS_PER_US)

    def _ahead(self, job: Job, strategy: Strategy) -> int:
        """To the next batch or target row, unless that is so far that it would leave L1."""
        if strategy.name == "along_windows" and self.gather.row_taps == 1:
            return 0  # plain sequential streams, which the hardware follows better alone
        if strategy.name == "across_channels_long":
            advance: int = job.batch * job.channels
        else:
            advance = job.source_plane // self.gather.rows if self.gather.row_taps <= 4 else 0
        page = _PAGE_BYTES // self.problem.dtype.itemsize
        return min(max(advance, page if job.channels > 1 else 2 * page), 16 * page)

    def _streams(self, job: Job) -> bool:
        itemsize, lanes = self.problem.dtype.itemsize, self.gather.recipe.lanes
        run = job.channels if job.channels > 1 else job.target_row
        per_store = job.block_channels if job.channels > 1 else job.chunk
        whole_lines = per_store % lanes == run % per_store == job.target_row * itemsize % 64 == 0
        large = job.planes * job.target_plane * itemsize > _STREAM_BYTES
        return bool(whole_lines and large and self.gather.traffic > 4 * _STREAM_BYTES)
