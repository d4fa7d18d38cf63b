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
        return visit.unchanged(
            "pairs values with labels in their original sequence", visit.data.axes
        )


class MakeLoss(Elementwise):
    """Takes the product of all the lengths but the last for the batch size."""

    def rewrite(self, visit: NodeVisit) -> list[Tensor]:
        if visit.node.attrs.get("normalization") == "batch":
            return visit.unchanged("scales its gradient by the last axis", visit.data.axes)
        return super().rewrite(visit)
