"""The loop nests, one per way of laying vector lanes over the data.

Each is generic over reducer, dtype and vector width, serves every pass, and computes one task of
the work. No target is ever shared between tasks, so results do not depend on the thread count.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mxpool.jit.team import Kernel

from . import access, permutes, scatter, sliding, split_reduction, unrolled
from . import accumulate as a
from . import cursors as c
from .frame import KernelKey


def across_channels(key: KernelKey) -> Kernel:
    """Lanes are channels. A window is reduced in registers.

    target[row, column, lanes] = reduce(source[i, j, lanes] for i, j in the window)
    """
    small = key.side > 0

    def kernel(call: Any, index: int) -> None:
        frame, task, regs = c.open_task(key, call, index)
        for group in range(*task.groups):
            regs = c.move_to(frame, regs, group)
            for row in range(*task.rows):
                window = c.rows_of(frame, row)
                for column in range(*task.columns):
                    columns = c.columns_of(frame, column)
                    for block in range(*task.blocks):
                        lanes = access.across(block)
                        anchor = a.anchor_at(frame, regs, row, column, lanes)
                        if small:
                            state = unrolled.take_all(frame, anchor, regs, window, columns, lanes)
                        else:
                            state, rows = a.identity(frame), window
                            while rows.taps > 0:
                                for tap in range(columns.taps):
                                    at = columns.first + tap * frame.column_step
                                    state = a.take(frame, state, anchor, regs, rows.row, at, lanes)
                                rows = c.next_row(frame, rows)
                        a.write(frame, state, regs, row, column, lanes)

    return kernel


def across_stacked_columns(key: KernelKey) -> Kernel:
    """Lanes are channels. Each source column is reduced once, for all the windows that hold it.

    ring[j] = reduce(source[i, j, lanes] for i in the window's rows)
    target[row, column, lanes] = reduce(ring[j] for j in the window's columns)
    """

    def kernel(call: Any, index: int) -> None:
        frame, task, regs = c.open_task(key, call, index)
        ring = a.column_ring(frame)
        for group in range(*task.groups):
            regs = c.move_to(frame, regs, group)
            for row in range(*task.rows):
                window = c.rows_of(frame, row)
                # The last block's store may run past the last channel, into the next column's first
                # block. Going backwards writes that block afterwards.
                for block in range(task.blocks[1] - 1, task.blocks[0] - 1, -1):
                    lanes, ready = access.across(block), 0
                    for column in range(*task.columns):
                        first, taps = c.columns_of(frame, column)
                        end = first + taps if window.taps else first
                        for at in range(ready if ready > first else first, end):
                            sample, rows = a.read_column(frame, regs, window, at, lanes), window
                            while rows.taps > 1:
                                rows = c.next_row(frame, rows)
                                sample = a.stack_column(frame, sample, regs, rows, at, lanes)
                            a.store_column(ring, at, sample)
                            ready = at + 1
                        anchor = a.anchor_at(frame, regs, row, column, lanes)
                        state = a.identity(frame)
                        for at in range(first, end):
                            state = a.take_column(frame, state, anchor, ring, at)
                        a.write(frame, state, regs, row, column, lanes)

    return kernel


def across_channels_long(key: KernelKey) -> Kernel:
    """Lanes are channels. A large window is read in memory order, into a total for each block.

    for each batch of taps, for each block:  totals[block] += reduce(source[taps, block])
    """

    def kernel(call: Any, index: int) -> None:
        frame, task, regs = c.open_task(key, call, index)
        totals = a.block_totals(frame)
        first_block, blocks = task.blocks[0], task.blocks[1] - task.blocks[0]
        for group in range(*task.groups):
            regs = c.move_to(frame, regs, group)
            for row in range(*task.rows):
                for column in range(*task.columns):
                    first, taps = c.columns_of(frame, column)
                    rows = c.rows_of(frame, row)
                    for block in range(blocks):
                        a.clear_total(frame, totals, block)
                    while rows.taps > 0:
                        done = 0
                        while done < taps:
                            batch = range(done, c.least(done + frame.batch, taps))
                            for block in range(blocks):
                                lanes = access.across(first_block + block)
                                anchor = a.anchor_at(frame, regs, row, column, lanes)
                                state = a.identity(frame)
                                for tap in batch:
                                    at = first + tap * frame.column_step
                                    state = a.take(frame, state, anchor, regs, rows.row, at, lanes)
                                a.add_to_total(frame, totals, block, state)
                            done += frame.batch
                        rows = c.next_row(frame, rows)
                    for block in range(blocks):
                        lanes = access.across(first_block + block)
                        total = a.total_at(totals, block)
                        split_reduction.write(frame, total, regs, group, row, column, lanes)

    return kernel


def along_rows(key: KernelKey) -> Kernel:
    """Lanes are neighbouring targets, which pick their taps out of a strip of a source row::

        strip   a b c d e f g h i     3 taps, at a stride of 2
        tap 0   a   c   e   g         each tap is one permute,
        tap 1     b   d   f   h       and the taps are reduced
        tap 2       c   e   g   i     lane by lane

    If the reducer allows, a large window's rows are first stacked into a line that chunks share.
    """
    small, stacks, width = key.side > 0, key.stacks, key.lanes

    def kernel(call: Any, index: int) -> None:
        frame, task, regs = c.open_task(key, call, index)
        line, sources = permutes.new_line(frame), permutes.source_lanes(frame)
        for group in range(*task.groups):
            regs = c.move_to(frame, regs, group)
            for row in range(*task.rows):
                window, held = c.rows_of(frame, row), (0, 0)
                for number in range(*task.columns):
                    chunk = permutes.chunk_at(frame, window, number)
                    anchor = a.anchor_at(frame, regs, row, chunk.column, chunk.lanes)
                    if small:
                        state = unrolled.pick_all(frame, anchor, regs, window, chunk)
                    else:
                        state, fresh = a.identity(frame), True
                        while chunk.taps > 0:
                            if stacks and not permutes.holds(frame, held, chunk):
                                held = permutes.stretch_from(frame, chunk)
                                for at in range(held[0], held[1], width):
                                    sample = a.read_column(frame, regs, window, at, sources)
                                    rows = window
                                    while rows.taps > 1:
                                        rows = c.next_row(frame, rows)
                                        sample = a.stack_column(
                                            frame, sample, regs, rows, at, sources
                                        )
                                    permutes.store_in_line(line, at - held[0], sample)
                            rows = window
                            for _ in range(1 if stacks else window.taps):
                                strip = permutes.strip_at(frame, regs, rows, line, held[0], chunk)
                                taps = chunk.taps_of_lanes
                                for _ in range(c.least(chunk.taps, frame.batch)):
                                    state = permutes.pick(frame, state, anchor, strip, taps, fresh)
                                    taps, fresh = permutes.next_taps(frame, taps), False
                                rows = c.next_row(frame, rows)
                            chunk = permutes.after_batch(frame, chunk)
                    a.write(frame, state, regs, row, chunk.column, chunk.lanes)

    return kernel


def along_windows(key: KernelKey) -> Kernel:
    """Lanes are neighbouring taps of one wide window, and are combined at its end.

    state[lanes] = reduce(source[i, j + lanes] for i, j in the window, where j steps by a vector)
    target[row, column] = reduce(state)
    """
    width = key.lanes

    def kernel(call: Any, index: int) -> None:
        frame, task, regs = c.open_task(key, call, index)
        whole, single = access.whole(width), access.single()
        # Small planes take turns at each window, so that it is looked up once for all of them.
        for low in range(task.groups[0], task.groups[1], frame.interleaved):
            for row in range(*task.rows):
                for column in range(*task.columns):
                    first, taps = c.columns_of(frame, column)
                    window, part = c.rows_of(frame, row), access.along(first + taps)
                    for group in range(low, c.least(low + frame.interleaved, task.groups[1])):
                        regs, rows = c.move_to(frame, regs, group), window
                        anchor = a.anchor_at(frame, regs, row, column, single)
                        state, total, room = a.identity(frame), a.scalar_total(frame), frame.batch
                        while rows.taps > 0:
                            at, left = first, taps
                            while left > 0:
                                vectors = c.least(left // width, room)
                                for _ in range(vectors):
                                    state = a.take(frame, state, anchor, regs, rows.row, at, whole)
                                    at += width
                                left, room = left - vectors * width, room - vectors
                                if 0 < left < width:
                                    state = a.take(frame, state, anchor, regs, rows.row, at, part)
                                    left, room = 0, room - 1
                                if room <= 0:
                                    total = a.add_lanes(frame, total, state)
                                    state, room = a.identity(frame), frame.batch
                            rows = c.next_row(frame, rows)
                        total = a.add_lanes(frame, total, state)
                        split_reduction.write(frame, total, regs, group, row, column, single)

    return kernel


def axis_by_axis(key: KernelKey) -> Kernel:
    """Lanes are channels or planes. A task is a tile, whose windows share their partial results."""
    run_tile = sliding.reduce_tile if key.reducer.separable else scatter.scatter_tile

    def kernel(call: Any, index: int) -> None:
        run_tile(key, call, index)

    return kernel


def strategies(key: KernelKey) -> dict[Callable[[KernelKey], Kernel], KernelKey]:
    """The kernels that between them serve a kernel key at every size and in every format.

    Each comes with as much of the key as it depends on, so that other keys can share it.
    """
    if key.tiled:
        return {axis_by_axis: key}
    if key.side:
        return {across_channels: key, along_rows: key}
    plain = replace(key, overlapping=False)
    return {
        across_stacked_columns if key.overlapping else across_channels: key,
        across_channels_long: plain,
        along_rows: plain if plain.stacks else key,
        along_windows: plain,
    }
