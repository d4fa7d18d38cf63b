"""The kernels, in which a *term* is one of a group's channels, permuted into all of its lanes::

    y[position, filter] = tail(bias + sum over taps and terms of x * weight)
    d_weight[tap, term, filter] = sum over positions of x * dy

A task is some bands of rows and some vectors of filters. It goes down a band with one register
block at a time, so that a row of x is still in the first cache when the next output row reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from mxpool.core.dtypes import DType
from mxpool.core.layout import ceil_div
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of, entry_of
from mxpool.jit.control import Variable, counting, when
from mxpool.jit.isa import lanes
from mxpool.jit.staging import Static, staged
from mxpool.jit.streams import Stream
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, I32, Operand, Value

from ..writer import NUMBERS, Ending, Writer, element_at, loaded
from .columns import Columns

#: The sums that are needed for each multiplication not to wait for the one before.
_CHAINS = 8


class Arguments(NamedTuple):
    # A task's number divided by each of these gives those of its part of the bands, and its share
    # of the vectors.
    part_period: Any
    share_period: Any
    parts: Any
    shares: Any
    bands: Any
    image_bands: Any
    block_count: Any
    channels: Any
    height: Any
    width: Any
    pitch: Any
    output_height: Any
    output_width: Any
    tap_rows: Any
    # As in `AxisZones`, for the rows.
    tap_step: Any
    dilation: Any
    streams: Any  # whether it prefetches the next band
    # Tables of each output `Row` and each `Block` of a row.
    rows: Any = 0
    blocks: Any = 0
    pitch0: Any = 0
    pitch1: Any = 0
    pitch2: Any = 0
    pitch3: Any = 0
    reals: Any = (0.0,) * NUMBERS


class Row(NamedTuple):
    """Its taps that are inside x: the first, the row that this one reads, and their number."""

    tap: Any
    source: Any
    taps: Any


class Block(NamedTuple):
    first: Any
    units: Any


@dataclass(frozen=True)
class KernelKey(Static):
    dtype: DType
    #: The channels of a group.
    group: int
    columns: Columns
    #: Whether the last vector may be partial.
    ragged: bool
    #: None for the weights' gradient, whose arrays are x, a packed copy for each part, and dy.
    ending: Ending | None


@dataclass(frozen=True)
class _Strip:
    """One register block's place in each row of a band."""

    key: KernelKey
    call: Value
    args: InMemory
    image: Value
    rows: tuple[Value, Value]
    unit: Value
    units: int
    filter: Value
    ahead: list[Stream]

    @property
    def count(self) -> Value | None:
        return self.args.channels - self.filter if self.key.ragged else None

    @property
    def outputs(self) -> range:
        return range(self.units * self.key.columns.phases)

    def position(self, row: Value) -> Value:
        """Of its first output."""
        line = self.image * self.args.output_height + row
        return line * self.args.output_width + self.unit * self.key.columns.phases

    def _line(self, x: Value, row: Value) -> Value:
        origin = self.unit * self.key.columns.source_step
        position = (self.image * self.args.height + row) * self.args.width + origin
        return element_at(x, self.key.dtype, position * self.args.pitch, self.filter)

    def panel_line(self, packed: Value, tap_row: Value, term: Operand) -> list[Value]:
        """The address of each tap of a row."""
        taps, group = self.key.columns.taps, self.key.group
        first = (self.filter * self.args.tap_rows + tap_row * lanes()) * (taps * group)
        start = memory.address(packed, F32, first, term * lanes())
        return [memory.advanced(start, tap * group * lanes()) for tap in range(taps)]

    @contextmanager
    def terms(self) -> Iterator[Operand]:
        group = self.key.group
        with counting(0, group, unroll=False) if group > 1 else nullcontext(0) as term:
            yield term

    def read(
        self, x: Value, row: Value, term: Operand, use: Callable[[Value, int, int], None]
    ) -> None:
        """Calls `use` with each vector of a row of x, and each output and tap that read it."""
        key, line = self.key, self._line(x, row)
        origin = self.unit * key.columns.source_step
        for offset, readers in key.columns.reads(self.units).items():
            is_inside = key.columns.is_inside(offset, self.units)
            with (
                nullcontext() if is_inside else when((origin + offset).below(self.args.width), True)
            ):
                value = loaded(
                    memory.advanced(line, self.args.pitch * offset), key.dtype, self.count
                )
                if key.group > 1:
                    value = v.permute((v.iota(I32, lanes()) & -key.group) + term, value)
                for output, tap in readers:
                    use(value, output, tap)

    def prefetch(self) -> None:
        for stream in self.ahead:
            stream.turn()


