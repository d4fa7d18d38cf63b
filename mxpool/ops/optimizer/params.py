"""The parameters of `contrib.UpdateWeights`, and its table of settings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from mxpool.core.parameters import Parameters, count, one_of

#: Each rule is named after the stock operator that it rounds like, and has these states.
STATES = {
    "multi_sgd_update": (),
    "multi_sgd_mom_update": ("mom",),
    "sgd_update": (),
    "nag_mom_update": ("mom",),
    "adam_update": ("mean", "var"),
}


class Settings(NamedTuple):
    """One weight's row of the table. As an input, it can change each step without a new plan."""

    lr: Any
    wd: Any
    rescale_grad: Any
    clip_gradient: Any  # negative for none
    momentum: Any  # Adam's beta1
    beta2: Any
    epsilon: Any


@dataclass(frozen=True)
class UpdateParams(Parameters):
    rule: str | None = one_of(tuple(STATES), "The stock operator whose results to give.")
    num_weights: int = count(0, "How many weights there are.")

    def checked(self) -> UpdateParams:
        if self.rule is None:
            raise self.refuse("rule", f"must be one of {', '.join(STATES)}")
        if self.num_weights < 1:
            raise self.refuse("num_weights", "must be at least 1")
        return self

    @property
    def arrays(self) -> list[list[str]]:
        """For each weight, the names of its gradient, of itself and of its states."""
        kinds = ("grad", "weight", *STATES[str(self.rule)])
        return [[f"{kind}{index}" for kind in kinds] for index in range(self.num_weights)]
