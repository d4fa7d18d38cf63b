"""One pass of a problem, with its arrays seen as ``(planes, axes..., inner)``.

The `inner` channels at a position are `vectors` vectors of `lanes` elements.
"""

from __future__ import annotations

import math
from functools import cached_property

from mxpool.core.launch import VECTOR_BYTES
from mxpool.core.routine import Pass

from ..geometry import Taps, axes_of, with_long_rows
from ..problem import Problem
from ..reductions import reduction_for
from ..windows import Sliding


class View:
    def __init__(self, problem: Problem, pass_: Pass, aligned: bool) -> None:
        """`aligned` says that every array starts at a multiple of VECTOR_BYTES."""
        geometry, channels = axes_of(problem), problem.layout.inner(problem.shape)
        self.dtype, self.backward = problem.dtype, pass_ is Pass.BACKWARD
        self.reduction = reduction_for(problem.params, pass_)
        self.planes = problem.outer(channels) * geometry.leading
        self.inner = channels * geometry.trailing
        self.lanes = math.gcd(self.inner, VECTOR_BYTES // problem.dtype.itemsize) if aligned else 1
        self.vectors = self.inner // self.lanes
        self.axes = geometry.axes if self.backward else with_long_rows(geometry.axes, False)
        inputs = [axis.taps.sources for axis in self.axes]
        outputs = [axis.taps.targets for axis in self.axes]
        self.sources, self.targets = (outputs, inputs) if self.backward else (inputs, outputs)
        self.source_plane, self.target_plane = (
            math.prod(lengths) * self.inner for lengths in (self.sources, self.targets)
        )

    @cached_property
    def taps(self) -> list[Taps]:
        return [axis.taps.transposed() if self.backward else axis.taps for axis in self.axes]

    @cached_property
    def sliding(self) -> list[Sliding] | None:
        """Each axis's window, if they all slide."""
        windows = [axis.windows and axis.windows.as_sliding() for axis in self.axes]
        slide = all(windows) and not all(axis.is_global for axis in self.axes)
        return [window for window in windows if window] if slide else None

    @property
    def reads_saved(self) -> bool:
        return self.reduction.name == "LpGradient"

    @property
    def element_bytes(self) -> tuple[int, int]:
        """What the arrays together hold for one source, and for one target."""
        data = self.dtype.itemsize * (1 + self.reads_saved)
        code = {None: 0, "uint8": 1, "int32": 4}[self.reduction.argmax_dtype]
        return (data + code, data) if self.backward else (data, data + code)

    @property
    def plane_bytes(self) -> int:
        source, target = self.element_bytes
        return self.source_plane * source + self.target_plane * target

    @cached_property
    def divisor(self) -> int | None:
        """What every output divides by, unless that varies."""
        if not self.reduction.name.startswith("Average"):
            return 1
        if any((axis.divisor != axis.divisor[0]).any() for axis in self.axes):
            return None
        return math.prod(int(axis.divisor[0]) for axis in self.axes)
