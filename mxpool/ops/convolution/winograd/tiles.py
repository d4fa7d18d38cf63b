"""What both kernels share: their job, and the way from an image to its transformed tiles.

Each thread keeps transformed data in scratch memory of its own, as 36 matrices, so that it is still
in the cache when it is multiplied.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir

from mxpool.core.launch import WORD
from mxpool.jit import memory
from mxpool.jit import vector as v
from mxpool.jit.memory import word
from mxpool.jit.staging import staged
from mxpool.jit.vector import F32, F64, I32, I64, Operand, Value

from .algebra import MATRICES, OUTPUTS, SIDE, TAPS, B, Grid, at, counting, lanes, load, sandwich

#: The channels that are multiplied at a time.
CHUNK = 64
#: A cache line between matrices, or the 36 would compete for one set of the cache.
SPACING = 16

#: An image, a row and a column.
Place = tuple[Value, Value, Value]


class Job(NamedTuple):
    """64-bit words, then an activation's four doubles, then a position's worth of zeros."""

    kernel: Any
    boxes: Any
    thread_number: Any  # the address of omp_get_thread_num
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
    flipped: Any  # whether the taps are read last to first
    box_tiles: Any
    box_channels: Any
    box_filters: Any
    # In floats: from one of 36 matrices to the next, and where the areas after the inputs' start.
    input_plane: Any
    product_plane: Any
    products: Any
    weights: Any
    notes: Any
    thread_floats: Any


class Work(NamedTuple):
    job: Job
    activation: tuple[Value, ...]
    zeros: Value
    arrays: tuple[Value, ...]
    scratch: Value


@staged
def open_work(call: Value) -> Work:
    """The step's first array is the scratch memory of all threads."""
    words, size = word(call, WORD["arguments"], I64.as_pointer()), len(Job._fields)
    job = Job(*(word(words, index) for index in range(size)))
    scratch, *arrays = (word(call, WORD["arrays"] + i, F32.as_pointer()) for i in range(6))
    function = job.thread_number.cast("inttoptr", ir.FunctionType(I32, []).as_pointer())
    thread = Value(v.builder().call(function.only, [])).to(I64)
    thread = v.where(word(call, WORD["threads"]) > 1, thread, 0)
    return Work(
        job,
        tuple(word(words, size + index, F64).to(F32) for index in range(4)),
        at(memory.address(words, I64, size + 4)),
        tuple(arrays),
        at(scratch, thread * job.thread_floats),
    )


def note(work: Work, *offsets: Operand) -> Value:
    """The address of one of the 64-bit words in which a kernel lists what to compute directly."""
    return memory.address(at(work.scratch, work.job.notes), I64, *offsets)


def corner(job: Job, tile: Value) -> Place:
    """Of a tile's first output."""
    line = tile // job.tile_columns
    return line // job.tile_rows, line % job.tile_rows * OUTPUTS, tile % job.tile_columns * OUTPUTS


def _position_at(
    work: Work, array: Value, place: Place, sizes: tuple[Value, ...]
) -> tuple[Value, Value]:
    """Its address, and whether it is in the image. One that is not holds zeros."""
    (image, row, column), (height, width, channels) = place, sizes
    address = at(array, ((image * height + row) * width + column) * channels)
    inside = row.below(height) & column.below(width)
    return v.each(v.builder().select, inside, address, work.zeros), inside


def input_at(work: Work, place: Place) -> tuple[Value, Value]:
    """A position of the step's x, counted from the start of its padding."""
    job, (image, row, column) = work.job, place
    place = (image, row - job.pad_top, column - job.pad_left)
    return _position_at(work, work.arrays[0], place, (job.height, job.width, job.channels))


def gradient_at(work: Work, place: Place) -> tuple[Value, Value]:
    """A position of dy, in a step that has it after x."""
    sizes = (work.job.output_height, work.job.output_width, work.job.filters)
    return _position_at(work, work.arrays[1], place, sizes)


def patch(first: Place, side: int) -> list[list[Place]]:
    image, top, left = first
    return [[(image, top + i, left + j) for j in range(side)] for i in range(side)]


def gather(first: Value, plane: Value) -> list[list[Value]]:
    """A vector from each of 36 matrices."""
    return [[load(first, plane * (i * SIDE + j)) for j in range(SIDE)] for i in range(SIDE)]


def scatter(grid: Grid, first: Value, plane: Value) -> None:
    for index, value in enumerate(value for line in grid for value in line):
        memory.store(at(first, plane * index), value)


@staged
def transform_input(work: Work, tile: Value, slot: Value, low: Value, count: Value) -> None:
    """Some channels of the step's x, into (chunk, 36, slot, channel)."""
    job = work.job
    places = [[input_at(work, each)[0] for each in line] for line in patch(corner(job, tile), SIDE)]
    with counting(0, count, lanes()) as channel:
        grid = sandwich(B, [[load(place, low, channel) for place in line] for line in places])
        for line in places[TAPS - 1 :]:  # what the next tile is the first to read
            for place in line[TAPS - 1 :]:
                memory.prefetch(at(place, low, channel, job.channels * OUTPUTS))
        chunk = channel // CHUNK * MATRICES * job.input_plane
        scatter(grid, at(work.scratch, chunk, slot * CHUNK, channel % CHUNK), job.input_plane)
