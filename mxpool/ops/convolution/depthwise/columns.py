"""A row's window, which a kernel is compiled for.

A row is cut into register blocks of a few *units*. A unit is an output, or in a deconvolution one
of each phase. With 3 taps, a stride of 2 and a pad of 1, a block of 2 units reads::

    offset           -1      0      1              2      3
    (output, tap)  (0, 0) (0, 1) (0, 2) (1, 0)  (1, 1) (1, 2)
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mxpool.core.layout import ceil_div
from mxpool.jit.isa import target

#: The units of a block. Between them they cover the usual widths with few that are narrow.
_UNITS = (7, 6, 4, 1)
#: The most multiplications that are unrolled for one row of taps.
_MOST_PRODUCTS = 56


@dataclass(frozen=True)
class Columns:
    taps: int
    stride: int
    dilation: int
    pad: int
    transposed: bool

    @property
    def phases(self) -> int:
        return self.stride if self.transposed else 1

    @property
    def source_step(self) -> int:
        """From one unit to the next."""
        return self.stride // self.phases

    @property
    def sizes(self) -> list[int]:
        """The units that a block may have. Its sums take at most half of the registers."""
        most = min(_MOST_PRODUCTS // self.taps, 4 * target().unroll // self.phases)
        return [units for units in _UNITS if units <= max(most, 1)]

    def reads(self, units: int) -> dict[int, list[tuple[int, int]]]:
        """For each offset in x from a block's origin: the outputs that read it, with their taps."""
        found: dict[int, list[tuple[int, int]]] = {}
        for output, tap in itertools.product(range(units * self.phases), range(self.taps)):
            shift = tap * self.dilation - self.pad
            if not self.transposed:
                found.setdefault(output * self.stride + shift, []).append((output, tap))
            elif (output - shift) % self.stride == 0:
                found.setdefault((output - shift) // self.stride, []).append((output, tap))
        return dict(sorted(found.items()))

    def is_inside(self, offset: int, units: int) -> bool:
        """Whether it is within x, wherever the block lies and whatever the row's length."""
        excess = (self.taps - 1) * self.dilation - 2 * self.pad
        if self.transposed:  # which may have this many more units than x has columns
            return 0 <= offset < units - ceil_div(excess, self.stride)
        return 0 <= offset <= (units - 1) * self.stride + excess


@lru_cache(maxsize=1024)
def blocks(columns: Columns, outputs: int) -> np.ndarray:
    """The first unit and the units of each block of a row. A narrow one waits for its sums."""
    units, (widest, *others) = ceil_div(outputs, columns.phases), columns.sizes
    whole = max(units // widest - 3, 0)
    fewest: list[list[int]] = [[]]  # for each number of units
    for left in range(1, units - whole * widest + 1):
        choices = ([size, *fewest[left - size]] for size in (widest, *others) if size <= left)
        fewest.append(min(choices, key=len))
    sizes = [widest] * whole + fewest[-1]
    return np.array([*zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)], np.int64)
