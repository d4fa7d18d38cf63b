"""The reduction that each pass of each pool type runs. Every device has a reducer of each name."""

from __future__ import annotations

from typing import NamedTuple

from mxpool.core.routine import Pass

from .params import PoolingParams


class Reduction(NamedTuple):
    name: str
    #: The power of an lp norm.
    p: int | None = None
    #: Of the argmax, if the pass writes or reads one.
    argmax_dtype: str | None = None

    @property
    def sums(self) -> bool:
        """Whether rounding error grows with the number of terms."""
        return self.name not in ("Max", "ArgMax")

    @property
    def accumulator(self) -> str | None:
        """A type to compute in, if the dtype's own is too narrow, as it is for high powers."""
        return "float64" if self.name == "Lp" and self.p != 2 else None


def reduction_for(params: PoolingParams, pass_: Pass) -> Reduction:
    gradient = "Gradient" if pass_.is_backward else ""
    if params.argmax_dtype:
        if pass_ is Pass.INFER and not params.return_indices:
            return Reduction("Max")
        name = {Pass.BACKWARD: "MaxGradient", Pass.TANGENT: "MaxTangent"}.get(pass_, "ArgMax")
        return Reduction(name, argmax_dtype=params.argmax_dtype)
    if params.pool_type == "avg":
        return Reduction(f"Average{gradient}")
    return Reduction(f"Lp{gradient}", params.power) if params.power else Reduction("Sum")
