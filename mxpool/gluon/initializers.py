"""Gives a channels-last weight the filters that the channels-first layer would get."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import mxnet as mx
import numpy as np

from mxpool.graph.ir import Graph
from mxpool.graph.layout.builder import is_inserted
from mxpool.graph.layout.channel_rules import ConvolutionRule
from mxpool.graph.layout.table import rule_for


def channels_last_weights(symbol: Any) -> set[str]:
    """The variables that hold a convolution's or a deconvolution's filters, channels last."""
    names = set()
    for node in (each for outer in Graph.of(symbol).nodes for each in (outer, *outer.nested())):
        if isinstance(rule_for(node), ConvolutionRule):
            is_last, weight = node.is_channels_last("weight"), node.inputs[1].node
            if is_inserted(weight):  # by `to_channels_first`
                is_last, weight = not is_last, weight.inputs[0].node
            while weight.op in ("amp_cast", "Cast"):
                weight = weight.inputs[0].node
            if is_last and weight.is_variable:
                names.add(weight.name)
    return names


class ChannelsLast(mx.init.Initializer):
    """Runs an initializer on the channels-first form of the weights that have these names."""

    def __init__(self, initializer: Any, names: Collection[str]) -> None:
        super().__init__()
        self.initializer, self.names = initializer, names

    def __call__(self, name: str, weight: Any) -> None:
        if name not in self.names or np.shape(_given(self.initializer, name)) == weight.shape:
            self.initializer(name, weight)
            return
        rank = weight.ndim
        filters = weight.transpose((0, rank - 1, *range(1, rank - 1)))
        try:
            self.initializer(name, filters)
        except (ValueError, AssertionError, mx.MXNetError):
            # A user's initializer may hold values of the weight's own shape, as a Constant may.
            self.initializer(name, weight)
        else:
            weight[:] = filters.transpose((0, *range(2, rank), 1))


def _given(initializer: Any, name: str) -> Any:
    """The values that one of MXNet's initializers holds for a parameter, if any."""
    if isinstance(initializer, mx.init.Mixed):
        matching = (each for pattern, each in initializer.map if pattern.match(name))
        return _given(next(matching, None), name)
    if isinstance(initializer, mx.init.Load):
        return initializer.param.get(name, _given(initializer.default_init, name))
    own = getattr(name, "attrs", {}).get("__init__")
    if own and isinstance(initializer, mx.init.Initializer):
        initializer = mx.init.create(own)
    return initializer.value if isinstance(initializer, mx.init.Constant) else None
