"""`contrib.MaxUnpool`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..ops.dtypes import dtype_of
from ..ops.fields import documented
from ..ops.launch import Launch
from ..ops.layout import Shape
from ..ops.plan import Pass
from ..ops.unpool import UnpoolParams, UnpoolPlan
from . import gpu, stock
from .operator import Attributes, Description, Operator, Saved, Use


class MaxUnpool(Operator):
    name = "_contrib_MaxUnpool"
    backward_name = "_backward_contrib_MaxUnpool"
    doc = """Puts each value where ``Pooling(return_indices=True)`` found it (mxpool).

The rest of the output is 0. An index of -1 is skipped, and the last of equal indices wins.
"""
    inputs = (
        ("data", "NDArray-or-Symbol", "The pooled values."),
        ("indices", "NDArray-or-Symbol", "int32 flat positions within each plane of the output."),
    )
    parameters = documented(UnpoolParams)

    def describe(self, attributes: Attributes) -> Description:
        UnpoolParams.parse(attributes)
        return Description(needed=Saved.ARGMAX)

    def output_shape(self, attributes: Attributes, shapes: list[Shape]) -> Shape:
        return UnpoolParams.parse(attributes).output_shape(*shapes)

    def launches(self, attributes: Attributes, use: Use) -> Iterator[tuple[Pass, int, Launch]]:
        from ..ops.backends import unpooling_launch

        params, dtype = UnpoolParams.parse(attributes), dtype_of(use.dtypes[0])
        plan = UnpoolPlan.of(params, use.shapes, dtype, use.dtypes[1])
        stock.check_allocates(plan.output_shape)
        if use.gpu is not None:
            if gpu.uses_stock():
                stock.check_runs_on_gpu(dtype, "max_unpool")
            gpu.check(use.gpu)
        if math.prod(plan.output_shape) == 0:
            return
        yield Pass.INFER, 0, unpooling_launch(plan, False, use.gpu)
        if Pass.BACKWARD in use.passes and not dtype.is_integer:
            yield Pass.BACKWARD, 0, unpooling_launch(plan, True, use.gpu)
