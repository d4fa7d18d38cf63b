"""``result[image, y, x] = sum(row.weight * column.weight * source[image, row, column])``

The sum is over the taps of row `y` and of column `x`. The gradient is the same kernel on the
transposed taps, so each element is written once, in an order that no thread count changes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import table_of, unpack
from mxpool.jit.blocks import Block, Lines, for_each_block, lanes_of
from mxpool.jit.control import Variable, counting, either, when
from mxpool.jit.isa import target
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import I64, Value

from .taps import Span, Tap, line_sum, weighted_sum

#: Elements by which rows are prefetched, unless the next planes are nearer.
_AHEAD = 512


class Arguments(NamedTuple):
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
class KernelKey(Static):
    dtype: str
    along_rows: bool = False
    has_factors: bool = False


def _store(args: Arguments, block: Block, place: Value, value: Value) -> None:
    block.store(place, either(args.add == 0, lambda: value, lambda: value + block.load(place)))


def _unrolled(usual: int, emit: Callable[..., Any], *spans: Span) -> Any:
    """``emit(*spans)``, with a copy for the `usual` number of taps, whose loops are unrolled."""
    fixed = [span._replace(size=v.constant(usual, I64)) for span in spans]
    are_usual = reduce(Value.__and__, (span.size == usual for span in spans))
    return either(are_usual, lambda: emit(*fixed), lambda: emit(*spans), likely=None)


def _across_channels(key: KernelKey, call: Value, image: Value, rows: list[Value]) -> None:
    """Lanes are channels. `image` counts runs of channels too."""
    (args, arrays), real = unpack(Arguments, call), memory.ELEMENTS[key.dtype]
    runs = (args.channels + args.task_channels - 1) // args.task_channels
    image, channel = image // runs, image % runs * args.task_channels
    channels = v.minimum(args.channels - channel, args.task_channels)
    source = Lines(memory.address(arrays[0], real, image * args.source_image, channel), 1)
    result = memory.address(arrays[1], real, image * args.result_image, channel)
    factors = memory.address(arrays[2], real, channel) if key.has_factors else None

    def alone(block: Block, place: Value, column: Span) -> None:
        total = partial(weighted_sum, block, source, factors=factors)
        value = _unrolled(2, total, row, column) if key.has_factors else total(row, column)
        _store(args, block, place, value)

    def together(taps: int, block: Block, place: Value, column: Span) -> None:
        """A run of rows that tap the same one or two are blends of the same sums."""
        lines = [Lines(source.at(row.tap(index).offset), 1) for index in range(taps)]
        sums = _unrolled(
            taps, lambda span: tuple(line_sum(block, line, span) for line in lines), column
        )
        with counting(0, done.value - y) as number:
            weights = [row.tap(taps * number + index).weight(real) for index in range(taps)]
            blend = sums[0] * weights[0]
            if taps == 2:
                blend = v.math("fmuladd", sums[1], weights[1], blend)
            _store(args, block, memory.advanced(place, number * args.result_row), blend)

    def each_pixel(body: Callable[[Block, Value, Span], None]) -> None:
        with counting(0, args.width) as x:
            place = memory.advanced(result, y * args.result_row, x * args.result_column)
            column = Span.of(table_of(call, args.columns), x)
            for_each_block(channels, real, lambda block: body(block, place, column))

    done = Variable(rows[0])
    with counting(*rows) as y, when(y >= done.value):
        row = Span.of(table_of(call, args.rows), y)
        if key.has_factors:
            each_pixel(alone)
        else:
            run_end = memory.load(memory.advanced(table_of(call, args.run_ends), y))
            done.value = v.minimum(run_end, rows[1])
            for taps in (1, 2):
                with when(row.size == taps):
                    each_pixel(partial(together, taps))
            with when((row.size == 0) | (row.size > 2)):
                each_pixel(alone)


def _along_rows(key: KernelKey, call: Value, task_images: Value, rows: list[Value]) -> None:
    """Lanes are neighbouring results, and a register block lies in as many images.

    `launches._permute_tables` explains chunks, windows and terms.
    """
    (args, arrays), real = unpack(Arguments, call), memory.ELEMENTS[key.dtype]
    width, unroll = lanes_of(real), target().unroll
    picks = table_of(call, args.picks, ir.IntType(v.bits(real)))
    weights = table_of(call, args.weights, picks.type.pointee if key.has_factors else real)

    def ahead(image: Value) -> Value:
        return v.where(image > _AHEAD, _AHEAD, unroll * image)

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
                memory.prefetch(memory.advanced(place, window.offset, ahead(args.source_image)))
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
                memory.prefetch(memory.advanced(place, x, ahead(args.result_image)))
                _store(args, block, place, vector_of(sources, filters, row, x // width))

    first = task_images * unroll
    either(first + 1 < args.images, lambda: band(unroll), lambda: band(1))


@staged
def _run(key: KernelKey, call: Value, task: Value) -> None:
    args, _ = unpack(Arguments, call)
    top = task % args.bands * args.task_rows
    rows = [top, v.minimum(top + args.task_rows, args.height)]
    (_along_rows if key.along_rows else _across_channels)(key, call, task // args.bands, rows)


def resize(key: KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run(key, call, task)

    return kernel
