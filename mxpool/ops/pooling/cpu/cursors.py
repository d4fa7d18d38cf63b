"""Where a kernel's loops are: the task, the register block, and a window's rows and columns."""

from __future__ import annotations

from typing import NamedTuple

from mxpool.jit import vector as v
from mxpool.jit.isa import target
from mxpool.jit.staging import staged
from mxpool.jit.vector import I64, Value, where

from .arguments import Task
from .frame import Frame, KernelKey


class Placement(NamedTuple):
    """Where a register block lies among the sources, or among the targets."""

    #: Where each vector starts in group 0.
    origin: Value
    #: The last offset from there at which whole vectors may be accessed.
    room: Value
    #: The offset of this group.
    offset: Value


class RegisterBlock(NamedTuple):
    source: Placement
    target: Placement
    #: What each vector adds to the argmax codes in the tables, which are those of the first band.
    code_shift: Value
    banded: Value


class Rows(NamedTuple):
    """A cursor over the source rows of one target row."""

    target: Value
    taps: Value  # that are left, with this one
    row: Value
    height: Value  # the window's rows at each depth
    left: Value  # those that are left at this depth


class Columns(NamedTuple):
    first: Value
    taps: Value


@staged
def open_task(key: KernelKey, call: Value, index: Value) -> tuple[Frame, Task, RegisterBlock]:
    v.builder().function.attributes.add("noinline")  # or its C wrapper is a second copy to compile
    frame = Frame.of(key, call)
    task = _task_at(frame, index)
    return frame, task, _first_block(frame, task)


def _task_at(frame: Frame, index: Value) -> Task:
    size = len(Task._fields) + 4  # four of the fields are pairs
    words = [frame.table("tasks", index * size + word, element=I64) for word in range(size)]
    return Task(*zip(words[:8:2], words[1:8:2], strict=True), *words[8:])


def vector_numbers() -> Value:
    return v.joined([v.constant(vector, I64) for vector in range(target().unroll)])


def _first_block(frame: Frame, task: Task) -> RegisterBlock:
    args, lanes, vector = frame.args, frame.key.lanes, vector_numbers()
    plane = v.minimum(vector, task.last_vector) * task.vector_planes
    channel, band = vector * args.vector_channels, vector * task.banded

    def side(plane_length: Value, band_length: Value) -> Placement:
        origin = plane * plane_length + band * band_length + channel
        room = args.planes * plane_length - origin[-1] - lanes
        return Placement(origin, room, v.constant(0, I64))

    # A task with all the channels writes one contiguous stretch, in ascending order. So a store of
    # a whole vector may run past its own targets: the task overwrites the surplus later. Only at
    # the stretch's end, or when adding to the result, must stores be masked.
    last_row = (task.groups[1] - 1) * args.target_plane + (task.rows[1] - 1) * args.target_row
    end = last_row + v.minimum(task.columns[1] * args.chunk * args.channels, args.target_row)
    contiguous = (task.blocks[1] - task.blocks[0] == args.blocks) & (args.splits == 1)
    room = where(contiguous & ~frame.add, end - channel[-1] - lanes, -1)
    return RegisterBlock(
        side(args.source_plane, args.band_source),
        side(args.target_plane, args.band_target)._replace(room=room),
        (band * args.band_code).to(frame.key.index),
        task.banded > 0,
    )


@staged
def move_to(frame: Frame, regs: RegisterBlock, group: Value) -> RegisterBlock:
    return regs._replace(
        source=regs.source._replace(offset=group * frame.args.source_plane),
        target=regs.target._replace(offset=group * frame.args.target_plane),
    )


@staged
def rows_of(frame: Frame, row: Value) -> Rows:
    first, taps, height = (
        frame.table(name, row).to(I64) for name in ("row_first", "row_count", "row_height")
    )
    return Rows(row, taps, first, height, height)


@staged
def next_row(frame: Frame, rows: Rows) -> Rows:
    args, wraps = frame.args, rows.left == 1
    step = where(wraps, args.depth_step - (rows.height - 1) * args.row_step, args.row_step)
    return rows._replace(
        taps=rows.taps - 1, row=rows.row + step, left=where(wraps, rows.height, rows.left - 1)
    )


@staged
def columns_of(frame: Frame, column: Value) -> Columns:
    return Columns(*(frame.table(x, column).to(I64) for x in ("column_first", "column_count")))


#: Quicker to compile than `min`.
least = staged(v.minimum)
