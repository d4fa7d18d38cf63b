"""A tile, and the way between it and the arrays.

A tile is a box of positions, ``(depth, row, column)``, with a register block of channels at each.
One task works on it in its thread's own memory, which has three *rooms* of two *parts* each. Where
the arrays are planar, each lane is a plane, and they are *staged*: transposed through a room.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

from mxpool.jit import blocks, memory
from mxpool.jit import vector as v
from mxpool.jit.arguments import arrays_of
from mxpool.jit.blocks import Lines
from mxpool.jit.control import Variable, counting, when
from mxpool.jit.isa import target
from mxpool.jit.vector import I8, I32, I64, Operand, Value, where

from ..problem import ARRAYS
from .access import Access
from .accumulate import StateArray
from .cursors import vector_numbers
from .frame import Frame
from .reducers import State

#: A tile always has a depth, rows and columns.
RANK = 3
DEPTH, ROWS, COLUMNS = range(RANK)
ROOMS, PARTS = 3, 2


class TileAxis(NamedTuple):
    """A row of the table `tile_axes`."""

    sources: Any
    targets: Any
    tiles: Any
    #: From one tap to the next, and the weight of this axis in an argmax code.
    step: Any
    code_weight: Any
    #: Where its rows begin in the tables `tile_ranges` and `tile_windows`.
    ranges: Any
    windows: Any


class _Ranges(NamedTuple):
    """A row of the table `tile_ranges`: the first source and how many, and the same of targets."""

    source: Any
    sources: Any
    target: Any
    targets: Any


def row_of(frame: Frame, table: str, kind: Any, index: Operand) -> Any:
    fields = range(len(kind._fields))
    return kind(*(frame.table(table, index * len(fields) + n, element=I64) for n in fields))


class Range(NamedTuple):
    """The positions of a tile along one axis."""

    start: Value
    size: Value
    #: Of the whole axis.
    length: Value


class Tile(NamedTuple):
    """Its sources or its targets."""

    frame: Frame
    side: str
    ranges: tuple[Range, ...]
    #: Its first vector, counting through the channels of each plane, or else through the planes.
    vector: Value

    def along(self, axis: Operand) -> Range:
        """An axis that is not known until run time is the depth or the rows."""
        if not isinstance(axis, Value):
            return self.ranges[int(axis)]
        return Range(*map(partial(where, axis == DEPTH), *self.ranges[:COLUMNS]))

    @property
    def positions(self) -> Value:
        depth, rows, columns = self.ranges
        return depth.size * rows.size * columns.size

    @property
    def _plane_positions(self) -> Value:
        depth, rows, columns = self.ranges
        return depth.length * rows.length * columns.length

    @property
    def _is_planar(self) -> Value:
        planar: Value = self.frame.args.channels == 1
        return planar

    @property
    def pitch(self) -> int:
        """The lanes of a register block."""
        return target().unroll * self.frame.key.lanes

    @property
    def _planes(self) -> Value:
        """How many it has, if they are its lanes."""
        return v.minimum(self.frame.args.planes - self.vector * self.frame.key.lanes, self.pitch)

    def accessor(self) -> Callable[[Value, Value, Value], Access]:
        """Of a depth, row and column of a tile that `staged` has given."""
        frame, planar, (depth, rows, columns) = self.frame, self._is_planar, self.ranges
        args, lanes = frame.args, frame.key.lanes
        channels = where(planar, args.planes, args.channels)
        per_plane = (channels + (lanes - 1)) // lanes
        # Vectors after the last repeat it, and write the same values to the same place.
        last = where(planar, 1, args.planes) * per_plane - 1
        vector = v.minimum(vector_numbers() + self.vector, last)
        channel = vector % per_plane * lanes
        corner = (depth.start * rows.length + rows.start) * columns.length + columns.start
        direct = (vector // per_plane * self._plane_positions + corner) * channels + channel
        origin, count = where(planar, (vector - self.vector) * lanes, direct), channels - channel
        whole = reduce(operator.and_, (count[n] >= lanes for n in range(target().unroll)))
        pixel = where(planar, self.pitch, channels)
        line = pixel * where(planar, columns.size, columns.length)
        sheet, no_shift = (
            line * where(planar, rows.size, rows.length),
            v.constant(0, frame.key.index),
        )

        def access(level: Value, row: Value, column: Value) -> Access:
            offset = v.opaque(level * sheet + row * line + column * pixel)
            position = (
                (depth.start + level) * rows.length + rows.start + row,
                columns.start + column,
            )
            return Access(
                frame, self.side, origin, offset, no_shift, *position, False, lanes, count, whole
            )

        return access

    @contextmanager
    def each_position(self) -> Iterator[tuple[Value, Value, Value]]:
        depth, rows, columns = (each.size for each in self.ranges)
        with counting(0, depth) as level, counting(0, rows) as row, counting(0, columns) as column:
            yield level, row, column

    def write(self, states: Callable[[Value], State]) -> None:
        """Each result of a tile that `staged` has given, from the state at its index."""
        access, done = self.accessor(), Variable(v.constant(0, I64))
        with self.each_position() as position:
            self.frame.key.reducer.write(access(*position), states(done.value))
            done.value += 1

    def staged(self, room: Value) -> Tile:
        """The tile on channels-last arrays, with those that it loads copied to the room."""
        frame, reducer, planar = self.frame, self.frame.key.reducer, self._is_planar
        read, written = reducer.source_arrays, tuple[str, ...]()
        if self.side == "target":
            read, written = ("result", *reducer.target_arrays), reducer.results
        for array in read:
            with when(planar & frame.add if array == "result" else planar):
                self._transpose(room, array, inwards=True)
        arrays = (
            v.each(v.builder().select, planar, self._stage(room, name), array)
            if name in read + written
            else array
            for name, array in zip(ARRAYS, frame.arrays, strict=True)
        )
        return self._replace(frame=frame._replace(arrays=tuple(arrays)))

    def unstage(self, room: Value) -> None:
        """Copies the results out of the room, if they were staged there."""
        with when(self._is_planar):
            for array in self.frame.key.reducer.results:
                self._transpose(room, array, inwards=False)

    def _stage(self, room: Value, array: str) -> Value:
        return part_of(self.frame, room, int(array not in ("source", "result")))

    def _transpose(self, room: Value, array: str, inwards: bool) -> None:
        key, (depth, rows, columns), plane = self.frame.key, self.ranges, self._plane_positions
        dtype = key.reducer.reduction.argmax_dtype if array == "argmax" else key.dtype.name
        element, pitch = memory.ELEMENTS[str(dtype)], self.pitch
        planes = memory.address(
            self.frame.arrays[ARRAYS.index(array)], element, self.vector * key.lanes * plane
        )
        # Whole rows follow each other, so they make one run, and fewer vectors are part empty.
        run = where(columns.size == columns.length, rows.size, 1) * columns.size
        with (
            counting(0, self._planes, key.lanes) as first,
            counting(0, self.positions, run) as done,
        ):
            line, count = done // columns.size, v.minimum(self._planes - first, key.lanes)
            row = (depth.start + line // rows.size) * rows.length + rows.start + line % rows.size
            start = memory.advanced(planes, first * plane, row * columns.length, columns.start)
            staged = memory.address(self._stage(room, array), element, done * pitch, first)
            if inwards:
                blocks.transpose(Lines(staged, pitch), Lines(start, plane), count, run)
            else:
                blocks.transpose(Lines(start, plane), Lines(staged, pitch), run, count)


def part_of(frame: Frame, room: Value, part: int) -> Value:
    return memory.address(room, I8, frame.args.part_bytes * part)


def states_in(frame: Frame, room: Value) -> StateArray:
    types = enumerate(frame.key.sample_types)
    return tuple(memory.address(part_of(frame, room, part), type_) for part, type_ in types)


def rooms_of(frame: Frame) -> list[Value]:
    args = frame.args
    thread = v.call_at(args.thread_number, I32).to(I64) % args.threads
    scratch = arrays_of(frame.call)[len(ARRAYS)]
    own = memory.address(scratch, I8, thread * args.part_bytes * (ROOMS * PARTS))
    return [part_of(frame, own, room * PARTS) for room in range(ROOMS)]


def tiles_of(frame: Frame, task: Value) -> tuple[Tile, Tile]:
    """A task's sources and its targets. Neighbouring tasks have neighbouring channels."""
    args = frame.args
    vector, rest = task % args.blocks * target().unroll, task // args.blocks
    sources: list[Range] = []
    targets: list[Range] = []
    for number in reversed(range(RANK)):
        axis = row_of(frame, "tile_axes", TileAxis, number)
        ranges = row_of(frame, "tile_ranges", _Ranges, axis.ranges + rest % axis.tiles)
        sources.insert(0, Range(ranges.source, ranges.sources, axis.sources))
        targets.insert(0, Range(ranges.target, ranges.targets, axis.targets))
        rest = rest // axis.tiles
    return Tile(frame, "source", tuple(sources), vector), Tile(
        frame, "target", tuple(targets), vector
    )
