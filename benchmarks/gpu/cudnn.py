"""cuDNN's pooling, through the C API of the library that PyTorch has loaded."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

import torch
from case import Unsupported

from mxpool.ops.pooling.problem import Problem

_DTYPES = {torch.float32: 0, torch.float16: 2}
_MAX, _AVERAGE_WITH_PADDING, _AVERAGE = 0, 1, 2
_PROPAGATE_NAN = 1
_ONE, _ZERO = (ctypes.byref(ctypes.c_float(each)) for each in (1, 0))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcudnn.so.{torch.backends.cudnn.version() // 10000}")


def _call(name: str, *arguments: object) -> None:
    if _library()[f"cudnn{name}"](*arguments):
        raise Unsupported


def _create(kind: str) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call(f"Create{kind}", ctypes.byref(handle))
    return handle


@cache
def _handle() -> ctypes.c_void_p:
    return _create("")


def _ints(values: Sequence[int]) -> ctypes.Array[ctypes.c_int]:
    return (ctypes.c_int * len(values))(*values)


def _tensor(tensor: torch.Tensor) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
    descriptor = _create("TensorDescriptor")
    sizes = (tensor.ndim, _ints(tensor.shape), _ints(tensor.stride()))
    _call("SetTensorNdDescriptor", descriptor, _DTYPES[tensor.dtype], *sizes)
    return descriptor, ctypes.c_void_p(tensor.data_ptr())


def passes(problem: Problem, x: torch.Tensor, dy: torch.Tensor) -> list[Callable[[], torch.Tensor]]:
    """Inference, the forward pass of training, which is the same, and the backward pass."""
    windows, params = [each.as_sliding() for each in problem.windows], problem.params
    if not all(windows):
        raise Unsupported
    average = _AVERAGE_WITH_PADDING if params.count_include_pad else _AVERAGE
    mode = _MAX if params.pool_type == "max" else average
    pooling = _create("PoolingDescriptor")
    sizes = (_ints([getattr(w, name) for w in windows]) for name in ("kernel", "pad", "stride"))
    _call("SetPoolingNdDescriptor", pooling, mode, _PROPAGATE_NAN, len(windows), *sizes)
    y, dx = torch.empty_like(dy), torch.empty_like(x)
    at_x, at_y, at_dy, at_dx = map(_tensor, (x, y, dy, dx))

    def forward() -> torch.Tensor:
        _call("PoolingForward", _handle(), pooling, _ONE, *at_x, _ZERO, *at_y)
        return y

    def backward() -> torch.Tensor:
        _call("PoolingBackward", _handle(), pooling, _ONE, *at_y, *at_dy, *at_x, _ZERO, *at_dx)
        return dx

    return [forward, forward, backward]
