"""The passes that fit a graph to its device and dtypes, just before MXNet compiles it.

A graph that is saved or handed to the user is never fused, so it is the same for any device. What
runs is made from it here, with the same variables and outputs, and is never saved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import mxnet as mx

from . import (
    acceleration,
    fusion,
    lowering,
    mismatches,
    partition,
    precision,
    shrinking,
    substitutions,
)
from .context import Context
from .errors import cause_of
from .ir import Graph, Node, Ref


class GraphPass(NamedTuple):
    #: Returns the graph itself if it changes nothing.
    run: Callable[[Graph, Context], Graph]
    #: False if it would change nothing in any context, which spares the graph shape inference.
    applies: Callable[[Graph], bool]


def _declare_passes(graph: Graph, context: Context) -> Graph:
    """Spares each new size the plans of a gradient that will not be asked for."""
    mask = sum(1 << each for each in context.forward_passes)

    def declared(node: Node, inputs: list[Ref]) -> Node | None:
        return node.replace(inputs, __passes__=mask) if mask and node.operator else None

    return graph.rebuilt(declared)


PASSES = (
    GraphPass(mismatches.restore_flat_labels, mismatches.transposes_labels),
    GraphPass(substitutions.substitute, substitutions.may_substitute),
    GraphPass(precision.replace_amp_casts, fusion.may_fuse),
    GraphPass(lowering.fall_back, lowering.may_fall_back),
    GraphPass(lowering.unfold_batch_norms, lowering.folds_batch),
    GraphPass(shrinking.average_first, fusion.may_fuse),
    GraphPass(fusion.fuse, fusion.may_fuse),
    GraphPass(shrinking.stride_early, fusion.may_fuse),
    GraphPass(precision.lower_precision, fusion.may_fuse),
    GraphPass(fusion.inline_formulas, fusion.may_fuse),
    GraphPass(partition.partition, fusion.may_fuse),
    GraphPass(_declare_passes, fusion.may_fuse),
)


def needs_fitting(graph: Graph) -> bool:
    return any(each.applies(graph) for each in PASSES)


def fit(graph: Graph, context: Context) -> Graph:
    fitted = acceleration.accelerate(graph, context) if context.accelerate else graph
    accelerated = fitted is not graph
    try:
        for run in [each.run for each in PASSES if each.applies(fitted)]:
            fitted = run(fitted, context)
    except mx.MXNetError as error:
        if accelerated:
            acceleration.record(graph, False, f"it cannot be fused: {cause_of(error)}")
        return graph  # so that the error, when it runs, names the user's own nodes
    context.accelerated = accelerated
    if context.notes:
        acceleration.record(graph, True, "; ".join(context.notes))
    return fitted
