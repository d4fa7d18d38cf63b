"""Makes the launch of one pass over one memory format."""

from __future__ import annotations

from fractions import Fraction
from functools import cache

from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div
from mxpool.core.routine import Pass
from mxpool.jit import team
from mxpool.jit.compiler import native
from mxpool.jit.isa import target

from ..geometry import Geometry
from ..problem import Problem
from . import split_reduction, tasks
from .accumulate import most_blocks
from .arguments import Arguments
from .frame import KernelKey
from .kernels import along_rows, along_windows, axis_by_axis, strategies
from .strategy import Strategy, choose
from .tap_tables import Gather
from .tasks import Blocking, Extents
from .tiling import Tiling

#: The processor's own prefetcher stops at the end of a page.
_PAGE_BYTES = 2**12
#: Planes that take turns at each window total at most this, so that they stay in the L1 cache.
_INTERLEAVED_BYTES = 2**13
#: A result of this size, in a pass that moves 4 times as much, leaves the caches before it is read.
_STREAM_BYTES = 2**23
#: Makes the estimates of a tiling and of the other strategies comparable: for planes, and for
#: channels side by side. It was fitted to windows of 3 to 50 taps a side, in 1 to 3 dimensions.
_TILING_BIAS = (1.6, 0.85)
_TILED = axis_by_axis.__name__


@cache
def _compiled(keys: tuple[KernelKey, ...], wide: bool) -> dict[tuple[KernelKey, str], int]:
    """Every strategy at once, so that no later size or format has to wait for the compiler.

    Data that is `wide` has its channels last, and so many that lanes are never anything else.
    """
    return {
        (key, make.__name__): native(make, needed)
        for key in keys
        for make, needed in strategies(key).items()
        if not (wide and make in (along_rows, along_windows))
    }


