"""Answers the bridge's requests from the operators' definitions.

MXNet asks on the thread that called it, never on one that runs kernels.
"""

from __future__ import annotations

import ctypes
import gc
import math
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from mxpool.backends import nvrtc
from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Shape
from mxpool.core.operator import Operator, Signature
from mxpool.core.parameters import visible
from mxpool.core.parsing import INT_MAX
from mxpool.core.routine import Pass, Routine, Space, Step
from mxpool.jit import threads as team
from mxpool.ops.registry import OPERATORS
from mxpool.ops.use import Use, infer_dtypes, infer_shapes

from . import protocol
from .abi import builds
from .protocol import DTYPES

#: A routine this short is over before an engine thread and its team would have woken up.
_BRIEF_US = 12


def _gpus_run_stock() -> bool:
    return builds.has_cuda() and nvrtc.obstacle() is not None


class _Node:
    """An operator with its attributes. Each public method answers the request of its name."""

    def __init__(self, operator: Operator[Any], attributes: Mapping[str, str]) -> None:
        self._operator, self._attributes = operator, attributes
        self._params = operator.params.parse(attributes)
        self._signature: Signature = operator.signature(self._params)
        if self._signature.saved_for_stock and _gpus_run_stock():
            saved = self._signature.saved_for_stock + self._signature.saved
            self._signature = self._signature._replace(saved=saved)

    def signature(self) -> protocol.Signature:
        node, given = self._signature, (self._params, self._attributes)
        stock = self._operator.stock_attributes(*given).items()

        def numbers(names: Sequence[str]) -> list[int]:
            return list(map(node.arrays.index, names))

        return protocol.Signature(
            inputs=node.inputs,
            outputs=node.outputs + node.hidden,
            visible_outputs=len(node.outputs),
            auxiliary=numbers(node.auxiliary),
            differentiable_inputs=numbers(node.differentiable(node.inputs)),
            differentiable_outputs=numbers(node.differentiable(node.outputs)),
            saved=numbers(node.saved),
            no_second_order=node.no_second_order,
            quantizable=self._operator.can_quantize(*given),
            stock_attributes=[protocol.Attribute(key, str(value)) for key, value in stock],
        )

    def shapes(self, shapes: list[Shape | None]) -> protocol.Shapes:
        """Given those of the inputs and outputs, with None for one of unknown rank."""
        node = self._signature
        pairs = zip(node.arrays, shapes, strict=False)
        known = {name: tuple(shape) for name, shape in pairs if shape is not None}
        inferred = infer_shapes(self._operator, self._params, node, known)
        found = {
            number: inferred[name] for number, name in enumerate(node.arrays) if name in inferred
        }
        return protocol.Shapes(list(found), list(found.values()))

    def dtypes(self, dtypes: list[int]) -> protocol.Dtypes:
        arrays = self._signature.arrays
        pairs = zip(arrays, dtypes, strict=False)
        known = infer_dtypes(self._signature, {k: DTYPES[v] for k, v in pairs if v != UNKNOWN})
        return protocol.Dtypes([DTYPES.index(known[k]) if k in known else UNKNOWN for k in arrays])

    def plan(self, passes: int, threads: int, **inputs: Any) -> protocol.Plan:
        return self._plan(self._use(**inputs), passes, threads)

    def direct_call(self, passes: int, threads: int, **inputs: Any) -> protocol.DirectCall:
        use, node = self._use(**inputs), self._signature
        plan = self._plan(use, passes, threads)
        arrays = (a for routine in plan.routines for step in routine.steps for a in step.arrays)
        written = (a.number for a in arrays if a.space in (Space.OUTPUT, Space.TOTAL))
        return protocol.DirectCall(
            not node.hidden or max(written, default=0) < len(node.outputs),
            self.signature(),
            [use.shapes[name] for name in node.outputs],
            [DTYPES.index(use.dtypes[name]) for name in node.outputs],
            plan,
        )

    def _use(self, shapes: list[Shape], dtypes: list[int], gpu: int | None) -> Use:
        # Outside NumPy mode, MXNet reports an empty axis as unknown.
        shapes = [tuple(max(length, 0) for length in shape) for shape in shapes]
        names = [DTYPES[flag] for flag in dtypes]
        use = Use.of(self._operator, self._params, self._signature, shapes, names, gpu)
        for shape in (use.shapes[name] for name in self._signature.outputs):
            if math.prod(shape) >= INT_MAX:  # MXNet would find out later, on another thread
                raise OperatorError(
                    f"the output would have shape {shape}, but an array of MXNet's may hold at "
                    f"most {INT_MAX - 1} elements"
                )
        return use

    def _plan(self, use: Use, passes: int, threads: int) -> protocol.Plan:
        if use.gpu is not None:
            if not self._operator.has_cuda_kernels or _gpus_run_stock():
                self._operator.check_stock_gpu(self._params, use.dtype)
                if self._operator.has_cuda_kernels and nvrtc.is_wanted():
                    warnings.warn(f"GPUs run stock's pooling: {nvrtc.obstacle()}", stacklevel=1)
                return protocol.Plan(True, False, threads, [])
            self._operator.check_cuda_kernels(use.gpu)
        wanted = [pass_ for pass_ in Pass if passes >> pass_ & 1]
        differentiated = any(pass_.is_backward for pass_ in wanted)
        served: dict[Pass, int] = {}
        with team.team_of(threads):
            for pass_ in wanted:
                if (serving := use.serving(pass_, differentiated)) is not None:
                    served[serving] = served.get(serving, 0) | 1 << pass_
            routines = [
                use.routine(pass_, format_, may_add=True)
                for pass_ in served
                for format_ in use.plan.formats
            ]
        times = [sum(s.launch.microseconds for s in r.steps) for r in routines if not r.format]
        brief = use.gpu is None and max(times, default=0) <= _BRIEF_US
        return protocol.Plan(False, brief, threads, [_record(r, served[r.pass_]) for r in routines])


