"""The element types of arrays."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from .errors import OperatorError


@dataclass(frozen=True)
class DType:
    name: str
    itemsize: int
    #: The type that arithmetic is done in. It holds every value of this one exactly.
    accumulator: str
    #: The lowest finite value, which is the maximum of a window with no data.
    lowest: float

    @property
    def is_integer(self) -> bool:
        return "int" in self.name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float16", 2, "float32", -65504.0),
        DType("bfloat16", 2, "float32", -(2.0 - 2.0**-7) * 2.0**127),
        DType("float32", 4, "float32", float(np.finfo(np.float32).min)),
        DType("float64", 8, "float64", float(np.finfo(np.float64).min)),
        DType("int8", 1, "float32", -(2.0**7)),
        DType("uint8", 1, "float32", 0.0),
        DType("int32", 4, "float64", -(2.0**31)),
    )
}


@lru_cache(maxsize=64)
def dtype_name(spec: Any) -> str:
    """Of a name, a NumPy dtype, or MXNet's one-field record for bfloat16."""
    if isinstance(spec, str):
        return spec
    dtype = np.dtype(spec)
    return "bfloat16" if dtype.names == ("bfloat16",) else str(dtype)


def dtype_of(spec: Any) -> DType:
    """One of the types that kernels compute with."""
    if (name := dtype_name(spec)) not in DTYPES:
        raise OperatorError(f"data has dtype {name}, but must be one of {', '.join(DTYPES)}")
    return DTYPES[name]


def itemsize_of(name: str) -> int:
    """Of any type. Those that no kernel computes with can still be moved."""
    return DTYPES[name].itemsize if name in DTYPES else np.dtype(name).itemsize
