"""Which backend runs a pooling, and the routines that it makes of its passes."""

from __future__ import annotations

from functools import cached_property

from mxpool.backends import cuda
from mxpool.core.launch import VECTOR_BYTES
from mxpool.core.operator import Plan
from mxpool.core.routine import NOTHING, Array, Pass, Routine, When
from mxpool.core.settings import preference
from mxpool.jit.isa import target

from .cpu import unpool as cpu_unpool
from .cpu.schedule import Schedule
from .cuda import unpool as cuda_unpool
from .cuda.schedule import GpuSchedule
from .cuda.view import View
from .geometry import Geometry, axes_of
from .onednn import Inexact, OneDnnPooling
from .problem import Problem
from .unpool import UnpoolProblem

_DEFAULT = "the default, because over real networks' layers oneDNN is at best level with it"
#: The channel blocks of oneDNN's formats on AVX-512, and on AVX2 and SSE.
_BLOCKS = (16, 8)


class _OneLaunch(Plan):
    """Every pass is one launch, on the arrays that `problem.ARRAYS` lists."""

    batched = ("data", "indices")

    def __init__(self, problem: Problem | UnpoolProblem, reads_forward: bool = False) -> None:
        self.has_gradient, self._reads_forward = not problem.dtype.is_integer, reads_forward

    def backward(self, routine: Routine) -> None:
        self.forward(routine)

    def _arrays(self, routine: Routine) -> tuple[Array, ...]:
        x = y = NOTHING
        if routine.pass_.is_backward and self._reads_forward:
            x, y = routine["data"], routine["output"]
        argmax = routine["indices"]
        if argmax == NOTHING and routine.pass_ is not Pass.INFER:
            argmax = routine["workspace"]
        return routine.source, routine.result, x, y, argmax


class CpuPlan(_OneLaunch):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, bool(problem.params.power))
        self.problem = problem
        self._schedules: dict[Pass, Schedule] = {}
        self._preferred = preference()
        plain = problem.layout.channels_last or problem.params.return_indices
        if not plain and problem.dtype.name in ("float32", "bfloat16"):
            # Stock's convolutions may leave their output channels-last, or in blocks of channels.
            blocks = (block for block in _BLOCKS if problem.channels % block == 0)
            self.formats = tuple(dict.fromkeys((problem.channels, *blocks, 0)))

    def forward(self, routine: Routine) -> None:
        inner = routine.format or self.problem.layout.inner(self.problem.shape)
        onednn, when = self._onednn[0], When.ALWAYS
        if onednn and onednn.takes(routine.pass_):
            with routine.only_if(When.OVERWRITTEN, routine.result):
                onednn.run_in(routine, inner)
            when = When.ADDED  # which oneDNN cannot do
        if when is When.ALWAYS or routine.may_add:
            with routine.only_if(when, routine.result):
                launch, scratch = self._schedule(routine.pass_).launch(inner)
                routine.run(
                    launch, *self._arrays(routine), *[routine.allocate(scratch)] * bool(scratch)
                )

    def __str__(self) -> str:
        onednn, reason = self._onednn
        if onednn:
            if not onednn.takes(Pass.BACKWARD):
                reason += "; the gradient is numba's, because oneDNN's is not reproducible where "
                reason += "windows overlap"
            return f"onednn: {reason}"
        inner = max(self.problem.layout.inner(self.problem.shape), 1)
        forward, backward = (
            self._schedule(p).strategy_name(inner) for p in (Pass.INFER, Pass.BACKWARD)
        )
        return f"numba ({target().name}, forward {forward}, backward {backward}): {reason}"

    @cached_property
    def _onednn(self) -> tuple[OneDnnPooling | None, str]:
        """The problem in oneDNN's terms, if that is to run it, and the reason for the choice."""
        reason = "MXPOOL_BACKEND prefers it" if self._preferred else _DEFAULT
        try:
            return OneDnnPooling(self.problem) if self._preferred == "onednn" else None, reason
        except Inexact as cause:
            return None, f"MXPOOL_BACKEND prefers the other backend, but {cause}"

    def _schedule(self, pass_: Pass) -> Schedule:
        if pass_ not in self._schedules:
            self._schedules[pass_] = Schedule(self.problem, self._geometry, pass_)
        return self._schedules[pass_]

    @cached_property
    def _geometry(self) -> Geometry:
        return axes_of(self.problem)


class GpuPlan(_OneLaunch):
    def __init__(self, problem: Problem, gpu: int) -> None:
        super().__init__(problem, bool(problem.params.power))
        self.problem, self.gpu = problem, gpu
        if all(problem.shape) and View(problem, Pass.INFER, aligned=True).lanes > 1:
            self.formats = (VECTOR_BYTES, 0)

    def forward(self, routine: Routine) -> None:
        """A kernel that can add to its result is slower, so the usual format has both kinds."""
        view = View(self.problem, routine.pass_, aligned=routine.format > 0)
        kernels = {When.ALWAYS: routine.may_add}
        if routine.may_add and routine.format == self.formats[0]:
            kernels = {When.OVERWRITTEN: False, When.ADDED: True}
        for when, adds in kernels.items():
            launch = GpuSchedule(view, adds).launch(cuda.gpu(self.gpu))
            with routine.only_if(when, routine.result):
                routine.run(launch, *self._arrays(routine))


class UnpoolPlan(_OneLaunch):
    def __init__(self, problem: UnpoolProblem, gpu: int | None) -> None:
        super().__init__(problem)
        self.problem, self.gpu = problem, gpu

    def forward(self, routine: Routine) -> None:
        backward = routine.pass_.is_backward
        if self.gpu is None:
            launch = cpu_unpool.launch(*self.problem, backward)
        else:
            launch = cuda_unpool.launch(cuda.gpu(self.gpu), self.problem, backward)
        routine.run(launch, *self._arrays(routine))
