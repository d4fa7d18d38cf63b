"""Pooling in `mx.onnx.export_model`.

ONNX's pooling operators are used where their definition is mxpool's. They lack windows with no
data, uneven windows and most divisors, so anything else is gathered axis by axis from the tables.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph

from mxpool.core.dtypes import dtype_of
from mxpool.core.layout import UNKNOWN, Layout, layout_of
from mxpool.core.parameters import visible
from mxpool.ops.pooling.operators import MaxUnpool, Pooling
from mxpool.ops.pooling.params import PoolingParams
from mxpool.ops.pooling.problem import Problem
from mxpool.ops.pooling.windows import Sliding
from mxpool.ops.registry import OPERATORS

from . import onnx_maps
from .ir import Graph
from .layout.rewrite import channels_first_inside
from .onnx_nodes import Writer

_NEEDS_SHAPE = "it needs the input's spatial shape, which is dynamic"


class _Export:
    def __init__(self, writer: Writer, params: PoolingParams) -> None:
        self.writer, self.params = writer, params
        shape = writer.input_shape()
        self.layout = layout_of(shape, params.layout) if shape else params.layout
        if self.layout is None and params.kernel:
            self.layout = Layout(len(params.kernel))
        self.problem = None
        if shape and self.layout and UNKNOWN not in self.layout.spatial(shape):
            self.problem = Problem(params, tuple(map(abs, shape)), dtype_of(writer.dtype))
        self.is_global = params.global_pool or set(params.output_size) == {1}
        self.windows = self._native_windows()

    def write(self) -> list[np.dtype]:
        writer, params, x = self.writer, self.params, self.writer.inputs[0]
        if params.return_indices:
            self._write_with_indices(x)
            return [writer.dtype, np.dtype(np.int32)]
        if params.pool_type == "max":
            writer.publish(self._max(x))
        elif writer.dtype.kind != "f":
            raise writer.refuse(f"it has no average of {writer.dtype}")
        elif writer.dtype == np.float16:
            writer.publish(
                writer.cast(self._summed(writer.cast(x, np.float32), np.float32), np.float16)
            )
        else:
            writer.publish(self._summed(x, writer.dtype.type))
        return [writer.dtype]

    def _native_windows(self) -> list[Sliding] | None:
        """The same windows as `valid` ones with explicit pads, if ONNX's operators take them."""
        if self.problem:
            if self.writer.dtype not in (np.float16, np.float32):  # what runtimes implement
                return None
            windows = [each.as_sliding() for each in self.problem.windows]
        elif self.params.kernel:
            windows = [
                _for_any_length(each) for each in self.params.builders(len(self.params.kernel))
            ]
        else:
            return None
        fit = [w for w in windows if w and max(w.pad, w.pad_end) < w.kernel]
        # Only MaxPool has dilations at every opset, and they can step over all of the data.
        dilates = self.problem is not None and self.params.pool_type == "max"
        if (
            dilates
            and self.problem
            and not all(each.in_data()[1].all() for each in self.problem.windows)
        ):
            return None
        same = len(fit) == len(windows) and (dilates or all(w.dilate == 1 for w in fit))
        return fit if same else None

    def _native(self, op: str, x: str, windows: list[Sliding], **attributes: Any) -> Any:
        """One ONNX pooling node, which is always channels-first."""
        rank, last = len(windows), self.layout is not None and self.layout.channels_last
        if last:
            x = self.writer.add("Transpose", x, perm=[0, rank + 1, *range(1, rank + 1)])
        if any(w.dilate > 1 for w in windows):
            attributes["dilations"] = [w.dilate for w in windows]
        y = self.writer.add(
            op,
            x,
            kernel_shape=[w.kernel for w in windows],
            strides=[w.stride for w in windows],
            pads=[w.pad for w in windows] + [w.pad_end for w in windows],
            **attributes,
        )

        def back(tensor: str) -> Any:
            return (
                self.writer.add("Transpose", tensor, perm=[0, *range(2, rank + 2), 1])
                if last
                else tensor
            )

        return back(y) if isinstance(y, str) else [back(each) for each in y]

    def _global(self, x: str, reduce: str, native: str = "") -> str:
        channels_last = self.layout is not None and self.layout.channels_last
        if native and not channels_last and self.writer.dtype in (np.float16, np.float32):
            return str(self.writer.add(native, x))
        if self.layout is None:
            raise self.writer.refuse("the input's rank is unknown; give the node a layout")
        return self.writer.reduce(reduce, x, self.layout.spatial_axes, keep=True)

    def _gathered(self, x: str, reduce: str, nothing: np.generic) -> str:
        """Per axis: append `nothing`, gather each window's taps into a new axis, and reduce it."""
        if self.problem is None:
            raise self.writer.refuse(_NEEDS_SHAPE)
        ndim = len(self.problem.shape)
        for axis, windows in zip(
            self.problem.layout.spatial_axes, self.problem.windows, strict=True
        ):
            first, count = (table[:, None] for table in windows.in_data())
            tap = np.arange(max(count.max(), 1))
            if reduce == "ReduceMax":  # repeat the last tap, since `nothing` would beat -inf
                tap = np.minimum(tap, np.maximum(count - 1, 0))
            index = np.where(tap < count, first + tap * windows.step, windows.length)
            if (index == windows.length).any():
                x = self.writer.add(
                    "Pad", x, np.eye(2 * ndim, dtype=np.int64)[ndim + axis], nothing
                )
            taps = self.writer.add("Gather", x, index, axis=axis)
            x = self.writer.reduce(reduce, taps, [axis + 1], keep=False)
        return x

    def _max(self, x: str) -> str:
        if self.is_global:
            return self._global(x, "ReduceMax", "GlobalMaxPool")
        if self.windows:
            return str(self._native("MaxPool", x, self.windows))
        dtype = self.writer.dtype
        return self._gathered(x, "ReduceMax", dtype.type(dtype_of(dtype).lowest))

    def _write_with_indices(self, x: str) -> None:
        if self.problem is None or self.windows is None:
            raise self.writer.refuse("return_indices needs evenly spaced windows on a known shape")
        y, flat = self._native("MaxPool", x, self.windows, outputs=2)
        plane = np.int64(math.prod(self.problem.layout.spatial(self.problem.shape)))
        indices = self.writer.cast(self.writer.add("Mod", flat, plane), np.int32)
        for tensor, suffix in ((y, ""), (indices, "1"), (indices, "_indices")):
            self.writer.publish(tensor, suffix)

    def _sum(self, x: str, number: type[np.floating]) -> Any:
        if self.is_global:
            return self._global(x, "ReduceSum")
        if not self.windows:
            return self._gathered(x, "ReduceSum", number(0))
        mean = self._native("AveragePool", x, self.windows, count_include_pad=1)
        return self.writer.add("Mul", mean, number(math.prod(w.kernel for w in self.windows)))

    def _summed(self, x: str, number: type[np.floating]) -> Any:
        add, params = self.writer.add, self.params
        if p := params.power:  # ONNX's LpPool takes absolute values
            total = self._sum(add("Pow", x, number(p)), number)
            return add("Mul", add("Sign", total), add("Pow", add("Abs", total), number(1 / p)))
        if params.pool_type != "avg":
            return self._sum(x, number)
        if params.divisor:
            return add("Div", self._sum(x, number), number(params.divisor))
        if self.is_global:
            return self._global(x, "ReduceMean", "GlobalAveragePool")
        if self.windows and (include := self._counts_padding()) is not None:
            return self._native("AveragePool", x, self.windows, count_include_pad=int(include))
        if self.problem is None:
            return self._average_of_padded(x)
        divisors = np.ix_(*map(self.problem.divisors, self.problem.windows))
        shape = self.problem.layout.with_spatial(
            (1,) * len(self.problem.shape), [d.size for d in divisors]
        )
        return add(
            "Div", self._sum(x, number), np.reshape(math.prod(divisors), shape).astype(number)
        )

    def _counts_padding(self) -> bool | None:
        """ONNX's count_include_pad, if either value gives the right divisors."""
        params = self.params
        if self.problem:
            if self.problem.divides_by(lambda windows: windows.in_data()[1]):
                return False
            return self.problem.divides_by(lambda windows: windows.taps) or None
        centred = params.pooling_convention in ("same_upper", "same_lower")
        if not params.count_include_pad or not (centred or any(params.pad + params.pad_end)):
            return False
        return centred or tuple(w.pad_end for w in self.windows or ()) == params.pad_end or None

    def _average_of_padded(self, x: str) -> Any:
        """Make the padding data, so that it counts and what lies past it does not."""
        if self.windows is None or self.layout is None:
            raise self.writer.refuse(_NEEDS_SHAPE)
        zeros, params = (0,) * (self.layout.rank + 2), self.params
        pads = [self.layout.with_spatial(zeros, side) for side in (params.pad, params.pad_end)]
        beyond = [
            replace(w, pad=0, pad_end=max(w.pad_end - end, 0))
            for w, end in zip(self.windows, params.pad_end, strict=True)
        ]
        x = self.writer.add("Pad", x, np.concatenate(pads, dtype=np.int64))
        return self._native("AveragePool", x, beyond, count_include_pad=0)


