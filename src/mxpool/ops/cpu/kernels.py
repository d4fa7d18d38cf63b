"""The loop nests, one per way of laying vector lanes over the data.

Each is generic over reducer, dtype and vector width, serves every pass, and computes one box of
the work. No target is ever shared between boxes, so results do not depend on the thread count.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import places as p
from . import steps as s
from .site import Recipe

Kernel = Callable[[Any, int], None]


def across_channels(recipe: Recipe) -> Kernel:
    """Lanes are channels. A window is reduced in registers."""

    def kernel(call: Any, index: int) -> None:
        work = p.open_call(recipe, call)
        box = p.box_at(work, index)
        pack = p.first_pack(work, box)
        for group in range(*box.groups):
            pack = p.pack_at(work, pack, group)
            for row in range(*box.rows):
                window = p.rows_of(work, row)
                for column in range(*box.columns):
                    first, taps = p.columns_of(work, column)
                    for block in range(*box.blocks):
                        lanes = p.across(block)
                        anchor = s.anchor_at(work, pack, row, column, lanes)
                        state, rows = s.identity(work), window
                        for _ in range(window.taps):
                            for tap in range(taps):
                                at = first + tap * work.column_step
                                state = s.take(work, state, anchor, pack, rows.row, at, lanes)
                            rows = p.next_row(work, rows)
                        s.write(work, state, pack, row, column, lanes)

    return kernel


def across_channels_unrolled(recipe: Recipe) -> Kernel:
    """As `across_channels`, for windows so small that loops would cost more than the taps."""

    def kernel(call: Any, index: int) -> None:
        work = p.open_call(recipe, call)
        box = p.box_at(work, index)
        pack = p.first_pack(work, box)
        for group in range(*box.groups):
            pack = p.pack_at(work, pack, group)
            for row in range(*box.rows):
                window = p.rows_of(work, row)
                for column in range(*box.columns):
                    columns = p.columns_of(work, column)
                    for block in range(*box.blocks):
                        lanes = p.across(block)
                        anchor = s.anchor_at(work, pack, row, column, lanes)
                        state = s.take_window(work, anchor, pack, window, columns, lanes)
                        s.write(work, state, pack, row, column, lanes)

    return kernel


def across_stacked_columns(recipe: Recipe) -> Kernel:
    """Lanes are channels. Windows that overlap share the work on the columns that they share."""

    def kernel(call: Any, index: int) -> None:
        work = p.open_call(recipe, call)
        box = p.box_at(work, index)
        pack = p.first_pack(work, box)
        ring = s.column_ring(work)
        for group in range(*box.groups):
            pack = p.pack_at(work, pack, group)
            for row in range(*box.rows):
                window = p.rows_of(work, row)
                # Backwards, because the last block's spare lanes land on the first block.
                for block in range(box.blocks[1] - 1, box.blocks[0] - 1, -1):
                    lanes, ready = p.across(block), 0
                    for column in range(*box.columns):
                        first, taps = p.columns_of(work, column)
                        end = first + taps if window.taps else first
                        for at in range(max(ready, first), end):
                            sample, rows = s.read_column(work, pack, window, at, lanes), window
                            for _ in range(1, window.taps):
                                rows = p.next_row(work, rows)
                                sample = s.stack_column(work, sample, pack, rows, at, lanes)
                            s.keep_column(ring, at, sample)
                            ready = at + 1
                        anchor, state = (
                            s.anchor_at(work, pack, row, column, lanes),
                            s.identity(work),
                        )
                        for at in range(first, end):
                            state = s.take_column(work, state, anchor, ring, at)
                        s.write(work, state, pack, row, column, lanes)

    return kernel


def across_channels_long(recipe: Recipe) -> Kernel:
    """Lanes are channels. A large window is read in memory order, into totals on the stack."""

    def kernel(call: Any, index: int) -> None:
        work = p.open_call(recipe, call)
        box = p.box_at(work, index)
        pack = p.first_pack(work, box)
        totals = s.block_totals(work)
        first_block, blocks = box.blocks[0], box.blocks[1] - box.blocks[0]
        for group in range(*box.groups):
            pack = p.pack_at(work, pack, group)
            for row in range(*box.rows):
                for column in range(*box.columns):
                    first, taps = p.columns_of(work, column)
                    rows = p.rows_of(work, row)
                    for block in range(blocks):
                        s.clear_total(work, totals, block)
                    for _ in range(rows.taps):
                        done = 0
                        while done < taps:
                            batch = range(done, min(done + work.batch, taps))
                            for block in range(blocks):
                                lanes = p.across(first_block + block)
                                anchor = s.anchor_at(work, pack, row, column, lanes)
                                state = s.identity(work)
                                for tap in batch:
                                    at = first + tap * work.column_step
                                    state = s.take(work, state, anchor, pack, rows.row, at, lanes)
                                s.add_to_total(work, totals, block, state)
                            done += work.batch
                        rows = p.next_row(work, rows)
                    for block in range(blocks):
                        lanes = p.across(first_block + block)
                        s.write(work, s.total_at(totals, block), pack, row, column, lanes)

    return kernel


def along_rows(recipe: Recipe) -> Kernel:
    """Lanes are neighbouring targets, which pick their taps out of strips of the source rows.

    If the reducer allows, those rows are first stacked into one line, which all the targets share.
    """
    stacks, width = recipe.stacks, recipe.lanes

    def kernel(call: Any, index: int) -> None:
        work = p.open_call(recipe, call)
        box = p.box_at(work, index)
        pack, line = p.first_pack(work, box), s.new_line(work)
        for group in range(*box.groups):
            pack = p.pack_at(work, pack, group)
            for row in range(*box.rows):
                window, held = p.rows_of(work, row), (0, 0)
                for number in range(*box.columns):
                    chunk = s.chunk_at(work, window, number)
                    anchor = s.anchor_at(work, pack, row, chunk.column, chunk.lanes)
                    state, fresh = s.identity(work), True
                    while chunk.taps > 0:
                        if stacks and not s.holds(work, held, chunk):
                            held = s.stretch_from(work, chunk)
                            for at in range(held[0], held[1], width):
                                sample, rows = s.read_vector(work, pack, window, at), window
                                while rows.taps > 1:
                                    rows = p.next_row(work, rows)
                                    sample = s.stack_vector(work, sample, pack, rows, at)
                                s.keep_vector(line, at - held[0], sample)
                        batch, rows = min(chunk.taps, work.batch), window
                        for _ in range(1 if stacks else window.taps):
                            strip = s.strip_at(work, pack, rows, line, held[0], chunk.first)
                            index = chunk.lane_first
                            for _ in range(batch):
                                state = s.pick(work, state, anchor, strip, chunk, index, fresh)
                                index, fresh = s.next_tap(work, index), False
                            rows = p.next_row(work, rows)
                        if chunk.taps == batch:
                            break
                        chunk = s.after_batch(work, chunk)
                    s.write(work, state, pack, row, chunk.column, chunk.lanes)

    return kernel


def along_rows_unrolled(recipe: Recipe) -> Kernel:
    """As `along_rows`, for windows so small that loops over them would cost more than the taps."""

    def kernel(call: Any, index: int) -> None:
        work = p.open_call(recipe, call)
        box = p.box_at(work, index)
        pack = p.first_pack(work, box)
        for group in range(*box.groups):
            pack = p.pack_at(work, pack, group)
            for row in range(*box.rows):
                window = p.rows_of(work, row)
                for number in range(*box.columns):
                    chunk = s.chunk_at(work, window, number)
                    anchor = s.anchor_at(work, pack, row, chunk.column, chunk.lanes)
                    state = s.pick_window(work, anchor, pack, window, chunk)
                    s.write(work, state, pack, row, chunk.column, chunk.lanes)

    return kernel


def along_windows(recipe: Recipe) -> Kernel:
    """Lanes are neighbouring taps of one wide window, and are combined at its end."""
    width = recipe.lanes

    def kernel(call: Any, index: int) -> None:
        work, whole = p.open_call(recipe, call), p.whole(width)
        box = p.box_at(work, index)
        pack = p.first_pack(work, box)
        for tile in range(box.groups[0], box.groups[1], work.tile):
            groups = range(tile, min(tile + work.tile, box.groups[1]))
            for row in range(*box.rows):
                for column in range(*box.columns):
                    first, taps = p.columns_of(work, column)
                    window, lanes = p.rows_of(work, row), p.along(first + taps)
                    for group in groups:
                        pack = p.pack_at(work, pack, group)
                        anchor = s.anchor_at(work, pack, row, column, p.single())
                        rows = window
                        state, total, room = s.identity(work), s.scalar_total(work), work.batch
                        for _ in range(rows.taps):
                            at, left = first, taps
                            while left > 0:
                                vectors = min(left // width, room)
                                for _ in range(vectors):
                                    state = s.take(work, state, anchor, pack, rows.row, at, whole)
                                    at += width
                                left, room = left - vectors * width, room - vectors
                                if 0 < left < width:
                                    state = s.take(work, state, anchor, pack, rows.row, at, lanes)
                                    left, room = 0, room - 1
                                if room <= 0:
                                    total = s.add_lanes(work, total, state)
                                    state, room = s.identity(work), work.batch
                            rows = p.next_row(work, rows)
                        total = s.add_lanes(work, total, state)
                        s.write(work, total, pack, row, column, p.single())

    return kernel


def strategies(recipe: Recipe) -> tuple[Callable[[Recipe], Kernel], ...]:
    """The kernels that between them serve a recipe at every size and in every format."""
    if recipe.side:
        return across_channels_unrolled, along_rows_unrolled
    small = across_stacked_columns if recipe.overlapping else across_channels
    return small, across_channels_long, along_rows, along_windows
