"""What both kernels share: their arguments, and the way from an image to its transformed tiles.

Each thread keeps transformed data in scratch memory of its own, as 36 matrices, so that it is still
in the cache when it is multiplied.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import table_of, unpack
from mxpool.jit.control import counting
from mxpool.jit.isa import lanes
from mxpool.jit.staging import staged
from mxpool.jit.team import thread_number
from mxpool.jit.vector import F32, I64, Operand, Value

from .algebra import MATRICES, OUTPUTS, SIDE, TAPS, B, Grid, at, load, sandwich

#: The channels that are multiplied at a time.
CHUNK = 64
#: A cache line between matrices, or the 36 would compete for one set of the cache.
SPACING = 16

#: An image, a row and a column.
Place = tuple[Value, Value, Value]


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
    flipped: Any  # whether the taps are read last to first
    task_tiles: Any
    task_channels: Any
    task_filters: Any
    # In floats of a thread's scratch memory: from one of 36 matrices to the next, where each area
    # starts (the inputs' at 0), and the size of it all.
    input_plane: Any
    product_plane: Any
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


@staged
def open_frame(call: Value) -> Frame:
    """The step's first array is the scratch memory of all threads."""
    args, (scratch, *arrays) = unpack(Arguments, call)
    return Frame(
        args._replace(reals=tuple(each.to(F32) for each in args.reals)),
        table_of(call, args.zeros, F32),
        tuple(arrays[:5]),
        at(scratch, thread_number(call) * args.thread_floats),
    )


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


def _position_at(
    frame: Frame, array: Value, place: Place, sizes: tuple[Value, ...]
) -> tuple[Value, Value]:
    """Its address, and whether it is in the image. One that is not holds zeros."""
    (image, row, column), (height, width, pitch) = place, sizes
    address = at(array, ((image * height + row) * width + column) * pitch)
    inside = row.below(height) & column.below(width)
    return v.each(v.builder().select, inside, address, frame.zeros), inside


def input_at(frame: Frame, place: Place) -> tuple[Value, Value]:
    """A position of the step's x, counted from the start of its padding."""
    args, (image, row, column) = frame.args, place
    place = (image, row - args.pad_top, column - args.pad_left)
    return _position_at(frame, frame.arrays[0], place, (args.height, args.width, args.source_pitch))


def gradient_at(frame: Frame, place: Place) -> tuple[Value, Value]:
    """A position of dy, in a step that has it after x."""
    sizes = (frame.args.output_height, frame.args.output_width, frame.args.filters)
    return _position_at(frame, frame.arrays[1], place, sizes)


def beside(args: Arguments, place: Place, down: Operand, across: Operand) -> Place:
    """That many taps, or outputs of a tile, further on."""
    image, row, column = place
    return image, row + args.dilation * down, column + args.dilation * across


def patch(args: Arguments, first: Place, side: int) -> list[list[Place]]:
    return [[beside(args, first, i, j) for j in range(side)] for i in range(side)]


def gather(first: Value, plane: Value) -> list[list[Value]]:
    """A vector from each of 36 matrices."""
    return [[load(first, plane * (i * SIDE + j)) for j in range(SIDE)] for i in range(SIDE)]


def scatter(grid: Grid, first: Value, plane: Value) -> None:
    for index, value in enumerate(value for line in grid for value in line):
        memory.store(at(first, plane * index), value)


@staged
def transform_input(frame: Frame, tile: Value, slot: Value, low: Value, count: Value) -> None:
    """Some channels of the step's x, into (chunk, 36, slot, channel)."""
    args = frame.args
    places = [
        [input_at(frame, each)[0] for each in line]
        for line in patch(args, corner(args, tile), SIDE)
    ]
    with counting(0, count, lanes()) as channel:
        grid = sandwich(B, [[load(place, low, channel) for place in line] for line in places])
        for line in places[TAPS - 1 :]:  # what the next tile is the first to read
            for place in line[TAPS - 1 :]:
                memory.prefetch(at(place, low, channel, args.source_pitch * OUTPUTS))
        chunk = channel // CHUNK * MATRICES * args.input_plane
        scatter(grid, at(frame.scratch, chunk, slot * CHUNK, channel % CHUNK), args.input_plane)
