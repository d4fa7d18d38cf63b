"""One pass of a problem as rows and columns of taps, and the tables that a kernel reads it from."""

from __future__ import annotations

import math
from functools import cached_property, partial

import numpy as np

from mxpool.core.layout import ceil_div
from mxpool.core.routine import Pass

from ..geometry import Geometry, Taps, outer, with_long_rows
from ..problem import MAX_CHAIN, Problem
from ..reductions import reduction_for
from .frame import KernelKey
from .reducers import Reducer, reducer_for

#: Traffic beyond this will not be in the caches.
_CACHED_BYTES = 20 * 2**20
#: The most rows, and the most columns, of a window that is unrolled.
_SMALL_SIDE = 4
#: Where fewer windows than this share an input, taking one axis after another gains nothing.
_LEAST_SHARING = 16
#: The dtypes for which that is worth another kernel to compile.
_TILED_DTYPES = ("float32", "bfloat16")


def _keys(problem: Problem, pass_: Pass) -> tuple[KernelKey, ...]:
    """Best first. They follow from the parameters alone, so that a new size never compiles."""
    params, reducer = problem.params, reducer_for(reduction_for(problem.params, pass_))
    key, backward = partial(KernelKey, reducer, problem.dtype), pass_ is Pass.BACKWARD
    if not params.kernel:
        if not backward:
            return (key(),)
        if params.global_pool or set(params.output_size) == {1}:
            return (key(side=1),)
        return key(side=2), key()  # at most two windows share an input, unless it grows
    # The reads that stacking saves for each column of an output row.
    saved = (math.prod(params.kernel[:-1]) - 1) * (params.kernel[-1] / params.stride[-1] - 1)
    if saved >= 6 and params.dilate[-1] == 1 and (reducer.separable or reducer.stackable):
        return (key(overlapping=True),)
    taps = params.kernel
    if backward:  # the windows that can hold one input
        axes = zip(taps, params.stride, params.dilate, strict=True)
        taps = tuple(ceil_div(k, stride // math.gcd(stride, step)) for k, stride, step in axes)
    side = max(math.prod(taps[:-1]), taps[-1])
    return (key(side=side if side <= _SMALL_SIDE else 0),)


def _tiled_key(problem: Problem, reducer: Reducer) -> KernelKey | None:
    """The key of the kernel for windows that overlap a lot, if these do."""
    params = problem.params
    sharing = [ceil_div(k, stride) for k, stride in zip(params.kernel, params.stride, strict=False)]
    if math.prod(sharing) < _LEAST_SHARING or problem.dtype.name not in _TILED_DTYPES:
        return None
    if reducer.separable:
        chain = sum(params.kernel)
    elif not reducer.stackable:
        return None
    elif set(params.dilate) == {1}:  # each row of windows gives an input one run
        chain = math.prod(sharing[:-1]) + sharing[-1]
    else:
        chain = math.prod(params.kernel)
    wide = chain > MAX_CHAIN and reducer.reduction.sums
    return KernelKey(reducer, problem.dtype, tiled=True, wide=wide)


class Gather:
    """The taps of a pass, which do not depend on the memory format."""

    def __init__(self, problem: Problem, geometry: Geometry, pass_: Pass) -> None:
        self.backward = backward = pass_ is Pass.BACKWARD
        self.keys = _keys(problem, pass_)
        stays_small = self.keys[0].side and not backward  # joining axes lengthens the windows
        self.axes = geometry.axes if stays_small else with_long_rows(geometry.axes, backward)
        self.taps = [x.taps.transposed() if backward else x.taps for x in self.axes]
        *above, self.columns = self.taps
        one = Taps(np.zeros(1, np.int64), np.ones(1, np.int64), 1, 1)
        self.depth, self.height = (one, one, *above)[-2:]
        self.rows = self.depth.targets * self.height.targets
        self.row_taps = int(self.depth.size.max() * self.height.size.max())
        self.column_taps = int(self.columns.size.max())
        side = max(self.row_taps, self.column_taps)
        self.key = next(each for each in self.keys if not 0 < each.side < side)
        self.tiled_key = _tiled_key(problem, self.key.reducer)
        self.keys += (self.tiled_key,) if self.tiled_key else ()
        elements = math.prod(problem.shape) + math.prod(problem.output_shape)
        self.traffic = elements * problem.dtype.itemsize
        self.cached = self.traffic <= _CACHED_BYTES

    @property
    def is_one_window(self) -> bool:
        """Whether a plane has one target, which simply combines all its sources."""
        whole = len(self.axes) == 1 and self.axes[0].is_global
        return whole and self.key.reducer.separable and not self.backward

    @property
    def tables(self) -> dict[str, np.ndarray]:
        return {
            **self._row_tables,
            **self._column_tags,
            "column_first": _int32(self.columns.first),
            "column_count": _int32(self.columns.size),
        }

    def tags(self, key: KernelKey) -> dict[str, np.ndarray]:
        """The reducer's tables alone, for a kernel with this key."""
        tables = self._tags("row", slice(-1)) | self._column_tags
        number = key.accumulator if key.reducer.tags_multiply else "int32"
        return {name: table.astype(number) for name, table in tables.items()}

    @cached_property
    def _row_tables(self) -> dict[str, np.ndarray]:
        depth, height = self.depth, self.height
        return {
            "row_first": _int32(outer(np.add, [depth.first * height.sources, height.first])),
            "row_count": _int32(outer(np.multiply, [depth.size, height.size])),
            "row_height": _int32(np.tile(height.size, depth.targets)),
            **self._tags("row", slice(-1)),
        }

    @cached_property
    def _column_tags(self) -> dict[str, np.ndarray]:
        return self._tags("column", slice(-1, None))

    @cached_property
    def _axis_tags(self) -> list[tuple[np.ndarray | None, np.ndarray | None]]:
        return [self.key.reducer.tags(axis) for axis in self.axes]

    def _tags(self, name: str, axes: slice) -> dict[str, np.ndarray]:
        tables = {}
        of_sources, of_targets = zip(*self._axis_tags, strict=True)
        for side, tags in (("source", of_sources), ("target", of_targets)):
            if tags[0] is None:
                continue
            if self.key.reducer.tags_multiply:
                table = outer(np.multiply, tags[axes]).astype(self.key.accumulator)
            else:
                table = _int32(np.maximum(outer(np.add, tags[axes]), -1))
            tables[f"{side}_{name}_tag"] = table
        return tables

    def chunk_tables(self, inner: int, pixels: int) -> dict[str, np.ndarray]:
        """As `tables`, where rows are cut into chunks and each element is a column."""
        first, count, step, sources = self.columns
        starts, empty = np.arange(0, len(first), pixels), count == 0
        least = np.minimum.reduceat(np.where(empty, sources, first), starts)
        lane_first = np.where(empty, 0, first - least.repeat(pixels)[: len(first)])
        lane_last = np.where(empty, -1, lane_first + (count - 1) * step)
        channels = np.arange(inner)
        return {
            **self._row_tables,
            **{name: tags.repeat(inner) for name, tags in self._column_tags.items()},
            "chunk_first": _int32(least * inner),
            "chunk_count": _int32(np.maximum.reduceat(count, starts)),
            "lane_first": _int32(outer(np.add, [lane_first * inner, channels])),
            "lane_end": _int32(outer(np.add, [lane_last * inner + 1, channels])),
        }


def _int32(table: np.ndarray) -> np.ndarray:
    return table.astype(np.int32)
