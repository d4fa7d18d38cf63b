"""`contrib.FusedSubgraph`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mxpool.core.operator import Operator, Plan, Shapes, Signature
from mxpool.core.parameters import Parameters, parameter

from .body import Body
from .views import VIEWS


@dataclass(frozen=True)
class SubgraphParams(Parameters):
    body: str = parameter("", str, "string", "Its nodes, as mxpool writes them.")


class FusedSubgraph(Operator[SubgraphParams]):
    name = "_contrib_FusedSubgraph"
    doc = "Runs several nodes of a compiled graph as one (mxpool). It is not for direct use."
    params = SubgraphParams
    inputs = {"data[]": "The inputs of its nodes."}
    keeps_rank = False

    def __init__(self, operators: Mapping[str, Operator[Any]]) -> None:
        """`operators` are those that it may hold, by name, besides the views."""
        self._read = lru_cache(maxsize=1024)(lambda text: Body.of(text, {**operators, **VIEWS}))

    def _body(self, params: SubgraphParams) -> tuple[Body, dict[str, int]]:
        """And the tensor that each of this node's arrays is."""
        try:
            body: Body = self._read(params.body)
        except (ValueError, TypeError, LookupError):
            raise params.refuse("body", "must be what mxpool writes") from None
        inputs = {f"input{number}": number for number in range(body.inputs)}
        return body, inputs | {f"output{n}": tensor for n, tensor in enumerate(body.outputs)}

    def signature(self, params: SubgraphParams) -> Signature:
        body, tensors = self._body(params)
        names = tuple(tensors)
        return Signature(
            names[: body.inputs],
            names[body.inputs :],
            dtypes={name: body.dtypes[tensor] for name, tensor in tensors.items()},
            auxiliary=tuple(names[tensor] for tensor in body.auxiliary),
        )

    def shapes(self, params: SubgraphParams, known: Shapes) -> Shapes:
        body, tensors = self._body(params)
        found = body.shapes({tensors[name]: shape for name, shape in known.items()})
        return {name: found[tensor] for name, tensor in tensors.items() if tensor in found}

    def plan(self, params: SubgraphParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import SubgraphPlan

        body, tensors = self._body(params)
        return SubgraphPlan(body, {tensors[name]: shape for name, shape in shapes.items()})
