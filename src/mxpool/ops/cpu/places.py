"""Where a kernel is: its box of the work, its pack, its window, and the site that it touches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from . import vector as v
from .isa import target
from .site import Recipe, Site, Work
from .staging import staged
from .vector import I64, Tree, Value, where


class Box(NamedTuple):
    """(begin, end) on each axis of the work."""

    groups: Any
    rows: Any
    columns: Any
    blocks: Any


class Side(NamedTuple):
    #: Where each member starts.
    origin: Value
    #: The last offset from there at which whole vectors may be accessed.
    room: Value


class Pack(NamedTuple):
    source: Side
    target: Side


class Rows(NamedTuple):
    """A cursor over the source rows of one target row."""

    target: Value
    taps: Value
    row: Value
    height: Value
    left: Value


class Columns(NamedTuple):
    first: Value
    taps: Value


@staged
def open_call(recipe: Recipe, call: Value) -> Work:
    return Work.of(recipe, call)


@staged
def box_at(work: Work, index: Value) -> Box:
    ranges = []
    for axis in reversed(Box._fields):
        length, size = getattr(work.job, axis), getattr(work.job, f"box_{axis}")
        boxes = (length + size - 1) // size
        begin, index = index % boxes * size, index // boxes
        ranges.append((begin, v.minimum(begin + size, length)))
    return Box(*reversed(ranges))


def member_numbers() -> Value:
    return v.pack([v.constant(member, I64) for member in range(target().members)])


@staged
def pack_at(work: Work, box: Box, group: Value) -> Pack:
    job, lanes = work.job, work.recipe.lanes
    # Members past the last plane repeat the first, and write the same values to the same place.
    plane = group + member_numbers() * job.member_planes
    plane = where(plane < job.planes, plane, group)
    channel = member_numbers() * job.member_channels

    def side(plane_length: Value) -> Side:
        origin = plane * plane_length + channel
        furthest = reduce(v.maximum, map(Value, origin.members))
        return Side(origin, job.planes * plane_length - furthest - lanes)

    # A box with all the channels is contiguous and is written in order, so spare lanes may land on
    # any of its later targets.
    last_row = (box.groups[1] - 1 - group) * job.target_plane + (box.rows[1] - 1) * job.target_row
    end = last_row + v.minimum(box.columns[1] * job.chunk * job.channels, job.target_row)
    room = where((job.box_blocks == job.blocks) & ~work.add, end - channel[-1] - lanes, -1)
    target_ = side(job.target_plane)
    return Pack(side(job.source_plane), target_._replace(room=v.minimum(target_.room, room)))


@staged
def rows_of(work: Work, row: Value) -> Rows:
    first, depth, height = (
        work.table(name, row).to(I64) for name in ("row_first", "row_depth", "row_height")
    )
    return Rows(row, depth * height, first, height, height)


@staged
def next_row(work: Work, rows: Rows) -> Rows:
    job, wraps = work.job, rows.left == 1
    step = where(wraps, job.depth_step - (rows.height - 1) * job.row_step, job.row_step)
    return rows._replace(row=rows.row + step, left=where(wraps, rows.height, rows.left - 1))


@staged
def columns_of(work: Work, column: Value) -> Columns:
    return Columns(*(work.table(name, column).to(I64) for name in ("column_first", "column_count")))


def visit_site(
    work: Work,
    pack: Pack,
    side: str,
    position: tuple[Value, Value],
    lanes: Any,
    visit: Callable[[Site], Tree],
) -> Tree:
    """Visit the site at a (row, column). `lanes` is `Across`, `Along`, `Whole`, or () for one.

    Whole vectors are the rule, even where that reads or overwrites a neighbour's elements. AMD's
    prefetchers do not follow masked accesses, which makes those up to 8 times slower out of cache.
    """
    job, (row, column) = work.job, position
    origin, room = getattr(pack, side)
    offset = row * getattr(job, f"{side}_row")
    if isinstance(lanes, Across):
        channel = lanes.block * job.block_channels
        offset = offset + channel + column * job.channels
    else:
        offset = offset + column
    width = work.recipe.lanes if lanes else 0
    site = Site(work, side, origin, offset, row, column, isinstance(lanes, Along | Whole), width)
    if side == "source":
        site.prefetch()
    if isinstance(lanes, Whole):
        return visit(site)
    if not lanes:
        return visit(replace(site, count=v.constant(1, I64)))

    def with_care() -> Tree:
        if isinstance(lanes, Across):
            count = job.channels - v.opaque(channel) - member_numbers() * job.member_channels
        else:
            count = lanes.end - v.opaque(column)
        return visit(replace(site, offset=v.opaque(offset), count=count))

    return v.either(offset <= room, lambda: visit(site), with_care)


class Across(NamedTuple):
    """Lanes are the channels of one block."""

    block: Value


class Along(NamedTuple):
    """Lanes are consecutive elements of a row, up to `end`."""

    end: Value


class Whole(NamedTuple):
    """Lanes are consecutive elements of a row, and the caller knows that they all exist."""

    width: Value


@staged
def whole(width: Value) -> Whole:
    return Whole(width)


@staged
def across(block: Value) -> Across:
    return Across(block)


@staged
def along(end: Value) -> Along:
    return Along(end)


@staged
def single() -> tuple[()]:
    return ()
