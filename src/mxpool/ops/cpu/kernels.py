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
        for group in range(*box.groups):
            pack = p.pack_at(work, box, group)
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
                                at = first + tap * work.job.column_step
                                state = s.take(work, state, anchor, pack, rows.row, at, lanes)
                            rows = p.next_row(work, rows)
                        s.write(work, state, pack, row, column, lanes)

    return kernel


def across_stacked_columns(recipe: Recipe) -> Kernel:
    """Lanes are channels. Windows that overlap share the work on the columns that they share."""

    def kernel(call: Any, index: int) -> None:
        work = p.open_call(recipe, call)
        box = p.box_at(work, index)
        ring = s.column_ring(work)
        for group in range(*box.groups):
            pack = p.pack_at(work, box, group)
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
        totals = s.block_totals(work)
        first_block, blocks = box.blocks[0], box.blocks[1] - box.blocks[0]
        for group in range(*box.groups):
            pack = p.pack_at(work, box, group)
            for row in range(*box.rows):
                for column in range(*box.columns):
                    first, taps = p.columns_of(work, column)
                    rows = p.rows_of(work, row)
                    for block in range(blocks):
                        s.clear_total(work, totals, block)
                    for _ in range(rows.taps):
                        done = 0
                        while done < taps:
                            batch = range(done, min(done + work.job.batch, taps))
                            for block in range(blocks):
                                lanes = p.across(first_block + block)
                                anchor = s.anchor_at(work, pack, row, column, lanes)
                                state = s.identity(work)
                                for tap in batch:
                                    at = first + tap * work.job.column_step
                                    state = s.take(work, state, anchor, pack, rows.row, at, lanes)
                                s.add_to_total(work, totals, block, state)
                            done += work.job.batch
                        rows = p.next_row(work, rows)
                    for block in range(blocks):
                        lanes = p.across(first_block + block)
                        s.write(work, s.total_at(totals, block), pack, row, column, lanes)

    return kernel


def along_rows(recipe: Recipe) -> Kernel:
    """Lanes are neighbouring targets, which pick their taps out of a strip of a source row."""
    stacks = recipe.stacks

    def kernel(call: Any, index: int) -> None:
        work = p.open_call(recipe, call)
        box = p.box_at(work, index)
        for group in range(*box.groups):
            pack = p.pack_at(work, box, group)
            for row in range(*box.rows):
                window = p.rows_of(work, row)
                for number in range(*box.columns):
                    chunk = s.chunk_at(work, window, number)
                    anchor = s.anchor_at(work, pack, row, chunk.column, chunk.lanes)
                    state, done = s.identity(work), 0
                    while done < chunk.taps:
                        batch = range(done, min(done + work.job.batch, chunk.taps))
                        at, rows = chunk.first + done * work.job.column_step, window
                        if stacks:
                            strip = s.read_strip(work, pack, rows, at)
                            for _ in range(1, window.taps):
                                rows = p.next_row(work, rows)
                                strip = s.stack_strip(work, strip, pack, rows, at)
                            for tap in batch:
                                state = s.pick(work, state, anchor, strip, chunk, done, tap)
                        else:
                            for _ in range(window.taps):
                                strip = s.read_strip(work, pack, rows, at)
                                for tap in batch:
                                    state = s.pick(work, state, anchor, strip, chunk, done, tap)
                                rows = p.next_row(work, rows)
                        done += work.job.batch
                    s.write(work, state, pack, row, chunk.column, chunk.lanes)

    return kernel


def along_windows(recipe: Recipe) -> Kernel:
    """Lanes are neighbouring taps of one wide window, and are combined at its end."""
    width = recipe.lanes

    def kernel(call: Any, index: int) -> None:
        work, whole = p.open_call(recipe, call), p.whole(width)
        box = p.box_at(work, index)
        for group in range(*box.groups):
            pack = p.pack_at(work, box, group)
            for row in range(*box.rows):
                for column in range(*box.columns):
                    first, taps = p.columns_of(work, column)
                    rows, lanes = p.rows_of(work, row), p.along(first + taps)
                    anchor = s.anchor_at(work, pack, row, column, p.single())
                    state, total, room = s.identity(work), s.scalar_total(work), work.job.batch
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
                                state, room = s.identity(work), work.job.batch
                        rows = p.next_row(work, rows)
                    total = s.add_lanes(work, total, state)
                    s.write(work, total, pack, row, column, p.single())

    return kernel


def strategies(recipe: Recipe) -> tuple[Callable[[Recipe], Kernel], ...]:
    """The kernels that between them serve a recipe at every size and in every format."""
    small = across_stacked_columns if recipe.overlapping else across_channels
    return small, across_channels_long, along_rows, along_windows
