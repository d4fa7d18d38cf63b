"""`contrib.UpdateWeights`."""

from __future__ import annotations

from mxpool.core.errors import OperatorError
from mxpool.core.layout import Shape, filled_in
from mxpool.core.operator import Operator, Plan, Shapes, Signature

from .params import Settings, UpdateParams


class UpdateWeights(Operator[UpdateParams]):
    name = "_contrib_UpdateWeights"
    doc = """Updates weights and their optimizer's states in place (mxpool).

    The output is a zero, which is ready when they are."""
    params = UpdateParams
    inputs = {
        "data[]": f"A table with a row per weight, of {', '.join(Settings._fields)}; then all the "
        "gradients, all the weights, and all the states of each kind."
    }
    cpu_dtypes = ("float32",)

    def signature(self, params: UpdateParams) -> Signature:
        names = tuple(name for kind in zip(*params.arrays, strict=True) for name in kind)
        return Signature(("settings", *names), auxiliary=names[params.num_weights :])

    def shapes(self, params: UpdateParams, known: Shapes) -> Shapes:
        table = (params.num_weights, len(Settings._fields))
        shapes: dict[str, Shape] = {"settings": table, "output": (1, 1)}
        for grad, weight, *states in params.arrays:
            if weight not in known:
                raise OperatorError(f"the shape of {weight} must be given")
            shapes |= dict.fromkeys(
                (grad, weight, *states), filled_in(known[weight], known.get(grad))
            )
        return shapes

    def plan(self, params: UpdateParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        if dtype not in self.cpu_dtypes:
            raise OperatorError(f"the arrays have dtype {dtype}, but must be float32")
        from .plans import UpdatePlan

        return UpdatePlan(params, shapes)
