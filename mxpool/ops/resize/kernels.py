"""``result[image, y, x] = sum(row.weight * column.weight * source[image, row, column])``

The sum is over the taps of row `y` and of column `x`. The gradient is the same kernel on the
transposed taps, so each element is written once, in an order that no thread count changes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import table_of, unpack
from mxpool.jit.blocks import Block, Lines, for_each_block, lanes_of
from mxpool.jit.compiler import native
from mxpool.jit.control import Variable, counting, either, when
from mxpool.jit.isa import lanes, target
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I64, Value

from .taps import Span, Tap, WeightedTaps, line_sum, weighted_sum

#: Elements by which loads along rows are prefetched, unless the next planes are nearer.
_AHEAD = 512


class Steps(NamedTuple):
    """In elements, between the neighbours in an array ``(image, row, column, channel)``."""

    image: int
    row: int
    column: int


class _Arguments(NamedTuple):
    images: Any
    height: Any  # of the result
    width: Any
    channels: Any
    source_image: Any
    source_row: Any
    result_image: Any
    result_row: Any
    result_column: Any
    add: Any  # to the result, instead of overwriting it
    # A task is a band of rows, of some images or of some channels.
    bands: Any
    task_rows: Any
    task_channels: Any
    # Along rows, image `i` has the square filter ``i % filters``.
    filters: Any
    filter_side: Any
    # Tables
    rows: Any = 0
    columns: Any = 0
    run_ends: Any = 0
    terms: Any = 0
    picks: Any = 0
    weights: Any = 0


@dataclass(frozen=True)
class _KernelKey(Static):
    dtype: str
    along_rows: bool = False
    has_factors: bool = False


def _store(args: _Arguments, block: Block, place: Value, value: Value) -> None:
    block.store(place, either(args.add == 0, lambda: value, lambda: value + block.load(place)))


def _unrolled(emit: Callable[..., Any], *spans: Span) -> Any:
    """``emit(*spans)``. Enlarging takes two taps, and loops of a known length are unrolled."""
    pairs = [span._replace(size=v.constant(2, I64)) for span in spans]
    are_pairs = reduce(Value.__and__, (span.size == 2 for span in spans))
    return either(are_pairs, lambda: emit(*pairs), lambda: emit(*spans), likely=None)


def _across_channels(key: _KernelKey, call: Value, image: Value, rows: list[Value]) -> None:
    """Lanes are channels. `image` counts runs of channels too."""
    (args, arrays), real = unpack(_Arguments, call), memory.ELEMENTS[key.dtype]
    runs = (args.channels + args.task_channels - 1) // args.task_channels
    image, channel = image // runs, image % runs * args.task_channels
    channels = v.minimum(args.channels - channel, args.task_channels)
    source = Lines(memory.address(arrays[0], real, image * args.source_image, channel), 1)
    result = memory.address(arrays[1], real, image * args.result_image, channel)
    factors = memory.address(arrays[2], real, channel) if key.has_factors else None

    def weighted(block: Block, place: Value, row: Span, column: Span) -> None:
        def total(*spans: Span) -> Value:
            return weighted_sum(block, source, spans[0], spans[1], factors)

        _store(
            args,
            block,
            place,
            _unrolled(total, row, column) if factors is not None else total(row, column),
        )

    def between(block: Block, place: Value, row: Span, column: Span, count: Value) -> None:
        """`count` rows that lie between the same two are blends of the same two sums."""
        lines = [Lines(source.at(row.tap(index).offset), 1) for index in (0, 1)]
        above, below = _unrolled(
            lambda x: tuple(line_sum(block, line, x) for line in lines), column
        )
        with counting(0, count) as y:
            upper, lower = (row.tap(2 * y + index).weight(real) for index in (0, 1))
            blend = v.math("fmuladd", below, lower, above * upper)
            _store(args, block, memory.advanced(place, y * args.result_row), blend)

    def each_pixel(y: Value, body: Callable[..., None], *more: Value) -> None:
        with counting(0, args.width) as x:
            place = memory.advanced(result, y * args.result_row, x * args.result_column)
            column = Span.of(table_of(call, args.columns), x)
            for_each_block(channels, real, lambda block: body(block, place, row, column, *more))

    done = Variable(rows[0])
    with counting(*rows) as y, when(y >= done.value):
        row = Span.of(table_of(call, args.rows), y)
        if key.has_factors:
            each_pixel(y, weighted)
        else:
            end = memory.load(memory.advanced(table_of(call, args.run_ends), y))
            done.value = end = v.minimum(end, rows[1])
            either(
                row.size == 2,
                lambda: each_pixel(y, between, end - y),
                lambda: each_pixel(y, weighted),
            )


def _along_rows(key: _KernelKey, call: Value, task_images: Value, rows: list[Value]) -> None:
    """Lanes are neighbouring results, and a register block lies in as many images."""
    (args, arrays), real = unpack(_Arguments, call), memory.ELEMENTS[key.dtype]
    width, unroll = lanes_of(real), target().unroll
    ahead = v.where(args.source_image > _AHEAD, _AHEAD, unroll * args.source_image)
    picks = table_of(call, args.picks, ir.IntType(v.bits(real)))
    weights = table_of(call, args.weights, picks.type.pointee if key.has_factors else real)

    def add_terms(total: Variable, window: Tap, line: Value, factors: Value | None = None) -> None:
        """With a row of `factors`, a term's weights pick among those."""
        bounds = memory.advanced(table_of(call, args.terms), window.second_offset)
        with counting(memory.word(bounds, 0), memory.word(bounds, 1), width) as term:
            pick, weight = (memory.load(memory.advanced(x, term), width) for x in (picks, weights))
            weight = weight if factors is None else v.permute(weight, factors)
            added = v.math("fmuladd", v.permute(pick, line), weight, total.value)
            total.value = v.where(pick >= 0, added, total.value)

    def vector_of(sources: Value, filters: Value, row: Span, chunk: Value) -> Value:
        zeros = v.joined([v.constant(0, real, width)] * len(sources.registers))
        total = Variable(zeros)
        with Span.of(table_of(call, args.columns), chunk).taps() as window:
            inside = v.minimum(args.source_row - window.offset, width)
            block, mixed = Block(window.offset, width, used=inside), Variable(zeros)
            with row.taps() as tap:
                line = block.load(place := memory.advanced(sources, tap.offset))
                memory.prefetch(memory.advanced(place, window.offset, ahead))
                if key.has_factors:
                    factors = Block(tap.second_offset, width, used=args.filter_side).load(filters)
                    add_terms(total, window, line, factors)
                else:  # the weights are separable, so the rows are mixed first
                    mixed.value = v.math("fmuladd", line, tap.weight(real), mixed.value)
            if not key.has_factors:
                add_terms(total, window, mixed.value)
        return total.value

    def band(count: int) -> None:
        # Images past the last repeat it, and store what it does.
        images = v.minimum(v.joined([first + index for index in range(count)]), args.images - 1)
        sources = memory.address(arrays[0], real, images * args.source_image)
        results = memory.address(arrays[1], real, images * args.result_image)
        side = args.filter_side
        filters = memory.address(arrays[2], real, images % args.filters * side * side)
        with counting(*rows) as y:
            row = Span.of(table_of(call, args.rows), y)
            with counting(0, args.width, width) as x:
                block = Block(x, width, used=v.minimum(args.width - x, width))
                place = memory.advanced(results, y * args.result_row)
                _store(args, block, place, vector_of(sources, filters, row, x // width))

    first = task_images * unroll
    either(first + 1 < args.images, lambda: band(unroll), lambda: band(1))


@staged
def _run(key: _KernelKey, call: Value, task: Value) -> None:
    args, _ = unpack(_Arguments, call)
    top = task % args.bands * args.task_rows
    rows = [top, v.minimum(top + args.task_rows, args.height)]
    (_along_rows if key.along_rows else _across_channels)(key, call, task // args.bands, rows)


def resize(key: _KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run(key, call, task)

    return kernel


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
        task_channels = v.round_up(ceil_div(channels, runs), width * target().unroll)
        parts = images * ceil_div(channels, task_channels)
    task_rows = ceil_div(rows.targets, ceil_div(wanted, parts))
    bands = ceil_div(rows.targets, task_rows)
    shape = images, rows.targets, columns.targets, channels
    tasks = bands, task_rows, task_channels
    args = _Arguments(*shape, *source[:2], *result, add, *tasks, *filters or (1, 0))
    kernel = native(resize, _KernelKey(dtype.name, along_rows, has_factors))
    return team.launch(kernel, parts * bands, microseconds, args, **tables)
