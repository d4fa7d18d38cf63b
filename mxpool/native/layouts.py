"""The functions of operators that have a `layout` which stock's operator lacks."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from mxnet.ndarray import NDArray

Function = Callable[..., Any]


def saved_as_stock(generated: Function) -> Function:
    """For symbols. Stock would refuse a graph that spells out the default."""

    @wraps(generated)
    def call(*args: Any, layout: Any = None, **keywords: Any) -> Any:
        if str(layout) not in ("NCHW", "None"):
            keywords["layout"] = layout
        return generated(*args, **keywords)

    return call


def transposed_on_gpu(generated: Function) -> Function:
    """For arrays, what `graph/lowering.py` does for a graph."""

    @wraps(generated)
    def call(*args: Any, **keywords: Any) -> Any:
        data: Any = args[0] if args else keywords.get("data")
        is_last = keywords.get("layout") == "NHWC" and isinstance(data, NDArray)
        if not is_last or data.ndim != 4 or data.context.device_type != "gpu":
            return generated(*args, **keywords)

        def first(value: Any) -> Any:
            is_map = isinstance(value, NDArray) and value.ndim == 4
            return value.transpose((0, 3, 1, 2)) if is_map else value

        maps = 1 if keywords.get("sample_type") == "bilinear" else len(args)  # then the weight
        out, _ = keywords.pop("out", None), keywords.pop("layout")
        keywords = {name: first(value) for name, value in keywords.items()}
        result = generated(*map(first, args[:maps]), *args[maps:], **keywords)
        result = result.transpose((0, 2, 3, 1))
        return result if out is None else result.copyto(out)

    return call