class Schedule:
    """One pass of a problem, for any format that the data may be in."""

    def __init__(self, problem: Problem, geometry: Geometry, pass_: Pass) -> None:
        self.problem, self.geometry = problem, geometry
        self.gather = Gather(problem, geometry, pass_)

    def strategy_name(self, inner: int) -> str:
        planes, inner = self._view(inner)
        strategy = choose(self.gather, inner)
        return _TILED if self._tiling(strategy, planes, inner) else strategy.name

    def launch(self, inner: int) -> tuple[Launch, int]:
        """With the bytes of scratch memory that it needs."""
        planes, inner = self._view(inner)
        strategy = choose(self.gather, inner)
        if tiling := self._tiling(strategy, planes, inner):
            return tiling.launch(self._kernels[tiling.key, _TILED])
        return self._in_blocks(strategy, planes, inner), 0

    @property
    def _kernels(self) -> dict[tuple[KernelKey, str], int]:
        inner = self.problem.layout.inner(self.problem.shape)
        return _compiled(self.gather.keys, 2 * inner > self.gather.key.lanes)

    def _view(self, inner: int) -> tuple[int, int]:
        """The planes, and the channels that lie side by side."""
        return self.problem.outer(inner) * self.geometry.leading, inner * self.geometry.trailing

    def _tiling(self, rival: Strategy, planes: int, inner: int) -> Tiling | None:
        """If that promises to be quicker."""
        gather = self.gather
        if not gather.tiled_key or not planes:
            return None
        tiling = Tiling(gather, gather.tiled_key, planes, inner)
        operations = planes * gather.rows * rival.cost * gather.key.reducer.sample_parts
        quicker = tiling.operations * _TILING_BIAS[inner > 1] < operations
        return tiling if quicker and tiling.is_possible else None

    def _in_blocks(self, strategy: Strategy, planes: int, inner: int) -> Launch:
        gather, lanes = self.gather, self.gather.key.lanes
        if strategy.name == "along_rows":  # which sees a row as elements, cut into chunks
            tables, channels = gather.chunk_tables(inner, strategy.pixels), 1
        else:
            tables, channels = gather.tables, inner
        columns = ceil_div(gather.columns.targets, strategy.pixels)
        extents = Extents(planes, gather.rows, columns, ceil_div(channels, lanes))
        blocking, band = self._block(extents, strategy)
        count = 1
        if strategy.has_totals and (cut := split_reduction.cut(gather, extents)):
            blocking, band, tables = cut.blocking, cut.band, tables | cut.tables
            count = len(tables["column_first"])
        microseconds = self._microseconds(
            strategy, extents._replace(columns=columns * count), blocking
        )
        table = tasks.table(blocking, team.tasks_for(microseconds), most_blocks(lanes))

        source_row, target_row = gather.columns.sources * inner, gather.columns.targets * inner
        source_plane = gather.depth.sources * gather.height.sources * source_row
        target_plane, outermost = gather.rows * target_row, gather.taps[0]
        band_inputs = band.targets if gather.backward else band.sources
        args = Arguments(
            planes=planes,
            channels=channels,
            blocks=ceil_div(extents.vectors, blocking.width),
            block_channels=blocking.width * lanes,
            vector_channels=lanes if blocking.width > 1 else 0,
            band_source=band.sources * source_plane // outermost.sources,
            band_target=band.targets * target_plane // outermost.targets,
            band_code=band_inputs * gather.axes[0].code_parts[-1].step,
            source_plane=source_plane,
            source_row=source_row,
            target_plane=target_plane,
            target_row=target_row,
            depth_step=gather.depth.step * gather.height.sources,
            row_step=gather.height.step,
            column_step=gather.columns.step * inner // channels,
            chunk=strategy.pixels * inner // channels,
            code_span=gather.axes[-1].code_span,
            strip=strategy.strip,
            batch=strategy.batch,
            interleaved=max(1, _INTERLEAVED_BYTES // (source_plane * self.problem.dtype.itemsize)),
            splits=count,
        )
        if not gather.cached:
            args = args._replace(ahead=self._ahead(args, strategy), stream=self._streams(args))
        kernel = self._kernels[gather.key, strategy.name]
        return team.launch(kernel, len(table), microseconds, args, **tables, tasks=table)

    def _block(self, extents: Extents, strategy: Strategy) -> tuple[Blocking, tasks.BandStep]:
        """Bands, if there are too few planes and channels, lie along the outermost axis."""
        gather, plain = self.gather, tasks.without_bands(extents)
        if not tasks.is_wasteful(plain, extents):
            return plain, tasks.BandStep()
        if len(gather.axes) == 1:
            axis, unit = "columns", Fraction(strategy.pixels)
        else:
            axis, unit = "rows", Fraction(gather.taps[0].targets, extents.rows)
        banded, band = tasks.in_bands(extents, axis, unit, gather.axes[0].repeat(gather.backward))
        return (banded, band) if banded.volume < plain.volume else (plain, tasks.BandStep())

    def _microseconds(self, strategy: Strategy, extents: Extents, blocking: Blocking) -> float:
        """Idle vectors cost as much as busy ones, and carrying an argmax code doubles the work."""
        rows = blocking.volume * target().unroll / (extents.columns * extents.vectors)
        operations = rows * strategy.cost * self.gather.key.reducer.sample_parts
        return max(self.gather.traffic / team.BYTES_PER_US, operations / team.VECTOR_OPS_PER_US)

    def _ahead(self, args: Arguments, strategy: Strategy) -> int:
        """The prefetch distance: to the next batch or target row, unless that would overflow L1."""
        if strategy.name == "along_windows" and self.gather.row_taps == 1:
            return 0  # plain sequential streams, which the hardware follows better alone
        if strategy.name == "across_channels_long":
            advance: int = args.batch * args.channels
        else:
            advance = args.source_plane // self.gather.rows if self.gather.row_taps <= 4 else 0
        page = _PAGE_BYTES // self.problem.dtype.itemsize
        return min(max(advance, page if args.channels > 1 else 2 * page), 16 * page)

    def _streams(self, args: Arguments) -> bool:
        itemsize, lanes = self.problem.dtype.itemsize, self.gather.key.lanes
        run = args.channels if args.channels > 1 else args.target_row
        per_store = args.block_channels if args.channels > 1 else args.chunk
        whole_lines = per_store % lanes == run % per_store == args.target_row * itemsize % 64 == 0
        large = args.planes * args.target_plane * itemsize > _STREAM_BYTES
        return bool(whole_lines and large and self.gather.traffic > 4 * _STREAM_BYTES)
