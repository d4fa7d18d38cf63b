"""Answers the bridge's questions. `bridge/answers.h` reads what is written here.

MXNet asks on the thread that called it, never on one that runs kernels.
"""

from __future__ import annotations

import ctypes
import math
import struct
import threading
import traceback
from collections.abc import Callable
from typing import Any

from ..ops import threads
from ..ops.errors import PoolingError
from ..ops.plan import Pass
from . import layer_answers
from .layers import LAYERS
from .operator import Attributes, Operator, Use, visible
from .pooling import AdaptiveAvgPooling2D, Pooling
from .replies import DTYPES, Reply, counted, launch_fields, read_shapes, read_use, stand_in
from .unpooling import MaxUnpool

OPERATORS = {each.name: each for each in (Pooling(), AdaptiveAvgPooling2D(), MaxUnpool())}

#: A plan this short is over before an engine thread and its team would have woken up.
_BRIEF_US = 12

#: What a plan may be asked to run. Each pass costs planning for every size, and compiling once.
_PASSES = {
    "inference": {Pass.INFER},
    "training": {Pass.TRAIN, Pass.BACKWARD},
    "graph": {Pass.INFER, Pass.TRAIN, Pass.BACKWARD},
    "second order": {Pass.TANGENT},
}


def _describe(operator: Operator, attributes: Attributes, _: str) -> Reply:
    node = operator.describe(attributes)
    yield from counted(node.outputs)
    yield node.visible_outputs
    yield from (DTYPES.index(node.argmax_dtype), node.needed | node.needed_by_stock, node.needed)
    yield from (node.quantizable, node.twice_differentiable)
    yield from stand_in(node.stand_in)


def _output_shape(operator: Operator, attributes: Attributes, context: str) -> Reply:
    yield from counted(operator.output_shape(attributes, read_shapes(context)))


def _plan(operator: Operator, attributes: Attributes, context: str) -> Reply:
    purpose, shapes, dtypes, gpu, _ = read_use(context)
    use = Use(shapes, dtypes, gpu, _PASSES[purpose])
    launches = list(operator.launches(attributes, use))
    times = [launch.microseconds for _, inner, launch in launches if inner == 0]
    yield max(times, default=math.inf) <= _BRIEF_US
    yield len(launches)
    for pass_, inner, launch in launches:
        yield from (pass_, inner, *launch_fields(launch))


def _inference(operator: Operator, attributes: Attributes, context: str) -> Reply:
    yield from _describe(operator, attributes, "")
    yield from _output_shape(operator, attributes, context.split(";")[1])
    yield from _plan(operator, attributes, context)


#: By the letter that starts a question: who it is about, and what answers it.
_QUESTIONS: dict[str, tuple[dict[str, Any], Callable[[Any, Attributes, str], Reply]]] = {
    "d": (OPERATORS, _describe),
    "s": (OPERATORS, _output_shape),
    "p": (OPERATORS, _plan),
    "i": (OPERATORS, _inference),
    "D": (LAYERS, layer_answers.signature),
    "S": (LAYERS, layer_answers.shapes),
    "T": (LAYERS, layer_answers.dtypes),
    "P": (LAYERS, layer_answers.routines),
}


def _encode(item: int | str | bytes) -> bytes:
    if isinstance(item, int):
        return struct.pack("q", item)
    data = item.encode(errors="replace") if isinstance(item, str) else item
    return struct.pack("q", len(data)) + data


def _answer(question: bytes) -> list[int | str | bytes]:
    """An error message, or an empty one and the answer."""
    kind, name, context, *pairs, _ = question.decode(errors="replace").split("\0")
    attributes = visible(dict(zip(pairs[::2], pairs[1::2], strict=True)))
    subjects, reply = _QUESTIONS[kind]
    try:
        return ["", *reply(subjects[name], attributes, context)]
    except PoolingError as error:
        return [f"MXNetError: {name}: {error}"]
    except Exception:  # ctypes would print it and carry on
        return [f"MXNetError: mxpool could not plan {name}\n{traceback.format_exc()}"]


_last = threading.local()


def _reply(question: int, size: int, reply: Any) -> None:
    try:
        with threads.planning:
            _last.reply = b"".join(map(_encode, _answer(ctypes.string_at(question, size))))
        reply[0] = ctypes.cast(_last.reply, ctypes.c_void_p)
    except BaseException as interruption:  # Ctrl-C, or sys.exit in a signal handler
        _last.interruption = interruption


def interruption(message: str) -> BaseException:
    """What to raise when the bridge got no reply."""
    return vars(_last).pop("interruption", None) or KeyboardInterrupt(message)


_Oracle = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))
oracle = _Oracle(_reply)
