"""`contrib.MaxUnpool`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..ops.dtypes import dtype_of
from ..ops.errors import PoolingError
from ..ops.fields import documented
from ..ops.launch import Launch
from ..ops.layout import Shape, layout_of
from ..ops.plan import Pass
from ..ops.unpool import UnpoolParams
from . import stock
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
        from ..ops.cpu.unpool import launch

        params, shape, dtype = (
            UnpoolParams.parse(attributes),
            use.shapes[0],
            dtype_of(use.dtypes[0]),
        )
        if use.dtypes[1] != "int32":
            raise PoolingError(f"indices has dtype {use.dtypes[1]}, but must be int32")
        if use.gpu is not None:
            stock.check_runs_on_gpu(dtype, "max_unpool")
        result = params.output_shape(*use.shapes)
        if math.prod(result) == 0:
            return
        layout = layout_of(shape, params.layout)
        yield Pass.INFER, 0, launch(layout, shape, result, dtype, backward=False)
        if Pass.BACKWARD in use.passes and not dtype.is_integer:
            yield Pass.BACKWARD, 0, launch(layout, shape, result, dtype, backward=True)
