"""Average pooling by oneDNN, for the window tables that it can express."""

from __future__ import annotations

import math

from mxpool.backends.onednn import library as dnnl
from mxpool.backends.onednn.primitives import Handle, Primitive, attributes, tensor
from mxpool.core.layout import Shape, strides_of
from mxpool.core.routine import Pass, Routine

from .problem import MAX_CHAIN, Problem
from .windows import Windows


class Inexact(Exception):
    """Why oneDNN would not compute a problem as it is defined."""


def _axis(windows: Windows) -> tuple[int, int, int, int, int]:
    """In oneDNN's order: stride, kernel, dilation, padding before and padding after."""
    window = windows.as_sliding()
    if window is None:
        raise Inexact("the windows are not evenly spaced")
    if not windows.in_data()[1].all():
        raise Inexact("a window holds no data")
    if max(window.pad, window.pad_end) >= window.kernel:
        raise Inexact("oneDNN refuses more padding than a window has taps")
    return window.stride, window.kernel, window.dilate - 1, window.pad, window.pad_end


class OneDnnPooling:
    """Raises `Inexact` for a problem that oneDNN must not take."""

    def __init__(self, problem: Problem) -> None:
        if problem.params.pool_type == "max":
            raise Inexact("oneDNN's max drops NaN and clamps -inf")
        if problem.params.pool_type != "avg" or problem.params.divisor:
            raise Inexact("oneDNN has only max and plain averages")
        if problem.dtype.name != "float32":
            raise Inexact("oneDNN keeps the defined precision only in float32")
        self.problem = problem
        self.descriptor = tuple(zip(*map(_axis, problem.windows), strict=True))
        if math.prod(int(each.taps[0]) for each in problem.windows) > MAX_CHAIN:
            raise Inexact(f"oneDNN's float32 sums drift in windows of over {MAX_CHAIN} taps")
        if problem.divides_by(lambda windows: windows.in_data()[1]):
            self.algorithm = dnnl.AVG_EXCLUDE_PADDING
        elif problem.divides_by(lambda windows: windows.taps):
            self.algorithm = dnnl.AVG_INCLUDE_PADDING
        else:
            raise Inexact("oneDNN would count taps that lie past the padding")

    def takes(self, pass_: Pass) -> bool:
        """Where windows overlap, the order of oneDNN's gradient sums follows the thread count."""
        windows = (each.as_sliding() for each in self.problem.windows)
        return pass_ is not Pass.BACKWARD or all(w and w.span <= w.stride for w in windows)

    def run_in(self, routine: Routine, inner: int) -> None:
        x, y = (self._tensor(s, inner) for s in (self.problem.shape, self.problem.output_shape))
        pooling, backward = (self.algorithm, x, y, *self.descriptor), routine.pass_.is_backward
        mode = dnnl.FORWARD_TRAINING if backward else dnnl.FORWARD_INFERENCE
        primitive = Primitive("pooling_forward", dnnl.engine(), mode, *pooling, attributes())
        roles = dnnl.ARG_SRC, dnnl.ARG_DST
        if backward:
            primitive = Primitive(
                "pooling_backward", dnnl.engine(), *pooling, primitive, attributes()
            )
            roles = dnnl.ARG_DIFF_DST, dnnl.ARG_DIFF_SRC
        primitive.run_in(routine, dict(zip(roles, (routine.source, routine.result), strict=True)))

    def _tensor(self, shape: Shape, inner: int) -> Handle:
        """The view ``(outer, spatial..., inner)``, which is channels-first if inner is 1."""
        problem, spatial = self.problem, self.problem.layout.spatial(shape)
        if inner == 1:
            dims = (shape[0], problem.channels, *spatial)
            return tensor(dims, problem.dtype, strides_of(dims))
        outer, *steps, _ = strides_of((problem.outer(inner), *spatial, inner))
        return tensor((problem.outer(inner), inner, *spatial), problem.dtype, (outer, 1, *steps))
