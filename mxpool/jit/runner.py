"""Runs a routine without MXNet, for the NumPy and CuPy interface."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_int, c_void_p

import numpy as np

from mxpool.core.launch import Call
from mxpool.core.routine import Routine, Space, Step, When

from . import threads

_ALIGNMENT = 64


class Runner:
    """Owns what the routine's launches hold. It wants every output, and has no weight cache."""

    def __init__(self, routine: Routine, add: bool = False) -> None:
        """With `add`, the routine adds to its result, which its launches must do themselves."""
        self.routine, self._add = routine, add
        skipped = When.OVERWRITTEN if add else When.ADDED
        handles = [(step, self._handle(step)) for step in routine.steps]
        self._steps = [(step, handle) for step, handle in handles if step.when is not skipped]

    def run(self, inputs: Sequence[int], outputs: Sequence[int], stream: int = 0) -> None:
        """On the arrays at these addresses."""
        spaces = {Space.NOWHERE: [0], Space.INPUT: inputs}
        spaces[Space.OUTPUT] = spaces[Space.TOTAL] = outputs
        if nbytes := self.routine.scratch_bytes:
            scratch = np.empty(nbytes + _ALIGNMENT, np.uint8)
            spaces[Space.SCRATCH] = [scratch.ctypes.data + -scratch.ctypes.data % _ALIGNMENT]
        for step, handle in self._steps:
            arrays = tuple(
                [spaces[space][number] + offset for space, number, offset in step.arrays]
            )
            threads.run(
                step.launch, Call(handle=handle, add=self._add, stream=stream, arrays=arrays)
            )

    def _handle(self, step: Step) -> int | None:
        (create, destroy, _), (release, argument) = step.lazy, step.acquire()
        self._release_with_self(release, argument)
        handle = c_void_p()
        if create and not CFUNCTYPE(c_int, c_void_p, c_void_p)(create)(
            ctypes.byref(handle), argument
        ):
            self._release_with_self(destroy, handle.value or 0)
        return handle.value  # the launch reports a missing one

    def _release_with_self(self, function: int, resource: int) -> None:
        if function:
            weakref.finalize(self, CFUNCTYPE(None, c_void_p)(function), resource)
