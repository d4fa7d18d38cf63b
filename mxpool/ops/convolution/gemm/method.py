"""Which convolutions run as an implicit matrix product, and the kernel's arguments."""

from __future__ import annotations

import itertools
import math
from functools import cached_property, lru_cache

import numpy as np

from mxpool.core.dtypes import DType
from mxpool.core.layout import ceil_div
from mxpool.core.routine import Array, Routine
from mxpool.jit import team
from mxpool.jit.compiler import native
from mxpool.jit.isa import lanes, target

from ..layer import Method
from ..packing import Packing
from ..tail import Map, Tail
from ..writer import Ending
from . import gradient_tasks, kernel, tasks
from .arguments import WIDTH, Arguments, FilterBlock, KernelKey, Zone

#: A wide window has many small zones, which would leave most of each register block empty.
_MOST_ZONES = 100
#: With more multiplications of vectors for each byte, the processor's own prefetching keeps up.
_PRODUCTS_PER_BYTE = 1


@lru_cache(maxsize=1024)
def _blocks(groups: int, filters: int, source_step: int, panel: int) -> np.ndarray:
    """Each group's filters, in blocks that are as wide and as even as they can be."""
    vectors, found = ceil_div(filters, lanes()), []
    count = ceil_div(vectors, WIDTH)
    for group, number in itertools.product(range(groups), range(count)):
        first, end = (each * vectors // count for each in (number, number + 1))
        low, high = first * lanes(), min(end * lanes(), filters)
        weights = (group * vectors + first) * panel
        found.append(FilterBlock(group * filters + low, high - low, group * source_step, weights))
    return np.array(found, np.int64)


class Gemm(Method):
    @cached_property
    def packing(self) -> Packing:
        return Packing(self.layer.weights, pairs=self.layer.dtype.name == "bfloat16")

    def convolves(self) -> bool:
        even = self.layer.weights.channels % 2 == 0
        few = math.prod(len(axis.stretches) for axis in self.layer.axes) <= _MOST_ZONES
        return few and (not self.packing.pairs or (even and target().has_bfloat16))

    def correlates(self) -> bool:
        fills = gradient_tasks.fills_blocks(self.layer)
        return fills and (not self.packing.pairs or target().has_bfloat16)

    def correlate(self, routine: Routine, x: Array, dy: Array, d_weight: Array) -> None:
        gradient_tasks.correlate(routine, self.layer, x, dy, d_weight)

    def convolve(
        self, routine: Routine, x: Map, *arrays: Array, bias: DType | None, tail: Tail
    ) -> None:
        layer, weights, itemsize = self.layer, self.layer.weights, self.layer.dtype.itemsize
        tail, pitch = tail.as_formula(layer.dtype), (x.pitch or layer.source[-1]) * itemsize
        ending, fields = Ending.of(bias, tail, layer.result[-1])
        blocks = _blocks(
            weights.groups, weights.filters, weights.channels * itemsize, self.packing.panel
        )
        cut = tasks.cut(layer.axes, layer.result, len(blocks), self.packing.nbytes, layer.traffic)
        periods = (1, len(cut.runs)) if cut.by_filter else (cut.shares, 1)
        sizes = (*periods, len(cut.runs), cut.shares, len(blocks), *self._steps(pitch))
        args = Arguments(*sizes)._replace(
            streams=cut.shares == 1 and self._streams(x, tail), **fields
        )
        ragged = target().has_free_masks or weights.filters % lanes() > 0
        key = KernelKey(layer.dtype, weights.filters <= lanes(), ragged, ending)
        tables = {"runs": cut.runs, "zones": np.array(self._zones(pitch)), "blocks": blocks}
        count = len(cut.runs) * cut.shares
        launch = team.launch(
            native(kernel.multiplier, key), count, cut.microseconds, args, **tables
        )
        routine.run(launch, x.array, *arrays, *(each.array for each in tail.maps))

    def _streams(self, x: Map, tail: Tail) -> bool:
        """Whether it would wait for main memory, and reads and writes every byte."""
        layer = self.layer
        skips = x.pitch or tail.y.pitch or any(each.stride > each.taps for each in layer.windows)
        products = self.packing.nbytes // target().vector_bytes * layer.positions
        return layer.is_large and not skips and products < _PRODUCTS_PER_BYTE * layer.traffic

    def _zones(self, pitch: int) -> list[Zone]:
        """`pitch` is the source's, in bytes."""
        layer, terms, (rows, columns), found = self.layer, self.packing.terms, self.layer.axes, []
        adjacent = columns.tap_step == 1 and columns.dilation * pitch == 4 * terms
        for down, across in itertools.product(rows.stretches, columns.stretches):
            zone = Zone(
                *(down.outputs, across.outputs),
                (down.source * layer.source[2] + across.source) * pitch,
                down.output * layer.result[2] + across.output,
                (down.tap * layer.windows[1].taps + across.tap) * self.packing.tap_bytes,
                down.taps,
                *((1, across.taps * terms) if adjacent else (across.taps, terms)),
            )
            found.append(zone)
        return found

    def _steps(self, pitch: int) -> list[int]:
        """The `Arguments` from `source_image` to `panel`."""
        layer, tap_bytes = self.layer, self.packing.tap_bytes
        (rows, columns), line = layer.axes, layer.source[2] * pitch
        return [
            *(layer.source[1] * line, rows.source_step * line, columns.source_step * pitch),
            *(
                math.prod(layer.result[1:3]),
                rows.output_step * layer.result[2],
                columns.output_step,
            ),
            *(rows.dilation * line, columns.dilation * pitch),
            *(rows.tap_step * layer.windows[1].taps * tap_bytes, columns.tap_step * tap_bytes),
            self.packing.panel,
        ]
