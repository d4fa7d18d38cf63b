"""Answers the bridge's questions. `bridge/answers.h` reads what is written here.

MXNet asks on the thread that called it, never on one that runs kernels.
"""

from __future__ import annotations

import ctypes
import math
import struct
import threading
import traceback
from collections.abc import Iterator

from ..ops.errors import PoolingError
from ..ops.layout import Shape
from ..ops.params import UNKNOWN
from ..ops.plan import Pass
from .operator import Attributes, Operator, Use, visible
from .pooling import AdaptiveAvgPooling2D, Pooling
from .unpooling import MaxUnpool

OPERATORS = {each.name: each for each in (Pooling(), AdaptiveAvgPooling2D(), MaxUnpool())}

Reply = Iterator[int | str | bytes]

#: A plan this short is over before an engine thread and its team would have woken up.
_BRIEF_US = 16

#: What a plan may be asked to run. Each pass costs planning for every size, and compiling once.
_PASSES = {
    "inference": {Pass.INFER},
    "training": {Pass.TRAIN, Pass.BACKWARD},
    "graph": {Pass.INFER, Pass.TRAIN, Pass.BACKWARD},
    "second order": {Pass.TANGENT},
}

#: By MXNet's type flag.
_DTYPES = (
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
    *("int16", "uint16", "uint32", "uint64", "bfloat16"),
)


def _describe(operator: Operator, attributes: Attributes, _: str) -> Reply:
    node = operator.describe(attributes)
    yield len(node.outputs)
    yield from node.outputs
    yield node.visible_outputs
    yield from (_DTYPES.index(node.argmax_dtype), node.needed | node.needed_by_stock, node.needed)
    yield from (node.quantizable, node.twice_differentiable, len(node.stand_in))
    for name, value in node.stand_in.items():
        yield from (name, str(value))


def _output_shape(operator: Operator, attributes: Attributes, context: str) -> Reply:
    shape = operator.output_shape(attributes, _shapes(context))
    yield from (len(shape), *shape)


def _plan(operator: Operator, attributes: Attributes, context: str) -> Reply:
    purpose, shapes, dtypes, device, _ = context.split(";", 4)
    use = Use(
        # Outside NumPy mode, MXNet reports an empty axis as unknown.
        [tuple(0 if n == UNKNOWN else n for n in shape) for shape in _shapes(shapes)],
        [_DTYPES[int(flag)] for flag in dtypes.split()],
        gpu=None if device == "cpu" else int(device),
        passes=_PASSES[purpose],
    )
    launches = list(operator.launches(attributes, use))
    times = [launch.microseconds for _, inner, launch in launches if inner == 0]
    yield max(times, default=math.inf) <= _BRIEF_US
    yield len(launches)
    for pass_, inner, launch in launches:
        yield from (pass_, inner, launch.can_add, launch.max_threads, launch.entry, launch.job)
        yield from (launch.failure, *launch.release)


def _shapes(text: str) -> list[Shape]:
    return [tuple(map(int, shape.split())) for shape in text.split(",")[:-1]]


def _encode(item: int | str | bytes) -> bytes:
    if isinstance(item, int):
        return struct.pack("q", item)
    data = item.encode(errors="replace") if isinstance(item, str) else item
    return struct.pack("q", len(data)) + data


def _answer(question: bytes) -> list[int | str | bytes]:
    """An error message, or an empty one and the answer."""
    kind, name, context, *pairs = question.decode(errors="replace").split("\0")
    attributes = visible(dict(zip(pairs[::2], pairs[1::2], strict=True)))
    reply = {"d": _describe, "s": _output_shape, "p": _plan}[kind]
    try:
        return ["", *reply(OPERATORS[name], attributes, context)]
    except PoolingError as error:
        return [f"MXNetError: {name}: {error}"]
    except KeyboardInterrupt:
        return [f"KeyboardInterrupt: while mxpool planned {name}"]
    except Exception:  # ctypes would print it and carry on
        return [f"MXNetError: mxpool could not plan {name}\n{traceback.format_exc()}"]


_last = threading.local()


def _reply(question: int, size: int) -> int | None:
    _last.reply = b"".join(map(_encode, _answer(ctypes.string_at(question, size))))
    return ctypes.cast(_last.reply, ctypes.c_void_p).value


oracle = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(_reply)
