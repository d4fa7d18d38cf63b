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
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import InMemory, arrays_of, entry_of
from mxpool.jit.control import Variable, counting, when
from mxpool.jit.isa import lanes
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import F32, I32, I64, Operand, Value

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
    source_step: Any
    tap_step: Any
    dilation: Any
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
    #: From it to the next strip: in units, and in filters.
    onward: tuple[Value, Value]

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

    def prefetch(self, x: Value, row: Row) -> None:
        """For the next strip, the rows of x that this output row is the first to read."""
        args, columns, (units, filters) = self.args, self.key.columns, self.onward
        last, ahead = row.source + (row.taps - 1) * args.dilation, units * columns.source_step
        with counting(0, args.source_step, unroll=False) as back:
            line = memory.advanced(self._line(x, last - back), ahead * args.pitch + filters)
            for offset in columns.reads(self.units):
                memory.prefetch(memory.advanced(line, args.pitch * offset))


def _convolve(strip: _Strip) -> None:
    args, key, (x, packed) = strip.args, strip.key, arrays_of(strip.call, 2)
    assert key.ending
    writer, phases = Writer(key.ending, strip.call, args, strip.filter), key.columns.phases
    bias, (units, filters) = writer.bias(0, strip.count), strip.onward
    with counting(*strip.rows, unroll=False) as number:
        row, position = entry_of(Row, strip.call, args.rows, number), strip.position(number)
        strip.prefetch(x, row)
        totals = [Variable(bias) for _ in strip.outputs]
        with counting(0, row.taps, unroll=False) as i, strip.terms() as term:
            places = strip.panel_line(packed, row.tap + i * args.tap_step, term)
            weights = [memory.load(place, lanes()) for place in places]

            def multiply(value: Value, output: int, tap: int) -> None:
                totals[output].value = v.math("fmuladd", value, weights[tap], totals[output].value)

            strip.read(x, row.source + i * args.dilation, term, multiply)
        for output, total in enumerate(totals):
            writer.prefetch(position + output + units * phases, filters)
            is_inside = output <= len(totals) - phases  # a row may end within its last unit
            with (
                nullcontext()
                if is_inside
                else when(strip.unit * phases + output < args.output_width)
            ):
                writer.write(position + output, 0, strip.count, total.value)


def _correlate(strip: _Strip, packed: Value) -> None:
    args, key, (x, _, dy) = strip.args, strip.key, arrays_of(strip.call, 3)
    taps, zero, (units, filters) = key.columns.taps, v.constant(0, F32, lanes()), strip.onward
    chains = min(-(-_CHAINS // taps), strip.units)
    with counting(0, args.tap_rows, unroll=False) as i, strip.terms() as term:
        totals = [[Variable(zero) for _ in range(chains)] for _ in range(taps)]
        with counting(*strip.rows, unroll=False) as number:
            row = entry_of(Row, strip.call, args.rows, number)
            first = element_at(dy, key.dtype, strip.position(number) * args.channels, strip.filter)
            places = [memory.advanced(first, args.channels * output) for output in strip.outputs]
            with when(i + term == 0):
                strip.prefetch(x, row)
                memory.prefetch(memory.advanced(v.joined(places), units * args.channels + filters))
            with when((i - row.tap).below(row.taps), likely=True):
                gradients = [loaded(place, key.dtype, strip.count) for place in places]

                def multiply(value: Value, output: int, tap: int) -> None:
                    total = totals[tap][output % chains]
                    total.value = v.math("fmuladd", value, gradients[output], total.value)

                strip.read(x, row.source + (i - row.tap) * args.dilation, term, multiply)
        for place, sums in zip(strip.panel_line(packed, i, term), totals, strict=True):
            memory.store(place, sum((each.value for each in sums), memory.load(place, lanes())))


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
    with (
        counting(*((part + n) * args.bands // args.parts for n in (0, 1))) as band,
        counting(0, args.block_count) as number,
    ):
        block, within = entry_of(Block, call, args.blocks, number), band % args.image_bands
        first, end = ((within + n) * args.output_height // args.image_bands for n in (0, 1))
        place = band // args.image_bands, (first, end), block.first
        for units in key.columns.sizes:
            with when(block.units == units), counting(low, high, lanes(), unroll=False) as filter_:
                is_last = filter_ + lanes() == high
                onward = is_last.cast("zext", I64) * units, v.where(is_last, low - filter_, lanes())
                strip = _Strip(key, call, args, *place, units, filter_, onward)
                _convolve(strip) if key.ending else _correlate(strip, copy)


def slider(key: KernelKey) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run(key, call, task)

    return kernel