def _convolve(strip: _Strip) -> None:
    args, key, (x, packed) = strip.args, strip.key, arrays_of(strip.call, 2)
    assert key.ending
    writer, phases = Writer(key.ending, strip.call, args, strip.filter), key.columns.phases
    bias = writer.bias(0, strip.count)
    with counting(*strip.rows, unroll=False) as number:
        row, position = entry_of(Row, strip.call, args.rows, number), strip.position(number)
        strip.prefetch()
        totals = [Variable(bias) for _ in strip.outputs]
        with counting(0, row.taps, unroll=False) as i, strip.terms() as term:
            places = strip.panel_line(packed, row.tap + i * args.tap_step, term)
            weights = [memory.load(place, lanes()) for place in places]

            def multiply(value: Value, output: int, tap: int) -> None:
                totals[output].value = v.math("fmuladd", value, weights[tap], totals[output].value)

            strip.read(x, row.source + i * args.dilation, term, multiply)
        for output, total in enumerate(totals):
            is_inside = output <= len(totals) - phases  # a row may end within its last unit
            with (
                nullcontext()
                if is_inside
                else when(strip.unit * phases + output < args.output_width)
            ):
                writer.write(position + output, 0, strip.count, total.value)


def _correlate(strip: _Strip, packed: Value) -> None:
    args, key, (x, _, dy) = strip.args, strip.key, arrays_of(strip.call, 3)
    taps, zero = key.columns.taps, v.constant(0, F32, lanes())
    chains = min(ceil_div(_CHAINS, taps), strip.units)
    with counting(0, args.tap_rows, unroll=False) as i, strip.terms() as term:
        totals = [[Variable(zero) for _ in range(chains)] for _ in range(taps)]
        with counting(*strip.rows, unroll=False) as number:
            row = entry_of(Row, strip.call, args.rows, number)
            first = element_at(dy, key.dtype, strip.position(number) * args.channels, strip.filter)
            places = [memory.advanced(first, args.channels * output) for output in strip.outputs]
            with when(i + term == 0):
                strip.prefetch()
            with when((i - row.tap).below(row.taps), likely=True):
                gradients = [loaded(place, key.dtype, strip.count) for place in places]

                def multiply(value: Value, output: int, tap: int) -> None:
                    total = totals[tap][output % chains]
                    total.value = v.math("fmuladd", value, gradients[output], total.value)

                strip.read(x, row.source + (i - row.tap) * args.dilation, term, multiply)
        for place, sums in zip(strip.panel_line(packed, i, term), totals, strict=True):
            memory.store(place, sum((each.value for each in sums), memory.load(place, lanes())))


def _next_band(
    key: KernelKey, call: Value, image: Value, rows: tuple[Value, Value], share: Value, turns: Value
) -> Iterator[Stream]:
    """A share of as much of x and of y, or dy, as a band has, from where that ends."""
    args, (first, end), arrays = InMemory.of(Arguments, call), rows, arrays_of(call, 4)
    last = entry_of(Row, call, args.rows, end - 1)
    read = image * args.height + last.source + (last.taps - 1) * args.dilation + 1
    y = (
        (arrays[3], key.ending.dtypes[0], args.pitch0)
        if key.ending
        else (arrays[2], key.dtype, args.channels)
    )
    maps = (
        (arrays[0], key.dtype, args.pitch, args.width, read, args.height),
        (*y, args.output_width, image * args.output_height + end, args.output_height),
    )
    for array, dtype, pitch, width, line, height in maps:
        row = width * pitch * dtype.itemsize
        nbytes = row * height * (end - first) * args.streams // (args.output_height * args.shares)
        yield Stream(memory.advanced(array, line * row + share * nbytes), nbytes, turns)


@staged
def _run(key: KernelKey, call: Value, task: Value) -> None:
    args = InMemory.of(Arguments, call)
    part, share = task // args.part_period % args.parts, task // args.share_period % args.shares
    padded = v.round_up(args.channels, lanes())
    low, high = ((share + n) * (padded // lanes()) // args.shares * lanes() for n in (0, 1))
    floats = args.tap_rows * (key.columns.taps * key.group)  # of a filter
    copy = memory.address(arrays_of(call)[1], F32, part * padded * floats)
    if key.ending is None:
        memory.clear(memory.advanced(copy, low * floats), (high - low) * floats * 4)
    with counting(*((part + n) * args.bands // args.parts for n in (0, 1))) as band:
        image, within = band // args.image_bands, band % args.image_bands
        first, end = ((within + n) * args.output_height // args.image_bands for n in (0, 1))
        turns = args.block_count * (high - low) // lanes() * (end - first)
        ahead = list(_next_band(key, call, image, (first, end), share, turns))
        with counting(0, args.block_count) as number:
            block = entry_of(Block, call, args.blocks, number)
            for units in key.columns.sizes:
                with (
                    when(block.units == units),
                    counting(low, high, lanes(), unroll=False) as filter_,
                ):
                    strip = _Strip(
                        key, call, args, image, (first, end), block.first, units, filter_, ahead
                    )
                    _convolve(strip) if key.ending else _correlate(strip, copy)


def slider(key: KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run(key, call, task)

    return kernel
