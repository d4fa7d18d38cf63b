"""What both kernels share: their arguments, and the way from an image to its transformed tiles.

Each thread keeps transformed data in scratch memory of its own, as 36 matrices, so that it is still
in the cache when it is multiplied.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import table_of, unpack
from mxpool.jit.control import counting
from mxpool.jit.isa import lanes
from mxpool.jit.staging import staged
from mxpool.jit.team import thread_number
from mxpool.jit.vector import F32, I64, Operand, Value

from .algebra import MATRICES, OUTPUTS, SIDE, TAPS, B, Grid, at, load, transformed

#: The channels that are multiplied at a time.
CHUNK = 64
#: A cache line between matrices or tiles, or they would compete for one set of the cache.
SPACING = 16

#: A vector that holds the addresses of a row of a tile.
_LINE = 8

#: An image, a row and a column.
Place = tuple[Value, Value, Value]


class Stack(NamedTuple):
    """How 36 matrices with a row for each tile lie: the floats from one to the next, of each."""

    matrix: int
    slot: int

    @classmethod
    def by_tile(cls, columns: int) -> Stack:
        return cls(columns, MATRICES * columns + SPACING)

    @classmethod
    def by_matrix(cls, columns: int, tiles: int) -> Stack:
        return cls(tiles * columns + SPACING, columns)


class Arguments(NamedTuple):
    tiles: Any
    tile_rows: Any
    tile_columns: Any
    height: Any
    width: Any
    channels: Any
    pad_top: Any
    pad_left: Any
    output_height: Any
    output_width: Any
    filters: Any
    dilation: Any
    # The floats from one position to the next.
    source_pitch: Any
    residual_pitch: Any
    result_pitch: Any
    #: 2 for a 4x4 deconvolution, of which the sizes above are one phase's.
    stride: Any
    #: In the filter, from one of a window's three taps to the next.
    tap_step: Any
    task_tiles: Any
    task_channels: Any
    task_filters: Any
    # In floats of a thread's scratch memory: from one chunk of inputs to the next, where each area
    # starts (the inputs' at 0), and the size of it all.
    input_chunk: Any
    products: Any
    weights: Any
    worklist: Any
    thread_floats: Any
    zeros: Any = 0  # a table that is read in place of a position outside the image
    reals: Any = (0.0,) * 4  # the first fields of an Activation


class Frame(NamedTuple):
    args: Arguments
    zeros: Value
    arrays: tuple[Value, ...]
    scratch: Value
    #: Of the rows and of the columns.
    phases: tuple[Value, Value]


@staged
def open_frame(call: Value) -> Frame:
    """The step's first array is the scratch memory of all threads."""
    args, (scratch, *arrays) = unpack(Arguments, call)
    return Frame(
        args._replace(reals=tuple(each.to(F32) for each in args.reals)),
        table_of(call, args.zeros, F32),
        tuple(arrays[:5]),
        at(scratch, thread_number(call) * args.thread_floats),
        (v.constant(0, I64),) * 2,
    )


