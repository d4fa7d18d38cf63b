"""The parameters of a convolution and of the stages that may follow it, and their shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Layout, Shape, layout_of
from mxpool.core.parameters import Parameters, count, flag, layout_parameter, one_of, sizes
from mxpool.ops.elementwise.params import FLOAT_DTYPES, FormulaParams
from mxpool.ops.norm.params import EpilogueParams

_WEIGHT_LAYOUTS = ("OIW", "OIHW", "OIDHW", "OWI", "OHWI", "ODHWI")
_TUNINGS = ("off", "limited_workspace", "fastest")
#: The most, since each is a step of its own.
_WINOGRAD_GROUPS = 4


def is_winograd_window(axes: Sequence[Shape], transposed: bool, groups: int) -> bool:
    """Given each axis's taps, stride, dilation and pad."""
    if len(axes) != 2 or groups > _WINOGRAD_GROUPS:
        return False
    down, across = axes
    doubles = transposed and down == across == (4, 2, 1, 1)
    return doubles or down[:3] == across[:3] == (3, 1, down[2])


@dataclass(frozen=True)
class ConvolutionParams(Parameters):
    """Stock's parameters, for channels-last data."""

    transposed: ClassVar[bool] = False

    kernel: Shape = sizes("Taps per filter, one entry per spatial axis.")
    stride: Shape = sizes("Distance between outputs. Defaults to 1 on each axis.")
    dilate: Shape = sizes("Distance between taps. Defaults to 1 on each axis.")
    pad: Shape = sizes("Zeros on both sides of each axis. Defaults to none.")
    num_filter: int = count(0, "Output channels.")
    num_group: int = count(1, "Groups that the channels are split into.")
    workspace: int = count(1024, "For cuDNN.")
    no_bias: bool = flag(False, "Take no bias.")
    cudnn_tune: str | None = one_of(_TUNINGS, "For cuDNN.")
    cudnn_off: bool = flag(False, "For cuDNN.")
    layout: Layout | None = layout_parameter()
    weight_layout: str | None = one_of(
        _WEIGHT_LAYOUTS, "OIW, OIHW or OIDHW takes the weight of the channels-first layer."
    )

    def checked(self) -> ConvolutionParams:
        if not 1 <= self.rank <= 3:
            raise self.refuse("kernel", "must have 1, 2 or 3 entries")
        if self.layout != (last := Layout(self.rank, channels_last=True)):
            raise self.refuse("layout", f"must be {last} for kernel={self.kernel}")
        if self.weight_layout and len(self.weight_layout) != self.rank + 2:
            raise self.refuse("weight_layout", f"must have {self.rank + 2} axes, as {last} has")
        for name in ("num_filter", "num_group"):
            if getattr(self, name) < 1:
                raise self.refuse(name, "must be at least 1")
        if self.num_filter % self.num_group:
            raise self.refuse("num_filter", f"must be a multiple of num_group={self.num_group}")
        return replace(
            self,
            kernel=self.per_axis("kernel", least=1),
            stride=self.per_axis("stride", least=1),
            dilate=self.per_axis("dilate", least=1),
            pad=self.per_axis("pad", least=0),
        )

    def per_axis(self, name: str, least: int) -> Shape:
        values: Shape = getattr(self, name) or (least,) * self.rank
        if len(values) != self.rank or min(values) < least:
            raise self.refuse(name, f"must have {self.rank} entries, each at least {least}")
        return values

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @cached_property
    def spans(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilate, strict=True))

    @property
    def has_winograd_window(self) -> bool:
        """Whether Winograd's method may take it, given enough channels and positions."""
        windows = zip(self.kernel, self.stride, self.dilate, self.pad, strict=True)
        return is_winograd_window(list(windows), self.transposed, self.num_group)

    @cached_property
    def weight_order(self) -> Layout:
        """The weight's axis order as a data layout: NCHW for OIHW, and NHWC for OHWI."""
        return Layout(self.rank, channels_last=not (self.weight_layout or "").startswith("OI"))

    def weight_shape(self, data: Shape) -> Shape:
        layout_of(data, self.layout)
        if data[-1] != UNKNOWN and data[-1] % self.num_group:
            raise self.refuse("num_group", f"must divide the {data[-1]} channels of data {data}")
        outer, inner = self.num_filter, data[-1]
        if self.transposed:
            outer, inner = inner, outer
        inner = inner if inner == UNKNOWN else inner // self.num_group
        last = self.weight_order.channels_last
        return (outer, *self.kernel, inner) if last else (outer, inner, *self.kernel)

    def check_channels(self, data: Shape, weight: Shape) -> None:
        """The usual cause of a mismatch is channels-first data, so say that."""
        if len(weight) != len(data):
            return
        taken = weight[0] if self.transposed else weight[self.weight_order.channel_axis]
        channels = taken if self.transposed else taken * self.num_group
        if UNKNOWN in (taken, data[-1]) or data[-1] == channels or channels % self.num_group:
            return
        if weight == self.weight_shape((*data[:-1], channels)):
            hint = f"; it looks like {Layout(self.rank)}, so transpose it" * (data[1] == channels)
            raise OperatorError(
                f"data has shape {data}, but with layout={self.layout} its last axis must be the "
                f"{channels} channels that weight {weight} takes{hint}"
            )

    def data_shape(self, data: Shape, output: Shape) -> Shape:
        """`data`, with the unknown lengths that `output` settles."""
        lengths = (
            self.inputs(axis, outputs) if length == UNKNOWN and outputs != UNKNOWN else length
            for axis, (length, outputs) in enumerate(zip(data[1:-1], output[1:-1], strict=True))
        )
        return (output[0], *lengths, data[-1])

    def output_shape(self, data: Shape) -> Shape:
        lengths = []
        for axis, length in enumerate(layout_of(data, self.layout).spatial(data)):
            lengths.append(UNKNOWN if length == UNKNOWN else self.outputs(axis, length))
            if length != UNKNOWN and min(length, lengths[-1]) < 1:
                raise self.refuse(
                    "kernel", f"with pad={self.pad} that leaves no output for data {data}"
                )
        return (data[0], *lengths, self.num_filter)

    def padding(self, axis: int, length: int) -> int:
        return self.pad[axis]

    def outputs(self, axis: int, length: int) -> int:
        return (length + 2 * self.pad[axis] - self.spans[axis]) // self.stride[axis] + 1

    def inputs(self, axis: int, outputs: int) -> int:
        """The length that gives this many outputs, if only one does."""
        length = outputs + self.spans[axis] - 1 - 2 * self.pad[axis]
        return length if self.stride[axis] == 1 and length > 0 else UNKNOWN


