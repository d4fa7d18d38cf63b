"""Where a kernel is: its box of the work, its pack, its window, and the site that it touches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from mxpool.jit import vector as v
from mxpool.jit.isa import target
from mxpool.jit.staging import staged
from mxpool.jit.vector import I64, Tree, Value, where

from .site import Recipe, Site, Work


class Box(NamedTuple):
    """(begin, end) on each axis of the work, and where the members of its packs lie.

    Member `m` is at plane ``group + min(m, last_member) * member_planes``. One that repeats
    another writes the same values to the same place.
    """

    groups: Any
    rows: Any
    columns: Any
    blocks: Any
    member_planes: Any = 0
    last_member: Any = 0
    banded: Any = False


class Side(NamedTuple):
    #: Where each member starts in group 0.
    origin: Value
    #: The last offset from there at which whole vectors may be accessed.
    room: Value
    #: The offset of this group.
    offset: Value


class Pack(NamedTuple):
    source: Side
    target: Side
    key_shift: Value
    banded: Value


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
def open_box(recipe: Recipe, call: Value, index: Value) -> tuple[Work, Box, Pack]:
    v.builder().function.attributes.add("noinline")  # or its C wrapper is a second copy to compile
    work = Work.of(recipe, call)
    box = _box_at(work, index)
    return work, box, _first_pack(work, box)


def _box_at(work: Work, index: Value) -> Box:
    size = len(Box._fields) + 4
    words = [work.table("box", index * size + word, element=I64) for word in range(size)]
    return Box(*zip(words[:8:2], words[1:8:2], strict=True), *words[8:])


def member_numbers() -> Value:
    return v.pack([v.constant(member, I64) for member in range(target().members)])


def _first_pack(work: Work, box: Box) -> Pack:
    job, lanes, member = work.job, work.recipe.lanes, member_numbers()
    plane = v.minimum(member, box.last_member) * box.member_planes
    channel, band = member * job.member_channels, member * box.banded

    def side(plane_length: Value, band_length: Value) -> Side:
        origin = plane * plane_length + band * band_length + channel
        return Side(origin, job.planes * plane_length - origin[-1] - lanes, v.constant(0, I64))

    # A box with all the channels is contiguous and is written in order, so spare lanes may land on
    # any of its later targets.
    last_row = (box.groups[1] - 1) * job.target_plane + (box.rows[1] - 1) * job.target_row
    end = last_row + v.minimum(box.columns[1] * job.chunk * job.channels, job.target_row)
    contiguous = (box.blocks[1] - box.blocks[0] == job.blocks) & (job.pieces == 1)
    room = where(contiguous & ~work.add, end - channel[-1] - lanes, -1)
    return Pack(
        side(job.source_plane, job.band_source),
        side(job.target_plane, job.band_target)._replace(room=room),
        (band * job.band_key).to(work.recipe.index),
        box.banded > 0,
    )


@staged
def pack_at(work: Work, pack: Pack, group: Value) -> Pack:
    return pack._replace(
        source=pack.source._replace(offset=group * work.job.source_plane),
        target=pack.target._replace(offset=group * work.job.target_plane),
    )


@staged
def rows_of(work: Work, row: Value) -> Rows:
    first, taps, height = (
        work.table(name, row).to(I64) for name in ("row_first", "row_count", "row_height")
    )
    return Rows(row, taps, first, height, height)


@staged
def next_row(work: Work, rows: Rows) -> Rows:
    job, wraps = work.job, rows.left == 1
    step = where(wraps, job.depth_step - (rows.height - 1) * job.row_step, job.row_step)
    return rows._replace(
        taps=rows.taps - 1, row=rows.row + step, left=where(wraps, rows.height, rows.left - 1)
    )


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
    origin, room, offset = getattr(pack, side)
    offset = offset + row * getattr(job, f"{side}_row")
    if isinstance(lanes, Across):
        channel = lanes.block * job.block_channels
        offset = offset + channel + column * job.channels
    else:
        offset = offset + column
    # Otherwise each loop keeps its own copy of each address, at more cost than a short loop has.
    offset = v.opaque(offset)
    width = work.recipe.lanes if lanes else 0
    site = Site(
        work,
        side,
        origin,
        offset,
        pack.key_shift,
        row,
        column,
        isinstance(lanes, Along | Whole),
        width,
    )
    if side == "source":
        site.prefetch()
    if isinstance(lanes, Whole):
        return visit(site)
    if not lanes:
        return visit(replace(site, count=v.constant(1, I64)))

    def with_care() -> Tree:
        if isinstance(lanes, Across):
            count = job.channels - v.opaque(channel) - member_numbers() * job.member_channels
        elif side == "source":  # up to the end of the buffer, for the member that is nearest to it
            count = room + width - v.opaque(offset)
        else:
            count = lanes.end - v.opaque(column)
        return visit(replace(site, count=count))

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


#: Quicker to compile than `min`.
least = staged(v.minimum)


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
