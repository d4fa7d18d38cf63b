"""The constants of one kernel run, as the scheduler writes them and a kernel reads them."""

from __future__ import annotations

from typing import Any, NamedTuple


class Arguments(NamedTuple):
    """Lengths are in elements."""

    planes: Any
    channels: Any
    # Vector i of a register block is at channel ``block * block_channels + i * vector_channels``.
    block_channels: Any = 0
    vector_channels: Any = 0
    # If its vectors are bands: from one to the next, in sources, in targets and in argmax codes.
    band_source: Any = 0
    band_target: Any = 0
    band_code: Any = 0
    blocks: Any = 0  # of channels, at each position

    source_plane: Any = 0
    source_row: Any = 0
    target_plane: Any = 0
    target_row: Any = 0

    # From one tap to the next, in rows and columns.
    depth_step: Any = 0
    row_step: Any = 0
    column_step: Any = 0

    chunk: Any = 0  # targets per vector, where lanes run along a row
    code_span: Any = 0  # the argmax codes of one window's columns differ by less than this
    strip: Any = 0  # vectors of a source row that are stacked at once
    batch: Any = 0  # column taps that are handled together
    interleaved: Any = (
        0  # groups of planes that take turns at each window, where lanes run along one
    )
    splits: Any = 0  # that each plane's one window is cut into, or 1

    ahead: Any = 0  # how far ahead to prefetch sources, if at all
    stream: Any = 0  # whether to write past the caches; only if stores fill whole cache lines

    # Where the work is cut into tiles: the axes that are reduced, and the threads' own memory.
    tile_rank: Any = 0
    part_bytes: Any = 0
    threads: Any = 0
    thread_number: Any = 0  # the address of omp_get_thread_num

    # The rest are byte offsets of tables.
    tasks: Any = 0  # see Task
    # Per target row: its first source row, its taps, and how many of them lie at each depth.
    row_first: Any = 0
    row_count: Any = 0
    row_height: Any = 0
    # Per target column: its first source column, and its taps.
    column_first: Any = 0
    column_count: Any = 0
    # Per chunk: the least first and the greatest count of its columns.
    chunk_first: Any = 0
    chunk_count: Any = 0
    # Per target element of a row: its first tap and one past its last, from its chunk's first.
    lane_first: Any = 0
    lane_end: Any = 0
    # What the reducer asked to have for each row and column; see Reducer.tags.
    source_row_tag: Any = 0
    source_column_tag: Any = 0
    target_row_tag: Any = 0
    target_column_tag: Any = 0
    # See `tiles`.
    tile_axes: Any = 0
    tile_ranges: Any = 0
    tile_windows: Any = 0


class Task(NamedTuple):
    """(begin, end) on each axis of the work, and where the vectors of a register block lie.

    A group is the planes of one register block, and a block is its channels.
    Vector `i` is in plane ``group + min(i, last_vector) * vector_planes``. Those after the last
    repeat it, and write the same values to the same place.
    """

    groups: Any
    rows: Any
    columns: Any
    blocks: Any
    vector_planes: Any = 0
    last_vector: Any = 0
    banded: Any = False
