"""What the kernel is compiled for, and what it is told when it runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from mxpool.core.dtypes import DType
from mxpool.jit.isa import target
from mxpool.jit.staging import Static

from ..writer import NUMBERS, Ending

#: The most vectors of filters in a register block.
WIDTH = 3
#: The most positions of a task.
TASK_POSITIONS = 448


def heights() -> tuple[int, int]:
    """The positions of a register block: as many as the registers hold, and fewer for a remainder.

    Besides its sums they hold a vector of weights for each column, and one of data.
    """
    return (7, 3) if target().name == "AVX-512" else (4, 2)


class Arguments(NamedTuple):
    """Steps in the source and in the weights are in bytes, and those in the result in positions."""

    # A task's number divided by each of these gives those of its positions and of its filters.
    position_period: Any
    filter_period: Any
    position_tasks: Any
    filter_tasks: Any
    block_count: Any
    # From one image, row and column of a zone to the next.
    source_image: Any
    source_row: Any
    source_column: Any
    result_image: Any
    result_row: Any
    result_column: Any
    # From one row and column of taps to the next.
    source_down: Any
    source_across: Any
    weight_down: Any
    weight_across: Any
    panel: Any
    streams: Any = False  # whether it prefetches the next task's x and y
    # Tables of each `Run`, `Zone` and `FilterBlock`.
    runs: Any = 0
    zones: Any = 0
    blocks: Any = 0
    pitch0: Any = 0
    pitch1: Any = 0
    pitch2: Any = 0
    pitch3: Any = 0
    reals: Any = (0.0,) * NUMBERS


class Run(NamedTuple):
    """The positions of a task, which may be none."""

    zone: Any
    first: Any
    count: Any


class Zone(NamedTuple):
    rows: Any
    columns: Any
    # Of its first position.
    source: Any
    result: Any
    # Of each position. Taps whose channels are adjacent count as one, with all their terms.
    weights: Any
    tap_rows: Any
    tap_columns: Any
    terms: Any


class FilterBlock(NamedTuple):
    filter: Any  # the first
    filters: Any
    source: Any
    weights: Any


@dataclass(frozen=True)
class KernelKey(Static):
    source: DType
    #: Whether each block has one vector. If not, each has several.
    narrow: bool
    #: Whether a block's last vector may be partial.
    ragged: bool
    ending: Ending
