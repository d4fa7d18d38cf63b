"""Cuts a pass into tiles, and writes its recipe, its job and its tables."""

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
from . import job
from .recipe import MAX_THREADS, Recipe, templates
from .strategy import MAX_TILE_BYTES, choose
from .view import View

#: A staged tile of this size lets a multiprocessor hold enough blocks to overlap their phases.
TILE_BYTES = 16 << 10
STAGED_THREADS = 128
DIRECT_THREADS = 256
#: Small problems are cut into at least this many tiles, where they can be.
_TILES = 512


class Tiling(NamedTuple):
    planes: int
    #: Groups of the first axis in a tile.
    groups: int
    #: 0 unless the tile is staged.
    shared_bytes: int


class Schedule:
    def __init__(self, view: View, may_add: bool = False) -> None:
        self.view, self.strategy = view, choose(view)
        strategy = self.strategy
        self.team = 1 << sum(strategy.team_bits)
        self.slices = ceil_div(view.vectors, strategy.width)
        self.row_items = math.prod(strategy.groups[1:]) * self.slices * strategy.width * self.team
        self.tiling = (strategy.may_stage and self._staged()) or self._direct()
        is_long = strategy.chain * (self.team if view.dtype.is_integer else 1) > MAX_CHAIN
        accumulator = view.reduction.accumulator or view.dtype.accumulator
        self.recipe = Recipe(
            strategy.name,
            view.reduction,
            view.dtype,
            "float64" if is_long and view.reduction.sums else accumulator,
            view.argmax_dtype,
            rank=len(view.axes),
            lanes=view.lanes,
            backward=view.backward,
            one_channel=view.inner == 1,
            even=view.divisor is not None,
            stage_threads=STAGED_THREADS if self.tiling.shared_bytes else 0,
            may_add=may_add,
            teams=self.team > 1,
        )

    def _direct(self) -> Tiling:
        view, groups = self.view, self.strategy.groups[0]
        largest = max(view.source_plane, view.target_plane, groups * self.row_items + MAX_THREADS)
        if largest > INT_MAX:
            raise OperatorError(
                f"one image needs {largest} threads, but may have at most {INT_MAX}"
            )
        return Tiling(min(view.planes, max(2**30 // largest, 1)), groups, 0)

    def _staged(self) -> Tiling | None:
        view, groups = self.view, self.strategy.groups[0]
        slack = 4 * 2 * VECTOR_BYTES  # at both ends of each array's span
        if view.plane_bytes <= TILE_BYTES or not self.strategy.stencils:
            planes = max(min(TILE_BYTES // view.plane_bytes, view.planes // _TILES), 1)
            return Tiling(planes, groups, planes * view.plane_bytes + slack)
        least = self._band_bytes(1)
        if least > MAX_TILE_BYTES:
            return None
        most = 1 + max(TILE_BYTES - least, 0) // (self._band_bytes(2) - least)
        band = ceil_div(groups, ceil_div(groups, most))
        return Tiling(1, band, self._band_bytes(band) + slack)

    def _bands(self, groups: int) -> tuple[job.Band, job.Band]:
        """Of the sources and the targets, for tiles with this many groups of the first axis."""
        view = self.view
        if not self.strategy.stencils:
            return (
                job.Band(view.source_plane, 0, 0, view.sources[0]),
                job.Band(view.target_plane, 0, 0, view.targets[0]),
            )
        targets, sources, advance, origin, _ = self.strategy.stencils[0]
        return (
            job.Band(view.source_plane, origin, groups * advance, (groups - 1) * advance + sources),
            job.Band(view.target_plane, 0, groups * targets, groups * targets),
        )

    def _band_bytes(self, groups: int) -> int:
        view = self.view
        lengths = (view.sources[0], view.targets[0])
        sides = zip(self._bands(groups), lengths, view.element_bytes, strict=True)
        return sum(int(band.plane) // n * int(band.length) * size for band, n, size in sides)

    @property
    def grid(self) -> Grid:
        tiling, strategy = self.tiling, self.strategy
        tiles = ceil_div(self.view.planes, tiling.planes)
        if tiling.shared_bytes:
            bands = ceil_div(strategy.groups[0], tiling.groups)
            return Grid(tiles * bands, 1, STAGED_THREADS, tiling.shared_bytes)
        together = self.team * strategy.width if self.team > 1 else 1
        threads = max(DIRECT_THREADS // together, 1) * together
        return Grid(
            ceil_div(tiling.planes * tiling.groups * self.row_items, threads), tiles, threads
        )

    def _job(self) -> job.Job:
        view, strategy, tiling = self.view, self.strategy, self.tiling
        source, target = self._bands(tiling.groups)
        result = job.Job(
            divisor=view.divisor or 1,
            source=source,
            target=target,
            bands=job.Divider(ceil_div(strategy.groups[0], tiling.groups)),
            width=job.Divider(strategy.width),
            slices=job.Divider(self.slices),
            tile_planes=tiling.planes,
            last_tile=(view.planes - 1) // tiling.planes,
            last_planes=(view.planes - 1) % tiling.planes + 1,
            plane_items=tiling.groups * self.row_items,
            vectors=view.vectors,
            team_bits=sum(strategy.team_bits),
        )
        for index, groups in enumerate(strategy.groups):
            axis = result.axes[index]
            axis.source, axis.target = (
                job.Extent(lengths[index], math.prod(lengths[index + 1 :]) * view.inner)
                for lengths in (view.sources, view.targets)
            )
            axis.groups = groups
            axis.tile_groups = job.Divider(groups if index else tiling.groups)
            axis.key_weight = view.axes[index].code_parts[-1].step
            if strategy.stencils:
                axis.origin = strategy.stencils[index].origin
            else:
                axis.step, axis.team_bits = view.taps[index].step, strategy.team_bits[index]
        return result

    def _tables(self) -> dict[tuple[int, str], np.ndarray]:
        """By axis and field. The runs come first, and so stay aligned."""
        tables = {(axis, "runs"): runs for axis, runs in enumerate(self.strategy.runs)}
        for index, axis in enumerate(() if self.recipe.even else self.view.axes):
            tables[index, "divisors"] = axis.divisor.astype(self.recipe.accumulator)
        return tables

    def launch(self, gpu: Gpu) -> Launch:
        kernel, constants, tables = (
            gpu.kernel(templates() + self.recipe.source()),
            self._job(),
            self._tables(),
        )
        address = memory = gpu.upload(b"".join(table.tobytes() for table in tables.values()))
        for (axis, name), table in tables.items():
            setattr(constants.axes[axis], name, address)
            address += table.nbytes
        program = gpu.program("CUDA could not launch the kernel")
        gpu.enqueue(program, kernel, self.grid, len(ARRAYS), bytes(constants))
        return program.launch()._replace(release=gpu.release(memory))
