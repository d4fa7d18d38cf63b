"""Answers the bridge's questions. `bridge/answers.h` reads what is written here.

MXNet asks on the thread that called it, never on one that runs kernels.
"""

from __future__ import annotations

import ctypes
import struct
import threading
import traceback
from collections.abc import Iterator

from ..ops import spelling
from ..ops.dtypes import dtype_of
from ..ops.errors import PoolingError
from ..ops.layout import Shape
from ..ops.params import UNKNOWN, Params
from ..ops.plan import Pass, Plan
from . import loader, stock
from .operators import OPERATORS, POOLING, Attributes, Operator

Reply = Iterator[int | str | bytes]

#: By MXNet's type flag.
_DTYPES = (
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
    *("int16", "uint16", "uint32", "uint64", "bfloat16"),
)
_X, _Y, _ARGMAX = 1, 2, 4
#: The channel blocks of oneDNN's formats on AVX-512, and on AVX2 and SSE.
_BLOCKS = (16, 8)


def _describe(operator: Operator, attributes: Attributes, _: str) -> Reply:
    params = operator.parse(attributes)
    second = "indices" if params.return_indices else "workspace"
    outputs = ["output", second] if params.argmax_dtype else ["output"]
    yield len(outputs)
    yield from outputs
    yield 1 + params.return_indices
    yield _DTYPES.index(params.argmax_dtype or "int32")
    needed = _ARGMAX if params.argmax_dtype else _X | _Y if params.power else 0
    # A gradient is built before its device is known, and stock's GPU code wants x and y.
    for_stock = _X | _Y if operator is POOLING and loader.wheel() != "mxnet" else 0
    yield needed | for_stock
    yield needed
    kernel_rank = len(spelling.entries(attributes.get("kernel", "()")))
    yield stock.can_quantize(params, set(attributes), kernel_rank)
    yield not params.power
    stand_in = operator.stand_in(params)
    yield len(stand_in)
    for name, value in stand_in.items():
        yield from (name, str(value))


def _output_shape(operator: Operator, attributes: Attributes, context: str) -> Reply:
    (shape,) = _shapes(context)
    operator.check_shape(shape)
    result = operator.parse(attributes).output_shape(shape)
    yield len(result)
    yield from result


def _plan(operator: Operator, attributes: Attributes, context: str) -> Reply:
    from ..ops.backends import Choice  # Numba takes a while to import, so not before it is needed

    shapes, dtypes, device, mode, _ = context.split(";", 4)
    params = operator.parse(attributes)
    # Outside NumPy mode, MXNet reports an empty axis as unknown.
    shape = tuple(0 if length == UNKNOWN else length for length in _shapes(shapes)[0])
    plan = Plan(params, shape, dtype_of(_DTYPES[int(dtypes.split()[0])]))
    if device == "gpu":
        stock.check_runs_on_gpu(plan, stock.new_feature(params) if operator is POOLING else None)
    launches = []
    if device == "cpu" and not plan.is_empty:
        choice = Choice(plan)
        for pass_ in _passes(params, mode == "train" and not plan.dtype.is_integer):
            for inner in (0, *_onednn_formats(plan)):
                for launch in choice.launches(pass_, inner or plan.layout.inner(shape)):
                    launches.append((pass_, inner, launch))
    yield "oneDNN could not run it; unset MXPOOL_BACKEND"
    yield len(launches)
    for pass_, inner, launch in launches:
        yield from (pass_, inner, launch.can_add, launch.max_threads, launch.entry, launch.job)


def _passes(params: Params, training: bool) -> list[Pass]:
    if not training:
        return [Pass.INFER]
    skipped = {Pass.TRAIN: not params.argmax_dtype, Pass.TANGENT: params.power}
    return [pass_ for pass_ in Pass if not skipped.get(pass_)]


def _onednn_formats(plan: Plan) -> set[int]:
    """The `inner` of each format that a convolution may hand this data over in."""
    if plan.layout.channels_last or plan.params.return_indices:
        return set()
    if plan.dtype.name not in ("float32", "bfloat16"):
        return set()
    return {plan.channels, *(block for block in _BLOCKS if plan.channels % block == 0)}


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
    # Attributes such as __lr_mult__ belong to MXNet.
    attributes = {
        key: value
        for key, value in zip(pairs[::2], pairs[1::2], strict=True)
        if not (key.startswith("__") and key.endswith("__"))
    }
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


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
def oracle(question: int, size: int) -> int | None:
    _last.reply = b"".join(map(_encode, _answer(ctypes.string_at(question, size))))
    return ctypes.cast(_last.reply, ctypes.c_void_p).value
