"""Chooses a resize's kernel, builds its tables, and cuts it into tasks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div
from mxpool.jit import team
from mxpool.jit.compiler import native
from mxpool.jit.isa import lanes, target
from mxpool.jit.vector import round_up

from .kernels import Arguments, KernelKey, resize
from .taps import WeightedTaps


class Steps(NamedTuple):
    """In elements, between the neighbours in an array ``(image, row, column, channel)``."""

    image: int
    row: int
    column: int


def _permute_tables(taps: WeightedTaps, dtype: DType) -> dict[str, np.ndarray]:
    """A *chunk* is a vector of results, and a *window* a vector of the sources that it taps.

    A *term* is one permute of a window: each lane picks one of its taps there, or -1 for none.
    """
    width, order = lanes(dtype.itemsize), np.lexsort((taps.source, taps.target))
    (chunk, lane), source = np.divmod(taps.target[order], width), taps.source[order]
    chunks = ceil_div(taps.targets, width)
    least = np.full(chunks, taps.sources)
    np.minimum.at(least, chunk, source)
    pick = (source - least[chunk]) % width
    keys, window = np.unique(chunk * taps.sources + source - pick, return_inverse=True)
    # A lane's taps in one window are consecutive, and each needs a term of its own.
    number = np.arange(len(order))
    is_first = np.diff(window * width + lane, prepend=-1) != 0
    rank = number - np.maximum.accumulate(number * is_first)
    counts = np.zeros(len(keys) + 1, np.int64)
    np.maximum.at(counts, window + 1, rank + 1)
    terms = counts.cumsum() * width
    picks = np.full(terms[-1], -1, f"i{dtype.itemsize}")
    weights = np.zeros(terms[-1], picks.dtype if taps.has_factors else dtype.name)
    places = terms[window] + rank * width + lane
    picks[places], weights[places] = pick, taps.weight[order]
    windows = WeightedTaps(*np.divmod(keys, taps.sources), np.arange(len(keys)), chunks, 0)
    columns = windows.table(1, "int64")
    return {"columns": columns, "terms": terms, "picks": picks, "weights": weights}


def launch(
    dtype: DType,
    images: int,
    channels: int,
    taps: tuple[WeightedTaps, WeightedTaps],
    steps: tuple[Steps, Steps],
    add: bool = False,
    filters: tuple[int, int] | None = None,
) -> Launch:
    """Of the source and the result, with these `steps`, given the `taps` of rows and columns.

    If they have factors, those are a third array. It is channels-last, unless the images are planes
    and `filters` gives their number and a side of at most a vector.
    """
    (rows, columns), (source, result) = taps, steps
    width, has_factors = lanes(dtype.itemsize), rows.has_factors
    is_packed = source.column == result.column == channels
    along_rows = bool(filters) if has_factors else is_packed and channels <= width // 2
    weights = "int64" if has_factors else dtype.name
    tables = {"rows": rows.table(source.row, weights)}
    pixels = rows.targets * columns.targets
    elements = images * channels * max(pixels, len(rows.target) * len(columns.target) // 4)
    microseconds = 2 * elements * dtype.itemsize / team.BYTES_PER_US
    wanted = team.tasks_for(microseconds)
    if along_rows:
        columns, task_channels = columns.interleaved(channels), 0
        tables |= _permute_tables(columns, dtype)
        parts = ceil_div(images, target().unroll)
    else:
        tables |= {"columns": columns.table(source.column, weights), "run_ends": rows.run_ends()}
        runs = ceil_div(min(wanted, team.CORES), images * rows.targets)
        task_channels = round_up(ceil_div(channels, runs), width * target().unroll)
        parts = images * ceil_div(channels, task_channels)
    task_rows = ceil_div(rows.targets, ceil_div(wanted, parts))
    bands = ceil_div(rows.targets, task_rows)
    shape = images, rows.targets, columns.targets, channels
    tasks = bands, task_rows, task_channels
    args = Arguments(*shape, *source[:2], *result, add, *tasks, *filters or (1, 0))
    kernel = native(resize, KernelKey(dtype.name, along_rows, has_factors))
    return team.launch(kernel, parts * bands, microseconds, args, **tables)
