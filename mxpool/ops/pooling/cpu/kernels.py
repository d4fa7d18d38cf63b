"""The loop nests, one per way of laying vector lanes over the data.

Each is generic over reducer, dtype and vector width, serves every pass, and computes one box of
the work. No target is ever shared between boxes, so results do not depend on the thread count.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mxpool.jit.team import Kernel

from . import pieces, slots, strips, unrolled
from . import places as p
from . import steps as s
from .site import Recipe


def across_channels(recipe: Recipe) -> Kernel:
    """Lanes are channels. A window is reduced in registers."""
    small = recipe.side > 0

    def kernel(call: Any, index: int) -> None:
        work, box, pack = p.open_box(recipe, call, index)
        for group in range(*box.groups):
            pack = p.pack_at(work, pack, group)
            for row in range(*box.rows):
                window = p.rows_of(work, row)
                for column in range(*box.columns):
                    columns = p.columns_of(work, column)
                    for block in range(*box.blocks):
                        lanes = p.across(block)
                        anchor = s.anchor_at(work, pack, row, column, lanes)
                        if small:
                            state = unrolled.take_all(work, anchor, pack, window, columns, lanes)
                        else:
                            state, rows = s.identity(work), window
                            while rows.taps > 0:
                                for tap in range(columns.taps):
                                    at = columns.first + tap * work.column_step
                                    state = s.take(work, state, anchor, pack, rows.row, at, lanes)
                                rows = p.next_row(work, rows)
                        s.write(work, state, pack, row, column, lanes)

    return kernel


def across_stacked_columns(recipe: Recipe) -> Kernel:
    """Lanes are channels. Windows that overlap share the work on the columns that they share."""

    def kernel(call: Any, index: int) -> None:
        work, box, pack = p.open_box(recipe, call, index)
        ring = slots.column_ring(work)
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
                        for at in range(ready if ready > first else first, end):
                            sample, rows = s.read_column(work, pack, window, at, lanes), window
                            while rows.taps > 1:
                                rows = p.next_row(work, rows)
                                sample = s.stack_column(work, sample, pack, rows, at, lanes)
                            slots.keep_column(ring, at, sample)
                            ready = at + 1
                        anchor = s.anchor_at(work, pack, row, column, lanes)
                        state = s.identity(work)
                        for at in range(first, end):
                            state = slots.take_column(work, state, anchor, ring, at)
                        s.write(work, state, pack, row, column, lanes)

    return kernel


def across_channels_long(recipe: Recipe) -> Kernel:
    """Lanes are channels. A large window is read in memory order, into totals on the stack."""

    def kernel(call: Any, index: int) -> None:
        work, box, pack = p.open_box(recipe, call, index)
        totals = slots.block_totals(work)
        first_block, blocks = box.blocks[0], box.blocks[1] - box.blocks[0]
        for group in range(*box.groups):
            pack = p.pack_at(work, pack, group)
            for row in range(*box.rows):
                for column in range(*box.columns):
                    first, taps = p.columns_of(work, column)
                    rows = p.rows_of(work, row)
                    for block in range(blocks):
                        slots.clear_total(work, totals, block)
                    while rows.taps > 0:
                        done = 0
                        while done < taps:
                            batch = range(done, p.least(done + work.batch, taps))
                            for block in range(blocks):
                                lanes = p.across(first_block + block)
                                anchor = s.anchor_at(work, pack, row, column, lanes)
                                state = s.identity(work)
                                for tap in batch:
                                    at = first + tap * work.column_step
                                    state = s.take(work, state, anchor, pack, rows.row, at, lanes)
                                slots.add_to_total(work, totals, block, state)
                            done += work.batch
                        rows = p.next_row(work, rows)
                    for block in range(blocks):
                        lanes = p.across(first_block + block)
                        total = slots.total_at(totals, block)
                        pieces.write(work, total, pack, group, row, column, lanes)

    return kernel


def along_rows(recipe: Recipe) -> Kernel:
    """Lanes are neighbouring targets, which pick their taps out of strips of the source rows.

    If the reducer allows, a large window's rows are first stacked into a line that chunks share.
    """
    small, stacks, width = recipe.side > 0, recipe.stacks, recipe.lanes

    def kernel(call: Any, index: int) -> None:
        work, box, pack = p.open_box(recipe, call, index)
        line, sources = strips.new_line(work), strips.source_lanes(work)
        for group in range(*box.groups):
            pack = p.pack_at(work, pack, group)
            for row in range(*box.rows):
                window, held = p.rows_of(work, row), (0, 0)
                for number in range(*box.columns):
                    chunk = strips.chunk_at(work, window, number)
                    anchor = s.anchor_at(work, pack, row, chunk.column, chunk.lanes)
                    if small:
                        state = unrolled.pick_all(work, anchor, pack, window, chunk)
                    else:
                        state, fresh = s.identity(work), True
                        while chunk.taps > 0:
                            if stacks and not strips.holds(work, held, chunk):
                                held = strips.stretch_from(work, chunk)
                                for at in range(held[0], held[1], width):
                                    sample = s.read_column(work, pack, window, at, sources)
                                    rows = window
                                    while rows.taps > 1:
                                        rows = p.next_row(work, rows)
                                        sample = s.stack_column(
                                            work, sample, pack, rows, at, sources
                                        )
                                    strips.keep(line, at - held[0], sample)
                            rows = window
                            for _ in range(1 if stacks else window.taps):
                                strip = strips.strip_at(work, pack, rows, line, held[0], chunk)
                                taps = chunk.taps_of_lanes
                                for _ in range(p.least(chunk.taps, work.batch)):
                                    state = strips.pick(work, state, anchor, strip, taps, fresh)
                                    taps, fresh = strips.next_taps(work, taps), False
                                rows = p.next_row(work, rows)
                            chunk = strips.after_batch(work, chunk)
                    s.write(work, state, pack, row, chunk.column, chunk.lanes)

    return kernel


def along_windows(recipe: Recipe) -> Kernel:
    """Lanes are neighbouring taps of one wide window, and are combined at its end."""
    width = recipe.lanes

    def kernel(call: Any, index: int) -> None:
        work, box, pack = p.open_box(recipe, call, index)
        whole, single = p.whole(width), p.single()
        # Small planes take turns at each window, so that it is looked up once for all of them.
        for tile in range(box.groups[0], box.groups[1], work.tile):
            for row in range(*box.rows):
                for column in range(*box.columns):
                    first, taps = p.columns_of(work, column)
                    window, part = p.rows_of(work, row), p.along(first + taps)
                    for group in range(tile, p.least(tile + work.tile, box.groups[1])):
                        pack, rows = p.pack_at(work, pack, group), window
                        anchor = s.anchor_at(work, pack, row, column, single)
                        state, total, room = s.identity(work), s.scalar_total(work), work.batch
                        while rows.taps > 0:
                            at, left = first, taps
                            while left > 0:
                                vectors = p.least(left // width, room)
                                for _ in range(vectors):
                                    state = s.take(work, state, anchor, pack, rows.row, at, whole)
                                    at += width
                                left, room = left - vectors * width, room - vectors
                                if 0 < left < width:
                                    state = s.take(work, state, anchor, pack, rows.row, at, part)
                                    left, room = 0, room - 1
                                if room <= 0:
                                    total = s.add_lanes(work, total, state)
                                    state, room = s.identity(work), work.batch
                            rows = p.next_row(work, rows)
                        total = s.add_lanes(work, total, state)
                        pieces.write(work, total, pack, group, row, column, single)

    return kernel


def strategies(recipe: Recipe) -> dict[Callable[[Recipe], Kernel], Recipe]:
    """The kernels that between them serve a recipe at every size and in every format.

    Each comes with as much of the recipe as it depends on, so that recipes can share it.
    """
    if recipe.side:
        return {across_channels: recipe, along_rows: recipe}
    plain = replace(recipe, overlapping=False)
    return {
        across_stacked_columns if recipe.overlapping else across_channels: recipe,
        across_channels_long: plain,
        along_rows: plain if plain.stacks else recipe,
        along_windows: plain,
    }
