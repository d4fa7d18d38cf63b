"""Every operator of mxpool's, by its name in MXNet."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mxpool.core.operator import Operator

from .convolution.operators import (
    Convolution,
    Deconvolution,
    FusedConvolution,
    FusedDeconvolution,
    FusedDense,
)
from .elementwise.operators import Fork, FusedElementwise
from .movement.borders import Crop, Pad
from .movement.operators import (
    ConcatChannels,
    DepthToSpace,
    MoveChannels,
    SpaceToDepth,
    SplitChannels,
)
from .norm.forms import LRN, GroupNorm, ImageNormalize, InstanceNorm, L2Normalization
from .norm.operators import FusedBatchNorm, FusedSoftmax
from .optimizer.operators import UpdateWeights
from .pooling.operators import AdaptiveAvgPooling2D, MaxUnpool, Pooling
from .regions.operators import PSROIPooling, ROIAlign, ROIPooling
from .resize.operators import BilinearResize2D, UpSampling
from .subgraph.operators import FusedSubgraph

_ALL: tuple[Operator[Any], ...] = (
    UpdateWeights(),
    *(Pooling(), AdaptiveAvgPooling2D(), MaxUnpool()),
    *(ROIPooling(), ROIAlign(), PSROIPooling(), BilinearResize2D(), UpSampling()),
    *(Convolution(), Deconvolution(), FusedConvolution(), FusedDeconvolution(), FusedDense()),
    *(FusedBatchNorm(), FusedSoftmax(), FusedElementwise(), Fork()),
    *(ConcatChannels(), SplitChannels(), MoveChannels()),
    *(Pad(), Crop(), DepthToSpace(), SpaceToDepth()),
    *(InstanceNorm(), GroupNorm(), L2Normalization(), LRN(), ImageNormalize()),
)
OPERATORS = {operator.name: operator for operator in _ALL}
OPERATORS[FusedSubgraph.name] = FusedSubgraph(OPERATORS)


def operator_for(name: str, attributes: Mapping[str, str]) -> Operator[Any] | None:
    """The operator that runs a graph's node, unless stock's does."""
    operator = OPERATORS.get(name)
    if operator and operator.only_where:
        key, *values = operator.only_where
        return operator if attributes.get(key) in values else None
    return operator