@lru_cache(maxsize=1024)
def _node(operator: str, *attributes: tuple[str, str]) -> _Node:
    return _Node(OPERATORS[operator], dict(attributes))


def _step(step: Step) -> protocol.Step:
    """It gets the whole team or one thread.

    libgomp ends the threads that a smaller team leaves out, for the next operator to start again.
    """
    launch, arrays, when, output, lazy, branch = step
    parallel, (release, argument) = launch.max_threads > 1 and not branch, step.acquire()
    return protocol.Step(
        *(launch.entry, launch.arguments, parallel, launch.failure),
        protocol.Resource(release, argument, launch.held_bytes),
        protocol.Lazy(lazy.create, argument, lazy.destroy),
        *(when, output, branch, arrays),
    )


def _record(routine: Routine, passes: int) -> protocol.Routine:
    steps = [*map(_step, routine.steps)]
    return protocol.Routine(passes, routine.format, routine.scratch_bytes, [*routine.caches], steps)


def _answer(request: bytes) -> bytes:
    name, operator, arguments, attributes = protocol.read_request(request)
    try:
        node = _node(operator, *visible(attributes).items())
        return protocol.encode("") + protocol.encode(getattr(node, name)(**arguments))
    except OperatorError as error:
        message = f"{operator}: {error}"
    except Exception:  # ctypes would print it and carry on
        message = f"mxpool could not plan {operator}\n{traceback.format_exc()}"
    return protocol.encode(f"MXNetError: {message}")


@contextmanager
def _without_collections() -> Iterator[None]:
    """Planning and compiling make many brief objects, which would set off full collections."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


_last = threading.local()


def _reply(request: int, size: int, reply: Any) -> None:
    try:
        with team.planning, _without_collections():
            _last.reply = _answer(ctypes.string_at(request, size))
        reply[0] = ctypes.cast(_last.reply, ctypes.c_void_p)
    except BaseException as interruption:  # Ctrl-C, or sys.exit in a signal handler
        _last.interruption = interruption


def interruption(message: str) -> BaseException:
    """What to raise when the bridge got no reply."""
    return vars(_last).pop("interruption", None) or KeyboardInterrupt(message)


_Planner = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))
#: What the bridge calls.
callback = _Planner(_reply)
