"""Which convolutions have groups that fit a vector, and how their work is cut up."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from mxpool.core.dtypes import DType
from mxpool.core.launch import Launch
from mxpool.core.layout import ceil_div
from mxpool.core.routine import Array, Routine
from mxpool.jit import team
from mxpool.jit.compiler import native
from mxpool.jit.isa import lanes, target
from mxpool.jit.threads import thread_count
from mxpool.jit.vector import round_up

from ..layer import Method
from ..packing import Packing
from ..tail import Map, Tail
from ..writer import Ending
from ..zones import AxisZones
from .columns import Columns, blocks
from .kernels import Arguments, KernelKey, Row, slider

#: The most taps in a row, and the longest stride. Both are unrolled.
_MOST_TAPS = 128
#: The most rows of a band, and the bytes that it should read and write.
_BAND, _BAND_BYTES = 8, 256 << 10
#: With this many channels for each position, the threads share out the channels, as the dense
#: layers on either side do their filters.
_DEEP = 24
#: The fewest positions that are worth a copy of the weights' gradient.
_COPY_POSITIONS = 196


@lru_cache(maxsize=1024)
def _rows(axis: AxisZones) -> np.ndarray:
    found = {
        output + n * axis.output_step: Row(tap, source + n * axis.source_step, taps)
        for output, outputs, tap, taps, source in axis.stretches
        for n in range(outputs)
    }
    return np.array([found[output] for output in range(len(found))], np.int64)


class Depthwise(Method):
    @cached_property
    def packing(self) -> Packing:
        return Packing(self.layer.weights, merges=True)

    def convolves(self) -> bool:
        weights, across = self.layer.weights, self.layer.windows[1]
        fits = (
            weights.groups > 1
            and weights.filters == weights.channels
            and lanes() % weights.filters == 0
        )
        return fits and max(across.taps, across.stride) <= _MOST_TAPS

    correlates = convolves

    def convolve(
        self, routine: Routine, x: Map, *arrays: Array, bias: DType | None, tail: Tail
    ) -> None:
        tail = tail.as_formula(self.layer.dtype)
        ending, fields = Ending.of(bias, tail, self.layer.result[-1])
        launch, _ = self._launch(ending, x.pitch, fields)
        routine.run(launch, x.array, *arrays, *(each.array for each in tail.maps))

    def correlate(self, routine: Routine, x: Array, dy: Array, d_weight: Array) -> None:
        launch, copies = self._launch(None, 0, {})
        packed = routine.allocate(copies * self.packing.nbytes)
        routine.run(launch, x, packed, dy)
        self.packing.unpack(routine, packed, copies, d_weight)

    def _launch(self, ending: Ending | None, pitch: int, fields: Any) -> tuple[Launch, int]:
        """Of the convolution, or with no `ending` of the weights' gradient; and its parts."""
        layer, weights = self.layer, self.layer.weights
        (images, height, width, channels), down = layer.result, layer.axes[0]
        columns, vectors = Columns(*layer.windows[1], layer.transposed), ceil_div(channels, lanes())
        products = layer.positions * vectors * weights.taps * weights.channels
        products //= down.output_step * columns.phases
        microseconds = products / team.VECTOR_OPS_PER_US + layer.traffic / team.BYTES_PER_US
        threads = min(thread_count() if ending else team.CORES, team.threads_for(microseconds))
        wanted = team.tasks_for(microseconds) if threads > 1 else 1
        by_filter = channels >= _DEEP * layer.positions
        fitting = min(max(_BAND_BYTES * images * height // layer.traffic, 2), _BAND)
        image_bands = ceil_div(height, fitting)
        if not by_filter and images % threads:
            image_bands = min(round_up(image_bands, threads), height)
        parts = bands = images * image_bands
        if ending is None:
            parts = min(
                bands, wanted, round_up(ceil_div(layer.positions, _COPY_POSITIONS), threads)
            )
        shares = min(wanted if by_filter else ceil_div(wanted, parts), ceil_div(vectors, 4))
        table = blocks(columns, width)
        args = Arguments(
            *(1 if by_filter else shares, parts if by_filter else 1),
            *(parts, shares, bands, image_bands, len(table), channels),
            *(
                layer.source[1],
                layer.source[2],
                pitch or channels,
                height,
                width,
                layer.windows[0].taps,
            ),
            *(down.tap_step, down.dilation, layer.is_large and not by_filter),
        )._replace(**fields)
        ragged = target().has_free_masks or channels % lanes() > 0
        kernel = native(slider, KernelKey(layer.dtype, weights.channels, columns, ragged, ending))
        tables = {"rows": _rows(down), "blocks": table}
        return team.launch(kernel, parts * shares, microseconds, args, **tables), parts
