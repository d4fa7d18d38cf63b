"""The table of fusions. `fusion` applies it, and gives each node to the first row that takes it.

A fused node is a chain of stages, such as ``activation(norm(convolution(x)) + residual)``. A row
with `starts` begins a chain, and a row with `after` adds a stage to one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple

from mxpool.core import parsing
from mxpool.core.operator import MOST_OUTPUTS
from mxpool.ops.convolution.operators import (
    Convolution,
    Deconvolution,
    FusedConvolution,
    FusedDeconvolution,
    FusedDense,
)
from mxpool.ops.movement.operators import ConcatChannels, MoveChannels, SplitChannels
from mxpool.ops.norm.operators import FusedBatchNorm

from .context import TensorType
from .ir import Node


class Candidate(NamedTuple):
    """A node, as a pattern's predicate sees it. The predicate may read any shape."""

    node: Node
    inputs: list[TensorType]
    output: TensorType
    #: Whether it depends on a variable whose shape was given. If not, its readers may set its type.
    anchored: bool

    def number(self, attribute: str) -> float:
        return float(self.node.attrs.get(attribute, 0))

    def is_last_axis(self, attribute: str, least_rank: int = 3) -> bool:
        rank = self.output.rank
        return rank >= least_rank and self.node.get(attribute, parsing.integer, 1) in (-1, rank - 1)


@dataclass(frozen=True)
class Pattern:
    stage: str
    #: It takes a node of one of these operators, if the predicate holds.
    ops: tuple[str, ...]
    when: Callable[[Candidate], bool] = lambda _: True
    #: The fused operator whose chain it begins, in the dtypes that this operator has kernels for.
    starts: str = ""
    #: Whether the node is replaced even if no stage follows.
    alone: bool = True
    #: The stages that it may follow directly, when nothing else reads their result.
    after: tuple[str, ...] = ()
    #: The inputs that this result may be. The other inputs are appended to the fused node's.
    slots: tuple[int, ...] = (0,)
    #: The node's attributes that the fused node keeps, and those that it gains.
    keeps: tuple[str, ...] = ()
    sets: Mapping[str, object] | None = None


def _normalizes_channels(c: Candidate, least_rank: int = 3) -> bool:
    return c.is_last_axis("axis", least_rank) and not c.node.flag("output_mean_var")


def _is_leaky(c: Candidate) -> bool:
    return c.node.attrs.get("act_type", "leaky") == "leaky" and c.number("slope") >= 0


def _joins_channels(c: Candidate) -> bool:
    return c.is_last_axis("dim") and c.output.dtype in FusedConvolution.cpu_dtypes


def _splits_channels(c: Candidate) -> bool:
    is_plain = 1 < c.number("num_outputs") <= MOST_OUTPUTS and not c.node.flag("squeeze_axis")
    return (
        c.anchored
        and is_plain
        and c.is_last_axis("axis")
        and c.output.dtype in FusedConvolution.cpu_dtypes
    )


def _is_plain_transpose(c: Candidate) -> bool:
    """Only stock's transpose infers its input's rank and dtype from its output's."""
    axes = c.node.integers("axes")
    return c.anchored and len(axes) >= 3 and sorted(axes) == list(range(len(axes)))


def _activation(
    ops: str, when: Callable[[Candidate], bool], keeps: tuple[str, ...] = (), **sets: object
) -> Pattern:
    after = ("convolution", "norm", "residual")
    return Pattern("activation", tuple(ops.split()), when, after=after, keeps=keeps, sets=sets)


#: The fused operator that can stand for each of these.
FUSED_CONVOLUTIONS = {
    **dict.fromkeys((Convolution.name, FusedConvolution.name), FusedConvolution.name),
    **dict.fromkeys((Deconvolution.name, FusedDeconvolution.name), FusedDeconvolution.name),
    FusedDense.name: FusedDense.name,
}


def _convolution(plain: type[Convolution]) -> Pattern:
    return Pattern(
        "convolution",
        (plain.name,),
        lambda c: c.node.operator is not None,
        starts=FUSED_CONVOLUTIONS[plain.name],
        alone=False,
        keeps=tuple(field.name for field in fields(plain.params)),
    )


_NORM = ("eps", "momentum", "fix_gamma", "use_global_stats")

PATTERNS = (
    _convolution(Convolution),
    _convolution(Deconvolution),
    _convolution(FusedDense),
    Pattern(
        "norm",
        ("BatchNorm",),
        partial(_normalizes_channels, least_rank=2),
        after=("convolution",),
        keeps=_NORM,
        sets={"batch_norm": True},
    ),
    Pattern("norm", ("BatchNorm",), _normalizes_channels, starts=FusedBatchNorm.name, keeps=_NORM),
    Pattern(
        "residual",
        ("elemwise_add",),
        after=("convolution", "norm"),
        slots=(0, 1),
        sets={"add_residual": True},
    ),
    _activation("relu _npx_relu", lambda _: True, act_type="relu", propagate_nan=True),
    _activation("Activation", lambda c: c.node.attrs["act_type"] == "relu", act_type="relu"),
    _activation(
        "clip", lambda c: c.number("a_min") < c.number("a_max"), ("a_min", "a_max"), act_type="clip"
    ),
    _activation("LeakyReLU", _is_leaky, ("slope",), act_type="leaky"),
    Pattern(
        "concat", ("Concat",), _joins_channels, starts=ConcatChannels.name, keeps=("num_args",)
    ),
    Pattern(
        "split",
        ("SliceChannel",),
        _splits_channels,
        starts=SplitChannels.name,
        keeps=("num_outputs",),
    ),
    Pattern("move", ("transpose",), _is_plain_transpose, starts=MoveChannels.name, keeps=("axes",)),
)