@staged
def in_phase(frame: Frame, number: Value) -> Frame:
    return frame._replace(phases=(number // frame.args.stride, number % frame.args.stride))


def tap_of(frame: Frame, axis: int, n: Operand) -> tuple[Value, Value]:
    """The filter's tap that is a window's n-th along an axis, and whether there is one.

    A phase of a 4x4 deconvolution lacks the first or the last, and then gives the middle one.
    """
    middle = frame.phases[axis] + 1
    tap = middle + frame.args.tap_step * (n - 1)
    exists = tap.below(frame.args.stride + (TAPS - 1))
    return v.where(exists, tap, middle), exists


def worklist_at(frame: Frame, *offsets: Operand) -> Value:
    """The address of a 64-bit word of the list of what to compute directly."""
    return memory.address(at(frame.scratch, frame.args.worklist), I64, *offsets)


def corner(args: Arguments, tile: Value) -> Place:
    """The place of a tile's first output.

    Its others follow at the layer's dilation, so that many tiles interleave along each axis.
    """
    line, step = tile // args.tile_columns, args.dilation
    numbers = (line % args.tile_rows, tile % args.tile_columns)
    top, left = (number // step * (step * (OUTPUTS - 1)) + number for number in numbers)
    return line // args.tile_rows, top, left


class Source(NamedTuple):
    """A feature map that holds zeros outside its image."""

    data: Value
    height: Value
    width: Value
    pitch: Value
    top: Operand
    left: Operand
    zeros: Value

    def _located(self, image: Value, row: Value, column: Value) -> tuple[Value, Value]:
        row, column = row - self.top, column - self.left
        offset = ((image * self.height + row) * self.width * self.pitch + column * self.pitch) * 4
        inside = row.below(self.height) & column.below(self.width)
        data, zeros = (each.cast("ptrtoint", I64) for each in (self.data, self.zeros))
        return v.where(inside, offset + data, zeros), inside

    def at(self, place: Place) -> tuple[Value, Value]:
        """A position's address, and whether it is in the image."""
        address, inside = self._located(*place)
        return address.cast("inttoptr", F32.as_pointer()), inside

    def patch(self, first: Place, side: int, step: Value) -> Callable[[int, int], Value]:
        """The address of each position of a square, whose neighbours are `step` apart."""
        (image, top, left), table = first, memory.local_array(I64, side * _LINE)
        columns = v.iota(I64, _LINE) * step + left
        for i in range(side):
            addresses, _ = self._located(image, top + step * i, columns)
            memory.store(memory.advanced(table, i * _LINE), addresses)
        table = v.opaque(table)  # a load is quicker than extracting a lane
        return lambda i, j: memory.word(table, i * _LINE + j, F32.as_pointer())


def data_of(frame: Frame) -> Source:
    """The step's x, whose positions count from the start of its padding."""
    args = frame.args
    sizes = (args.height, args.width, args.source_pitch, args.pad_top, args.pad_left)
    return Source(frame.arrays[0], *sizes, frame.zeros)


def gradient_of(frame: Frame) -> Source:
    """dy, in a step that has it after x."""
    sizes = (frame.args.output_height, frame.args.output_width, frame.args.result_pitch)
    return Source(frame.arrays[1], *sizes, 0, 0, frame.zeros)


def beside(args: Arguments, place: Place, down: Operand, across: Operand) -> Place:
    """That many taps, or outputs of a tile, further on."""
    image, row, column = place
    return image, row + args.dilation * down, column + args.dilation * across


def gather(first: Value, plane: int) -> list[list[Value]]:
    """A vector from each of 36 matrices."""
    return [[load(first, plane * (i * SIDE + j)) for j in range(SIDE)] for i in range(SIDE)]


def scatter(grid: Grid, first: Value, plane: int) -> None:
    for index, value in enumerate(value for line in grid for value in line):
        memory.store(at(first, plane * index), value)


def transform_input(
    frame: Frame, stack: Stack, first: Place, slot: Value, low: Operand, count: Value
) -> Callable[[int, int], Value]:
    """Some channels of a tile of x, into a `stack` for each chunk. Gives the tile's addresses."""
    args = frame.args
    place = data_of(frame).patch(first, SIDE, args.dilation)
    with counting(0, count, lanes()) as channel:
        offset, lines = channel + low, []
        for i in range(SIDE):
            places = [place(i, j) for j in range(SIDE)]
            lines.append(transformed(B, [load(each, offset) for each in places]))
            for each in places[TAPS - 1 :] if i >= TAPS - 1 else ():  # the next tile's new ones
                memory.prefetch(at(each, offset + args.source_pitch * OUTPUTS))
        start = at(
            frame.scratch, channel // CHUNK * args.input_chunk, slot * stack.slot, channel % CHUNK
        )
        for j, column in enumerate(zip(*lines, strict=True)):
            scatter([transformed(B, column)], at(start, j * stack.matrix), SIDE * stack.matrix)
    return place
