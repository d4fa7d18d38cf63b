"""Times one layer's passes in every engine."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import torch
import torch._dynamo
import torch._functorch.config
from case import Case, Unsupported
from engines.pytorch import function_for

from mxpool import ops
from mxpool.core.dtypes import dtype_of
from mxpool.ops.pooling.geometry import axes_of
from mxpool.ops.pooling.params import PoolingParams
from mxpool.ops.pooling.problem import Problem

from . import cudnn

PASSES = ("inference", "forward", "backward")
_CALLS, _SAMPLES = 4, 3
_HEAD_START_CYCLES = 4_000_000

Step = Callable[[], Any]


class Row(NamedTuple):
    case: Case
    pass_: str
    #: Each element that the pass needs read once, and each that it makes written once.
    traffic: int
    seconds: dict[str, float]


def seconds_of(step: Step) -> float:
    """Time on the GPU alone: the calls are queued while it spins."""
    samples = []
    for _ in range(_SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        step()  # fills the L2 cache with results to write back, as each later call finds it
        start.record()
        for _ in range(_CALLS):
            step()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / _CALLS)
        if samples[0] > 1e-3:  # a slow peer
            break
    return statistics.median(samples)


def copy_bandwidth() -> float:
    """Bytes read and written per second."""
    source = torch.rand(2**28, device="cuda")
    result = torch.empty_like(source)
    return 2 * source.nbytes / seconds_of(lambda: result.copy_(source))


def _random(case: Case, shape: tuple[int, ...]) -> torch.Tensor:
    """With the channels second, whatever the order in memory."""
    stored = torch.randn(shape, device="cuda", dtype=getattr(torch, case.dtype))
    return stored.movedim(-1, 1) if case.channels_last else stored


def _mxpool(case: Case, x: torch.Tensor, dy: torch.Tensor) -> list[Step]:
    params = {**case.params, "layout": case.layout}
    x, dy = (cupy.from_dlpack(t.movedim(1, -1) if case.channels_last else t) for t in (x, dy))
    pull_back = ops.pool_vjp(x, **params)[1]
    return [
        lambda: ops.pool(x, **params),
        lambda: ops.pool_vjp(x, **params)[0],
        lambda: pull_back(dy),
    ]


def _pytorch(function: Callable[..., Any], x: torch.Tensor, dy: torch.Tensor) -> list[Step]:
    leaf = x.detach().requires_grad_()
    y = function(leaf)
    return [
        lambda: function(x),
        lambda: function(leaf),
        lambda: torch.autograd.grad(y, leaf, dy, retain_graph=True)[0],
    ]


def _traffic(problem: Problem) -> list[int]:
    taps = [axis.taps for axis in axes_of(problem).axes]
    tapped = math.prod(float((each.transposed().size > 0).mean()) for each in taps)
    x, y = (
        math.prod(each) * problem.dtype.itemsize for each in (problem.shape, problem.output_shape)
    )
    argmax = (
        math.prod(problem.output_shape)
        * {None: 0, "uint8": 1, "int32": 4}[problem.params.argmax_dtype]
    )
    return [round(x * tapped) + y, round(x * tapped) + y + argmax, x + y + argmax]


class Layer:
    def __init__(self, case: Case, peers: list[str]) -> None:
        self.case, self.peers = case, peers
        params = PoolingParams.parse({**case.params, "layout": case.layout})
        self.problem = Problem(params, case.stored_shape, dtype_of(case.dtype))
        self.eager = function = function_for(case)
        self.compiled = torch.compile(lambda x: function(x), dynamic=False)

    def _engines(self) -> dict[str, list[Step]]:
        x, dy = (
            _random(self.case, shape) for shape in (self.problem.shape, self.problem.output_shape)
        )
        makers = {
            "eager": lambda: _pytorch(self.eager, x, dy),
            "cuDNN": lambda: cudnn.passes(self.problem, x, dy),
            "compiled": lambda: _pytorch(self.compiled, x, dy),
        }
        engines = {"mxpool": _mxpool(self.case, x, dy)}
        expected = [torch.from_dlpack(step()) for step in engines["mxpool"]]
        expected = [each.movedim(-1, 1) if self.case.channels_last else each for each in expected]
        for name in self.peers:
            try:
                steps = makers[name]()
                # cuDNN does not say which of equal maxima gets the gradient.
                for step, ours in zip(steps, expected[: 2 + (name != "cuDNN")], strict=False):
                    if not torch.allclose(step().detach(), ours, rtol=1e-2, atol=1e-2):
                        raise RuntimeError("its result differs from mxpool's")
                engines[name] = steps
            except Unsupported:
                pass
            except RuntimeError as error:
                print(f"Leaving out {name} on {self.case.layout} {self.case}: {error}", flush=True)
        return engines

    def rows(self, timed: bool = True) -> list[Row]:
        """Untimed, this compiles and compares."""
        engines = self._engines()
        rows = [
            Row(
                self.case,
                PASSES[index],
                traffic,
                {name: seconds_of(steps[index]) for name, steps in engines.items() if timed},
            )
            for index, traffic in enumerate(_traffic(self.problem))
        ]
        return rows


def configure() -> None:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**4
    torch._functorch.config.donated_buffer = False  # backward runs many times on one graph


def release_memory() -> None:
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
