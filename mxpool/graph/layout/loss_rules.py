"""The rules for losses, whose outputs are elementwise but whose gradients may not be."""

from __future__ import annotations

from ..ir import Node
from .builder import NodeVisit, Tensor
from .rules import Elementwise, Rule

REGRESSIONS = ["LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput"]


class Regression(Rule):
    """Takes a label of any shape that has as many values, and pairs them up in sequence."""

    flattens = True

    def shares_axes(self, node: Node, slot: int) -> bool:
        return True

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        return visit.as_it_was(
            "pairs values with labels in their original sequence", visit.data.axes
        )


class MakeLoss(Elementwise):
    """What it takes for the batch size is the product of all the lengths but the last."""

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        if visit.node.attrs.get("normalization") == "batch":
            return visit.as_it_was("scales its gradient by the last axis", visit.data.axes)
        return super().rewrite(visit)
