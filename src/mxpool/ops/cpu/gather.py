"""One pass of a plan as rows and columns of taps, and the tables that a kernel reads it from."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from ..geometry import Geometry, Taps, outer, with_long_rows
from ..plan import Pass, Plan
from .reducers import reducer_for
from .site import Recipe

#: Traffic beyond this will not be in the caches.
_CACHED_BYTES = 2**24


def _recipe(plan: Plan, pass_: Pass) -> Recipe:
    params, reducer = plan.params, reducer_for(plan.params, pass_)
    if not params.kernel or params.dilate[-1] > 1 or not (reducer.separable or reducer.splits):
        return Recipe(reducer, plan.dtype, overlapping=False)
    # The reads that stacking saves for each column of an output row.
    saved = (math.prod(params.kernel[:-1]) - 1) * (params.kernel[-1] / params.stride[-1] - 1)
    return Recipe(reducer, plan.dtype, overlapping=saved >= 6)


class Gather:
    """All that does not depend on the memory format."""

    def __init__(self, plan: Plan, geometry: Geometry, pass_: Pass) -> None:
        self.backward = backward = pass_ is Pass.BACKWARD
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

    @property
    def tables(self) -> dict[str, np.ndarray]:
        return {**self._row_tables, **self._column_tables}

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

    def element_tables(self, inner: int, pixels: int) -> dict[str, np.ndarray]:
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