@dataclass(frozen=True)
class DeconvolutionParams(ConvolutionParams):
    transposed: ClassVar[bool] = True

    no_bias: bool = flag(True, "Take no bias.")
    adj: Shape = sizes("Outputs to add at the end of each axis.")
    target_shape: Shape = sizes("The output's spatial shape, which then decides pad and adj.")

    def checked(self) -> DeconvolutionParams:
        params = ConvolutionParams.checked(self)
        assert isinstance(params, DeconvolutionParams)
        if any(self.target_shape):
            return replace(params, target_shape=self.per_axis("target_shape", least=1))
        adj = self.per_axis("adj", least=0)
        if any(extra >= stride for extra, stride in zip(adj, params.stride, strict=True)):
            raise self.refuse("adj", f"must be less than stride={params.stride}")
        return replace(params, adj=adj, target_shape=())

    def _unpadded(self, axis: int, length: int) -> int:
        return self.stride[axis] * (length - 1) + self.spans[axis]

    def padding(self, axis: int, length: int) -> int:
        if not self.target_shape:
            return self.pad[axis]
        excess = self._unpadded(axis, length) - self.target_shape[axis]
        if excess < 0 or excess % 2 >= self.stride[axis]:
            raise self.refuse("target_shape", f"no padding gives that from a length of {length}")
        return (excess + 1) // 2

    def outputs(self, axis: int, length: int) -> int:
        cropped = self._unpadded(axis, length) - 2 * self.padding(axis, length)
        return self.target_shape[axis] if self.target_shape else cropped + self.adj[axis]

    def inputs(self, axis: int, outputs: int) -> int:
        if self.target_shape:
            return UNKNOWN
        travel = outputs - self.adj[axis] + 2 * self.pad[axis] - self.spans[axis]
        return travel // self.stride[axis] + 1 if travel >= 0 else UNKNOWN


@dataclass(frozen=True)
class FusedParams(FormulaParams, EpilogueParams):
    """The stages after a convolution. The formula's x0 is the activation's result."""

    batch_norm: bool = flag(False, "Normalize the convolution's result.")
    weight_dtype: str | None = one_of(
        FLOAT_DTYPES, "Of the weight and the bias, if not the data's."
    )

    def checked(self) -> Any:
        FormulaParams.checked(self)
        return EpilogueParams.checked(self)


@dataclass(frozen=True)
class FusedConvolutionParams(FusedParams, ConvolutionParams):
    def checked(self) -> Any:
        return ConvolutionParams.checked(FusedParams.checked(self))


@dataclass(frozen=True)
class FusedDeconvolutionParams(FusedParams, DeconvolutionParams):
    def checked(self) -> Any:
        return DeconvolutionParams.checked(FusedParams.checked(self))


@dataclass(frozen=True)
class FusedDenseParams(FusedConvolutionParams):
    """A convolution with no spatial axes, of a matrix by a (filter, channel) weight."""

    def checked(self) -> Any:
        if self.num_filter < 1:
            raise self.refuse("num_filter", "must be at least 1")
        for name in ("kernel", "stride", "dilate", "pad", "layout", "weight_layout"):
            if getattr(self, name):
                raise self.refuse(name, "must not be given")
        if self.num_group != 1:
            raise self.refuse("num_group", "must be 1")
        return FusedParams.checked(self)

    def weight_shape(self, data: Shape) -> Shape:
        if len(data) != 2:
            raise OperatorError(f"data has shape {data}, but must have 2 axes")
        return self.num_filter, data[1]

    def check_channels(self, data: Shape, weight: Shape) -> None:
        """There is no layout to blame."""

    def output_shape(self, data: Shape) -> Shape:
        return data[0], self.num_filter