def _for_any_length(window: Any) -> Sliding | None:
    """The `valid` window that is the same as `window` on an axis of any length."""
    # Everything repeats with the stride, so one period of lengths stands for all of them.
    tables = [window.windows(window.span + extra) for extra in range(window.stride)]
    pad = -int(tables[0].origin[0])
    # The least padding that leaves room for every last window must not make room for one more.
    needed = (int(table.origin[-1]) + window.span - table.length for table in tables)
    valid = Sliding(window.kernel, window.stride, pad, max(0, *needed), window.dilate)
    same = (np.array_equal(valid.windows(t.length).origin, t.origin) for t in tables)
    return valid if all(same) else None


def _convert(node: dict[str, Any], **context: Any) -> tuple[list[Any], list[np.dtype]]:
    writer, operator = Writer(node, context), OPERATORS[node["op"]]
    if not isinstance(operator, Pooling):
        raise writer.refuse("its MaxUnpool numbers positions across planes, and has no index -1")
    params = operator.params.parse(visible(node.get("attrs", {})))
    dtypes = _Export(writer, operator.pooling(params)).write()
    return writer.nodes, dtypes


def register_converters() -> None:
    poolings = (name for name, each in OPERATORS.items() if isinstance(each, Pooling | MaxUnpool))
    converters = dict.fromkeys(poolings, _convert) | onnx_maps.CONVERTERS
    for opset in (
        12,
        13,
    ):  # where stock has its own; the exporter falls back to them from later ones
        MXNetGraph.registry_.setdefault(opset, {}).update(converters)


def create_onnx_graph_proto(stock: Callable[..., Any]) -> Callable[..., Any]:
    def create(self: Any, sym: Any, *args: Any, **kwargs: Any) -> Any:
        if any(node.fallback_layout for node in Graph.of(sym).nodes):
            sym = channels_first_inside(sym)
        return stock(self, sym, *args, **kwargs)

    return create
