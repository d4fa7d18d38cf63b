"""The rules for losses, whose outputs are elementwise but whose gradients may not be."""

from __future__ import annotations

from ..ir import Node
from .rules import Elementwise, Rule
from .site import Site, Tensor

REGRESSIONS = ["LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput"]


class Regression(Rule):
    """Takes a label of any shape that has as many values, and pairs them up in sequence."""

    flattens = True

    def shares_axes(self, node: Node, slot: int) -> bool:
        return True

    def rewrite(self, site: Site) -> list[Tensor]:
        return site.as_it_was("pairs values with labels in their original sequence", site.data.axes)


class MakeLoss(Elementwise):
    """What it takes for the batch size is the product of all the lengths but the last."""

    def rewrite(self, site: Site) -> list[Tensor]:
        if site.node.attrs.get("normalization") == "batch":
            return site.as_it_was("scales its gradient by the last axis", site.data.axes)
        return super().rewrite(site)
