"""The kernel for any transpose.

The axes that are innermost in the source are the *columns* of a matrix, and those that are
innermost in the result are its *rows*. A block of it is transposed in registers. The other axes
number the matrices.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div, strides_of
from mxpool.jit import blocks, memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import table_of, unpack
from mxpool.jit.blocks import Block, Lines
from mxpool.jit.compiler import native
from mxpool.jit.control import Variable, counting
from mxpool.jit.staging import Static, staged
from mxpool.jit.team import Kernel
from mxpool.jit.vector import Value

#: The short sides that have kernels of their own: colours, groups, and blocks of pixels.
_NARROW = (2, 3, 4, 9, 16)
#: Fewer elements than this are not worth compiling one of those for.
_LEAST_NARROW_SIZE = 4096


class _Axis(NamedTuple):
    """The steps are in elements."""

    length: int
    source_step: int
    result_step: int


class _Arguments(NamedTuple):
    # The lengths of the three axes that a task loops over, and how much of each it takes.
    planes: Any
    rows: Any
    columns: Any
    task_planes: Any
    task_rows: Any
    task_columns: Any
    # From one plane to the next, and from a row of the source or a column of the result.
    source_plane: Any
    result_plane: Any
    source_line: Any
    result_line: Any
    depth: Any
    #: A table of `depth` other axes.
    others: Any = 0
    #: A table of where each line of a `_Weave` starts.
    lines: Any = 0


class _Part(NamedTuple):
    """A task's part of one matrix."""

    source: Value
    result: Value
    rows: Value
    columns: Value


@dataclass(frozen=True)
class _Tiles(Static):
    """Moves a task's part in squares, with a vector for each of a square's lines."""

    itemsize: int

    def offsets(self, table: Value) -> list[Value]:
        """What `move` needs of the table `lines`."""
        return []

    @property
    def side(self) -> int:
        return blocks.tile_side(self.element)

    @property
    def element(self) -> ir.Type:
        return ir.IntType(8 * self.itemsize)

    def move(self, part: _Part, args: _Arguments, lines: list[Value]) -> None:
        result, source = Lines(part.result, args.result_line), Lines(part.source, args.source_line)
        blocks.transpose(result, source, part.rows, part.columns)


@dataclass(frozen=True)
class _Weave(_Tiles):
    """Interleaves a few long lines into one, or deals one out to a few. One line is a copy."""

    count: int
    interleaves: bool

    def offsets(self, table: Value) -> list[Value]:
        return [memory.word(table, line) for line in range(self.count)]

    def move(self, part: _Part, args: _Arguments, lines: list[Value]) -> None:
        count, side = self.count, self.side
        apart, woven = part[:2] if self.interleaves else part[1::-1]
        starts = [memory.advanced(apart, line) for line in lines]

        def move_vectors(vector: Block) -> None:
            separate = [(vector, start) for start in starts]
            joined = []
            for skipped in range(0, count * side, side):
                left = None if vector.used is None else vector.used * count - skipped
                joined.append((Block(vector.start * count + skipped, side, used=left), woven))
            sources, results = (separate, joined) if self.interleaves else (joined, separate)
            loaded = [each.load(start) for each, start in sources]
            numbers = np.arange(count * side).reshape(
                (count, -1) if self.interleaves else (-1, count)
            )
            for (each, start), wanted in zip(results, numbers.T.reshape(count, side), strict=True):
                each.store(start, _picked(loaded, wanted.tolist()))

        blocks.for_each_vector(part.columns if self.interleaves else part.rows, side, move_vectors)


