"""The constants of one kernel run, as the scheduler writes them and a kernel reads them."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

#: Kernels load whole vectors, so this follows each table. Ones are harmless as numbers and as
#: integers, where the next table's bytes could be subnormal numbers, which are slow.
_PADDING = {
    np.dtype(t): np.ones(32, t).tobytes() for t in (np.int32, np.int64, np.float32, np.float64)
}


class Job(NamedTuple):
    """64-bit words, followed in memory by the tables.

    Memory is seen as ``(plane, row, column, channel)``: a plane is one `outer` index, and the rows
    are all spatial axes but the last. A kernel works on several planes, bands of a plane or
    vectors of channels at once, a *pack*. Lengths are in elements.
    """

    kernel: Any  # the address of void kernel(Call*, int64 box)
    boxes: Any

    planes: Any
    channels: Any
    # Member m of a pack is at channel block * block_channels + m * member_channels.
    block_channels: Any
    member_channels: Any
    # In a box of bands, each member's elements and keys lie this far past the member before's.
    band_source: Any
    band_target: Any
    band_key: Any
    blocks: Any

    source_plane: Any
    source_row: Any
    target_plane: Any
    target_row: Any

    # From one tap to the next, in rows and columns.
    depth_step: Any
    row_step: Any
    column_step: Any

    chunk: Any  # targets per vector, where lanes run along a row
    key_span: Any  # the keys of one window's columns differ by less than this
    strip: Any  # vectors of a source row that are stacked at once
    batch: Any  # column taps that are handled together
    tile: Any  # groups that take turns at each window, where lanes run along one
    pieces: Any  # that each plane's one window is cut into, or 1

    ahead: Any = 0  # how far ahead to prefetch sources, if at all
    stream: Any = 0  # whether to write past the caches; only if stores fill whole cache lines

    # The rest are byte offsets of tables.
    box: Any = 0  # see places.Box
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

    def to_bytes(self, tables: Mapping[str, np.ndarray]) -> bytes:
        offsets, parts, end = {}, [], 8 * len(self)
        for name, table in tables.items():
            padding = _PADDING[table.dtype]
            parts += [table.tobytes(), padding]
            offsets[name], end = end, end + table.nbytes + len(padding)
        return b"".join([struct.pack(f"{len(self)}q", *self._replace(**offsets)), *parts])
