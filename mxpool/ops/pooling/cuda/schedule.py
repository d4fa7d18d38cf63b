"""Cuts a pass into tiles, and writes its kernel's key, arguments and tables."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mxpool.backends.cuda import Gpu, Grid
from mxpool.core.errors import OperatorError
from mxpool.core.launch import VECTOR_BYTES, Launch
from mxpool.core.layout import ceil_div
from mxpool.core.parsing import INT_MAX

from ..problem import ARRAYS, MAX_CHAIN
from .arguments import BandLayout, Dimension, Divider, GpuArguments
from .source import MAX_THREADS, NUMBERS, entry, kernel_key, template, templates
from .strategy import MAX_TILE_BYTES, choose
from .view import View

#: With staged tiles of this size, a multiprocessor holds enough blocks to compute while some copy.
TILE_BYTES = 16 << 10
STAGED_THREADS = 128
DIRECT_THREADS = 256
#: Small problems are cut into at least this many tiles, where they can be.
_TILES = 512


class TileShape(NamedTuple):
    planes: int
    #: Groups of the first axis in a tile.
    groups: int
    #: 0 unless the tile is staged.
    shared_bytes: int


class GpuSchedule:
    def __init__(self, view: View, may_add: bool = False) -> None:
        strategy = choose(view)
        self.view, self.strategy, self.may_add = view, strategy, may_add
        self.team = 1 << sum(strategy.team_bits)
        self.slices = ceil_div(view.vectors, strategy.width)
        #: Threads for one group of the first axis.
        self.row_tasks = math.prod(strategy.groups[1:]) * self.slices * strategy.width * self.team
        self.tile = (strategy.may_stage and self._staged()) or self._direct()
        is_long = strategy.chain * (self.team if view.dtype.is_integer else 1) > MAX_CHAIN
        accumulator = view.reduction.accumulator or view.dtype.accumulator
        self.accumulator = "float64" if is_long and view.reduction.sums else accumulator

    def source(self) -> str:
        """What follows the templates. No size is part of it."""
        view, staged = self.view, self.tile.shared_bytes > 0
        reducer, p, argmax_dtype = view.reduction
        types = {
            "Dtype": view.dtype.name,
            "Number": NUMBERS[self.accumulator],
            "Code": "int" if argmax_dtype == "int32" else "unsigned char",
            "Reducer": template(reducer, "Dtype", "Number", *filter(None, [p])),
            "Strategy": self.strategy.name,
        }
        constants = {
            "kRank": len(view.axes),
            "kLanes": view.lanes,
            "kStageThreads": STAGED_THREADS if staged else 1,
            "kBackward": view.backward,
            "kOneChannel": view.inner == 1,
            "kOneDivisor": view.divisor is not None,
            "kStaged": staged,
            "kMayAdd": self.may_add,
            "kTeams": self.team > 1,
        }
        return kernel_key(types, constants) + entry("run_tile<KernelKey>", GpuArguments)

    def _direct(self) -> TileShape:
        view, groups = self.view, self.strategy.groups[0]
        largest = max(view.source_plane, view.target_plane, groups * self.row_tasks + MAX_THREADS)
        if largest > INT_MAX:
            raise OperatorError(
                f"one image needs {largest} threads, but may have at most {INT_MAX}"
            )
        return TileShape(min(view.planes, max(2**30 // largest, 1)), groups, 0)

    def _staged(self) -> TileShape | None:
        view, groups = self.view, self.strategy.groups[0]
        slack = 4 * 2 * VECTOR_BYTES  # for alignment, at both ends of up to 4 arrays' spans
        if view.plane_bytes <= TILE_BYTES or not self.strategy.stencils:
            planes = max(min(TILE_BYTES // view.plane_bytes, view.planes // _TILES), 1)
            return TileShape(planes, groups, planes * view.plane_bytes + slack)
        least = self._band_bytes(1)
        if least > MAX_TILE_BYTES:
            return None
        most = 1 + max(TILE_BYTES - least, 0) // (self._band_bytes(2) - least)
        band = ceil_div(groups, ceil_div(groups, most))
        return TileShape(1, band, self._band_bytes(band) + slack)

    def _bands(self, groups: int) -> tuple[BandLayout, BandLayout]:
        """Of the sources and the targets, for tiles with this many groups of the first axis."""
        view = self.view
        if not self.strategy.stencils:
            return (
                BandLayout(view.source_plane, 0, 0, view.sources[0]),
                BandLayout(view.target_plane, 0, 0, view.targets[0]),
            )
        targets, sources, advance, origin, _ = self.strategy.stencils[0]
        return (
            BandLayout(
                view.source_plane, origin, groups * advance, (groups - 1) * advance + sources
            ),
            BandLayout(view.target_plane, 0, groups * targets, groups * targets),
        )

    def _band_bytes(self, groups: int) -> int:
        view = self.view
        lengths = (view.sources[0], view.targets[0])
        sides = zip(self._bands(groups), lengths, view.element_bytes, strict=True)
        return sum(int(band.plane) // n * int(band.length) * size for band, n, size in sides)

    @property
    def grid(self) -> Grid:
        tile, strategy = self.tile, self.strategy
        tiles = ceil_div(self.view.planes, tile.planes)
        if tile.shared_bytes:
            bands = ceil_div(strategy.groups[0], tile.groups)
            return Grid(tiles * bands, 1, STAGED_THREADS, tile.shared_bytes)
        together = self.team * strategy.width if self.team > 1 else 1  # must share a block
        threads = max(DIRECT_THREADS // together, 1) * together
        blocks = ceil_div(tile.planes * tile.groups * self.row_tasks, threads)
        return Grid(blocks, tiles, threads)

    def _arguments(self) -> GpuArguments:
        view, strategy, tile = self.view, self.strategy, self.tile
        source, target = self._bands(tile.groups)
        result = GpuArguments(
            divisor=view.divisor or 1,
            source=source,
            target=target,
            bands=Divider(ceil_div(strategy.groups[0], tile.groups)),
            width=Divider(strategy.width),
            slices=Divider(self.slices),
            tile_planes=tile.planes,
            last_tile=(view.planes - 1) // tile.planes,
            last_planes=(view.planes - 1) % tile.planes + 1,
            plane_tasks=tile.groups * self.row_tasks,
            vectors=view.vectors,
            team_bits=sum(strategy.team_bits),
        )
        for index, groups in enumerate(strategy.groups):
            axis = result.axes[index]
            axis.source, axis.target = (
                Dimension(lengths[index], math.prod(lengths[index + 1 :]) * view.inner)
                for lengths in (view.sources, view.targets)
            )
            axis.groups = groups
            axis.tile_groups = Divider(groups if index else tile.groups)
            axis.code_weight = view.axes[index].code_parts[-1].step
            if strategy.stencils:
                axis.origin = strategy.stencils[index].origin
            else:
                axis.step, axis.team_bits = view.taps[index].step, strategy.team_bits[index]
        return result

    def _tables(self) -> dict[tuple[int, str], np.ndarray]:
        """By axis and field. The runs come first, because they need 16-byte alignment."""
        tables = {(axis, "runs"): runs for axis, runs in enumerate(self.strategy.runs)}
        for index, axis in enumerate(self.view.axes if self.view.divisor is None else ()):
            tables[index, "divisors"] = axis.divisor.astype(self.accumulator)
        return tables

    def launch(self, gpu: Gpu) -> Launch:
        kernel = gpu.kernel(templates() + self.source())
        arguments, tables = self._arguments(), self._tables()
        address = memory = gpu.upload(b"".join(table.tobytes() for table in tables.values()))
        for (axis, name), table in tables.items():
            setattr(arguments.axes[axis], name, address)
            address += table.nbytes
        program = gpu.program("CUDA could not launch the kernel")
        gpu.enqueue(program, kernel, self.grid, len(ARRAYS), bytes(arguments))
        return program.launch()._replace(release=gpu.release(memory), held_bytes=address - memory)