def _picked(vectors: list[Value], wanted: list[int]) -> Value:
    """The `wanted` lanes, which are numbered through all the vectors."""
    side = len(wanted)
    result = vectors[0].shuffle([lane % side for lane in wanted])
    for number in sorted({lane // side for lane in wanted} - {0}):
        order = [side + w % side if w // side == number else n for n, w in enumerate(wanted)]
        result = result.shuffle(order, vectors[number])
    return result


@staged
def _run_task(mover: _Tiles, call: Value, task: Value) -> None:
    args, (source, result, *_) = unpack(_Arguments, call)
    offsets, rest = mover.offsets(table_of(call, args.lines)), Variable(task)

    def cut(length: Value, size: Value) -> tuple[Value, Value]:
        parts = (length + size - 1) // size
        start, rest.value = rest.value % parts * size, rest.value // parts
        return start, v.minimum(length - start, size)

    left, columns = cut(args.columns, args.task_columns)
    top, rows = cut(args.rows, args.task_rows)
    first, planes = cut(args.planes, args.task_planes)
    read = Variable(top * args.source_line + left)
    written = Variable(left * args.result_line + top)
    with counting(0, args.depth) as depth:
        axis = memory.advanced(table_of(call, args.others), depth * len(_Axis._fields))
        index, rest.value = rest.value % memory.word(axis, 0), rest.value // memory.word(axis, 0)
        read.value += index * memory.word(axis, 1)
        written.value += index * memory.word(axis, 2)
    with counting(first, first + planes) as plane:
        start = memory.address(source, mover.element, read.value, plane * args.source_plane)
        to = memory.address(result, mover.element, written.value, plane * args.result_plane)
        mover.move(_Part(start, to, rows, columns), args, offsets)


def transposer(mover: _Tiles) -> Kernel:
    def kernel(call: Any, task: int) -> None:
        _run_task(mover, call, task)

    return kernel


def _simplified(shape: Sequence[int], order: Sequence[int]) -> list[_Axis]:
    """In the result's order, without axes of length 1, and with those that stay together as one."""
    source_steps = strides_of(tuple(shape))
    result_steps = strides_of(tuple(shape[axis] for axis in order))
    axes: list[_Axis] = []
    for axis, result_step in zip(order, result_steps, strict=True):
        length, step = shape[axis], source_steps[axis]
        if length > 1:
            joins = axes and axes[-1].source_step == length * step
            axes.append(_Axis(length * (axes.pop().length if joins else 1), step, result_step))
    return axes or [_Axis(1, 1, 1)]


def _matrix(axes: list[_Axis], itemsize: int) -> tuple[_Tiles, list[_Axis], list[_Axis]]:
    """How a matrix is moved, and the axes of its rows and of its columns, outermost first."""
    by_source = sorted(axes, key=lambda axis: -axis.source_step)
    row, column = axes[-1], by_source[-1]
    if row == column:
        return _Weave(itemsize, 1, True), [], [column]
    rows, columns = axes[axes.index(column) + 1 :], by_source[by_source.index(row) + 1 :]
    tiles = _Tiles(itemsize)
    if _size(axes) >= _LEAST_NARROW_SIZE:
        for few, many in sorted(((rows, column), (columns, row)), key=lambda pair: _size(pair[0])):
            count = _size(few)
            if (
                count in _NARROW
                and count < many.length
                and 2 * few[-1].length <= max(tiles.side, 8)
            ):
                weave = _Weave(itemsize, count, few is rows)
                return (weave, few, [many]) if few is rows else (weave, [many], few)
    return tiles, [row], [column]


def _size(axes: Sequence[_Axis]) -> int:
    return math.prod(axis.length for axis in axes)


def _offsets(axes: Sequence[_Axis], step: str) -> np.ndarray:
    offsets = np.zeros(1, np.int64)
    for axis in axes:
        offsets = np.add.outer(offsets, np.arange(axis.length) * getattr(axis, step)).ravel()
    return offsets


def transpose(shape: Sequence[int], order: Sequence[int], itemsize: int) -> Launch:
    """A task is as square as the matrices allow, and fits the L1 cache."""
    axes = _simplified(shape, order)
    mover, row_axes, column_axes = _matrix(axes, itemsize)
    rows, columns, side = _size(row_axes), _size(column_axes), mover.side
    budget, lines = team.TASK_BYTES // 4 // itemsize, np.zeros(0, np.int64)
    if not isinstance(mover, _Weave):
        tiles = budget // side**2
        across = min(ceil_div(columns, side), max(4, tiles // ceil_div(rows, side)))
        task_rows, task_columns = max(tiles // across, 1) * side, across * side
    elif mover.interleaves:
        task_rows, task_columns = rows, v.round_up(budget // rows, side)
        lines = _offsets(row_axes, "source_step")
    else:
        task_rows, task_columns = v.round_up(budget // columns, side), columns
        lines = _offsets(column_axes, "result_step")
    task_planes = max(budget // (min(rows, task_rows) * min(columns, task_columns)), 1)
    # Innermost first. A task loops over the first that is long enough to be worth a loop.
    others = [axis for axis in reversed(axes) if axis not in row_axes + column_axes]
    planes = max(others, key=lambda axis: min(axis.length, 8, task_planes), default=_Axis(1, 0, 0))
    others = [axis for axis in others if axis != planes]
    lengths, per_task = (planes.length, rows, columns), (task_planes, task_rows, task_columns)
    line_steps = row_axes[-1].source_step if row_axes else 0, column_axes[-1].result_step
    return team.launch(
        native(transposer, mover),
        _size(others) * math.prod(map(ceil_div, lengths, per_task)),
        2 * _size(axes) * itemsize / team.BYTES_PER_US,
        _Arguments(*lengths, *per_task, *planes[1:], *line_steps, len(others)),
        others=np.array(others, np.int64),
        lines=lines,
    )
