"""Window tables to one oneDNN pooling descriptor, whichever builder made them."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..cpu.strategy import MAX_CHAIN
from ..launch import Launch
from ..layout import Shape
from ..plan import Pass, Plan
from ..program import Program, Slot
from ..windows import Windows
from . import library as dnnl


class Inexact(Exception):
    """Why oneDNN would not compute a plan as it is defined."""


class Descriptor(NamedTuple):
    """In the order of oneDNN's arguments, each with an entry per spatial axis."""

    stride: Shape
    kernel: Shape
    dilation: Shape
    before: Shape
    after: Shape


def _axis(windows: Windows) -> tuple[int, int, int, int, int]:
    window = windows.as_sliding()
    if window is None:
        raise Inexact("the windows are not evenly spaced")
    if not windows.in_data()[1].all():
        raise Inexact("a window holds no data")
    if max(window.pad, window.pad_end) >= window.kernel:
        raise Inexact("oneDNN refuses more padding than a window has taps")
    return window.stride, window.kernel, window.dilate - 1, window.pad, window.pad_end


class Lowering:
    """Raises `Inexact` for a plan that oneDNN must not take."""

    def __init__(self, plan: Plan) -> None:
        if plan.params.pool_type == "max":
            raise Inexact("oneDNN's max drops NaN and clamps -inf")
        if plan.params.pool_type != "avg" or plan.params.divisor:
            raise Inexact("oneDNN has only max and plain averages")
        if plan.dtype.name != "float32":
            raise Inexact("oneDNN keeps the defined precision only in float32")
        self.plan = plan
        self.descriptor = Descriptor(*zip(*map(_axis, plan.windows), strict=True))
        if math.prod(self.descriptor.kernel) > MAX_CHAIN:
            raise Inexact(f"oneDNN's float32 sums drift in windows of over {MAX_CHAIN} taps")
        if plan.divides_by(lambda windows: windows.in_data()[1]):
            self.algorithm = dnnl.AVG_EXCLUDE_PADDING
        elif plan.divides_by(lambda windows: windows.taps):
            self.algorithm = dnnl.AVG_INCLUDE_PADDING
        else:
            raise Inexact("oneDNN would count taps that lie past the padding")

    def takes(self, pass_: Pass) -> bool:
        """Where windows overlap, the order of oneDNN's gradient sums follows the thread count."""
        windows = (each.as_sliding() for each in self.plan.windows)
        return pass_ is not Pass.BACKWARD or all(w and w.span <= w.stride for w in windows)

    def launch(self, pass_: Pass, inner: int) -> Launch:
        program = Program(dnnl.function, "oneDNN could not run it; unset MXPOOL_BACKEND")
        engine = dnnl.engine()
        x, y = (self._tensor(program, s, inner) for s in (self.plan.shape, self.plan.output_shape))
        pooling = (self.algorithm, x, y, *self.descriptor)
        backward = pass_ is Pass.BACKWARD
        mode = dnnl.FORWARD_TRAINING if backward else dnnl.FORWARD_INFERENCE
        name = "pooling_{}_primitive_desc_create".format
        desc = program.create("primitive_desc", name("forward"), engine, mode, *pooling, 0)
        if backward:
            desc = program.create("primitive_desc", name("backward"), engine, *pooling, desc, 0)
        primitive = program.create("primitive", "primitive_create", desc)

        # An array of dnnl_exec_arg_t: (role, memory) for the source and the result.
        roles = (dnnl.ARG_DIFF_DST, dnnl.ARG_DIFF_SRC) if backward else (dnnl.ARG_SRC, dnnl.ARG_DST)
        arguments = program.slots(roles[0], 0, roles[1], 0)
        source, result = (y, x) if backward else (x, y)
        program.create("memory", "memory_create", source, engine, program.source, into=arguments[1])
        program.create("memory", "memory_create", result, engine, program.result, into=arguments[3])
        stream = program.create("stream", "stream_create", engine, dnnl.IN_ORDER)
        program.call("primitive_execute", primitive, stream, 2, arguments[0].address)
        program.call("stream_wait", stream)
        return program.launch()

    def _tensor(self, program: Program, shape: Shape, inner: int) -> Slot:
        """The view ``(outer, spatial..., inner)``, which is channels-first if inner is 1."""
        spatial = self.plan.layout.spatial(shape)
        strides = [math.prod(spatial[axis:]) * inner for axis in range(len(spatial) + 1)]
        if inner == 1:
            batch, channels, channel_stride = shape[0], self.plan.channels, strides[0]
            strides[0] *= channels
        else:
            batch, channels, channel_stride = self.plan.outer(inner), inner, 1
        strides.insert(1, channel_stride)
        dims = (batch, channels, *spatial)
        return program.create(
            "memory_desc", "memory_desc_create_with_strides", len(dims), dims, dnnl.F32, strides
        )
