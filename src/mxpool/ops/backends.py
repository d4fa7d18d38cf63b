"""Which backend runs a plan. Importing this module imports Numba."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property

from .cpu import unpool as cpu_unpool
from .cpu.isa import target
from .cpu.schedule import Schedule
from .cuda import device
from .cuda import schedule as cuda
from .cuda import unpool as cuda_unpool
from .cuda.view import View
from .errors import PoolingError
from .geometry import Geometry, axes_of
from .launch import VECTOR_BYTES, Launch
from .onednn.lowering import Inexact, Lowering
from .plan import Pass, Plan
from .unpool import UnpoolPlan

BACKENDS = ("numba", "onednn")
_DEFAULT = "the default, because over real networks' layers oneDNN is at best level with it"


def preference() -> str | None:
    name = os.environ.get("MXPOOL_BACKEND") or None
    if name not in (None, *BACKENDS):
        raise PoolingError(f"MXPOOL_BACKEND is {name!r}, but must be numba, onednn or unset")
    return name


class Choice:
    """The CPU backend for a plan, and the reason for it."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._onednn: Lowering | None = None
        self._schedules: dict[Pass, Schedule] = {}
        preferred = preference()
        self.reason = "MXPOOL_BACKEND prefers it" if preferred else _DEFAULT
        if preferred == "onednn":
            try:
                self._onednn = Lowering(plan)
            except Inexact as reason:
                self.reason = f"MXPOOL_BACKEND prefers the other backend, but {reason}"

    def launches(self, pass_: Pass, inner: int) -> list[Launch]:
        """Best first. The last one can add to its result."""
        fallback = self._schedule(pass_).launch(inner)
        if self._onednn and self._onednn.takes(pass_):
            return [self._onednn.launch(pass_, inner), fallback]
        return [fallback]

    def __str__(self) -> str:
        if self._onednn and self._onednn.takes(Pass.BACKWARD):
            return f"onednn: {self.reason}"
        if self._onednn:
            return (
                f"onednn: {self.reason}; the gradient is numba's, because oneDNN's is not "
                "reproducible where windows overlap"
            )
        inner = max(self.plan.layout.inner(self.plan.shape), 1)
        forward, backward = (
            self._schedule(p).strategy(inner).name for p in (Pass.INFER, Pass.BACKWARD)
        )
        return f"numba ({target().name}, forward {forward}, backward {backward}): {self.reason}"

    def _schedule(self, pass_: Pass) -> Schedule:
        if pass_ not in self._schedules:
            self._schedules[pass_] = Schedule(self.plan, self._geometry, pass_)
        return self._schedules[pass_]

    @cached_property
    def _geometry(self) -> Geometry:
        return axes_of(self.plan)


def gpu_launch(plan: Plan, pass_: Pass, gpu: int, aligned: bool, may_add: bool = False) -> Launch:
    return cuda.Schedule(View(plan, pass_, aligned), may_add).launch(device.gpu(gpu))


def gpu_launches(plan: Plan, pass_: Pass, gpu: int) -> Iterator[tuple[int, Launch]]:
    """Best first, each with the alignment that it needs. The last one takes any call."""
    alignment = VECTOR_BYTES if View(plan, pass_, aligned=True).lanes > 1 else 0
    yield alignment, gpu_launch(plan, pass_, gpu, aligned=True)
    if alignment and pass_ is Pass.BACKWARD:
        yield alignment, gpu_launch(plan, pass_, gpu, aligned=True, may_add=True)
    yield 0, gpu_launch(plan, pass_, gpu, aligned=False, may_add=True)


def unpooling_launch(plan: UnpoolPlan, backward: bool, gpu: int | None) -> Launch:
    if gpu is None:
        return cpu_unpool.launch(*plan, backward)
    return cuda_unpool.launch(device.gpu(gpu), plan, backward)
