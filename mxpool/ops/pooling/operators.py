"""`Pooling`, `contrib.AdaptiveAvgPooling2D` and `contrib.MaxUnpool`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from mxpool.core import parsing
from mxpool.core.dtypes import dtype_of
from mxpool.core.errors import OperatorError
from mxpool.core.layout import Layout, Shape, filled_in, layout_of
from mxpool.core.operator import Operator, Plan, Shapes, Signature
from mxpool.core.parameters import Parameters, sizes

from . import stock
from .params import PoolingParams
from .problem import Problem
from .unpool import UnpoolParams, UnpoolProblem


def _with_planes_of(output: Shape | None, data: Shape, layout: Layout | None) -> Shape:
    """`data`, with an unknown batch or channel count taken from the output."""
    layout = layout_of(data, layout)
    return layout.with_spatial(filled_in(data, output), layout.spatial(data))


def _kernel_rank(given: Mapping[str, str]) -> int:
    """Stock looks at a global pooling's kernel, which the parameters leave out."""
    return len(parsing.entries(given.get("kernel", "()")))


class _OnBothDevices(Operator[Any]):
    has_cuda_kernels = True

    def check_cuda_kernels(self, gpu: int) -> None:
        from . import self_check

        self_check.require(gpu)


class Pooling(_OnBothDevices):
    name = "Pooling"
    doc = """Reduces each window to its maximum, average, sum or lp norm (mxpool).

Windows are fixed (``kernel``), global (``global_pool``) or adaptive (``output_size``). Along an
axis of length ``n``, with ``t = n + pad + pad_end - (dilate * (kernel - 1) + 1)``,
``pooling_convention`` gives this many fixed windows:

- **valid**: ``floor(t / stride) + 1``
- **full**: ``ceil(t / stride) + 1``
- **ceil**: as full, less a last window that starts past the data
- **same**: ``ceil(n / stride)``, starting at 0 and clipped at the end
- **same_upper**, **same_lower**: ``ceil(n / stride)``, centred, with the odd pad last or first

Adaptive window ``i`` of ``m`` is ``[floor(i * n / m), ceil((i + 1) * n / m))``.
"""
    params: type[Parameters] = PoolingParams
    inputs = {"data": "The array to pool."}

    def pooling(self, params: Any) -> PoolingParams:
        """What a node with these parameters computes."""
        return cast(PoolingParams, params)

    def signature(self, params: PoolingParams) -> Signature:
        linear = Signature(saved_for_stock=("data", "output"), no_second_order="")
        if params.power:
            reason = "only max, avg and sum pooling have second-order gradients"
            return Signature(saved=("data", "output"), no_second_order=reason)
        if params.argmax_dtype is None:
            return linear
        if params.return_indices:
            argmax, node = "indices", linear._replace(outputs=("output", "indices"))
        else:
            argmax, node = "workspace", linear._replace(hidden=("workspace",))
        return node._replace(dtypes={argmax: params.argmax_dtype}, saved=(argmax,))

    def shapes(self, params: Any, known: Shapes) -> Shapes:
        pooling = self.pooling(params)
        data = _with_planes_of(known.get("output"), known["data"], pooling.layout)
        output = filled_in(pooling.output_shape(data), known.get("output"))
        return dict.fromkeys(("output", "indices", "workspace"), output) | {"data": data}

    def plan(self, params: Any, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import CpuPlan, GpuPlan

        problem = Problem(self.pooling(params), shapes["data"], dtype_of(dtype))
        return CpuPlan(problem) if gpu is None else GpuPlan(problem, gpu)

    def check_stock_gpu(self, params: PoolingParams, dtype: str) -> None:
        stock.check_runs_on_gpu(dtype, stock.new_feature(params))

    def stock_attributes(
        self, params: PoolingParams, given: Mapping[str, str]
    ) -> Mapping[str, Any]:
        return stock.attributes(params, _kernel_rank(given))

    def can_quantize(self, params: PoolingParams, given: Mapping[str, str]) -> bool:
        return stock.can_quantize(params, set(given), _kernel_rank(given))


@dataclass(frozen=True)
class AdaptiveParams(Parameters):
    output_size: Shape = sizes("An int, or (h, w). Defaults to 1.")

    def checked(self) -> AdaptiveParams:
        if len(self.output_size) > 2 or min(self.output_size, default=1) < 1:
            raise self.refuse("output_size", "must be positive, with 1 or 2 entries")
        return AdaptiveParams(self.output_size or (1,))


class AdaptiveAvgPooling2D(Pooling):
    name = "_contrib_AdaptiveAvgPooling2D"
    doc = """Averages NCHW data down to ``output_size`` (mxpool).

The same as ``Pooling(data, pool_type='avg', output_size=output_size)``.
"""
    params = AdaptiveParams

    def pooling(self, params: AdaptiveParams) -> PoolingParams:
        return PoolingParams(pool_type="avg", output_size=params.output_size)

    def signature(self, params: Any) -> Signature:
        return Signature(no_second_order="")

    def shapes(self, params: Any, known: Shapes) -> Shapes:
        if len(known["data"]) != 4:
            raise OperatorError(f"data has shape {known['data']}, but must be 4-D")
        return super().shapes(params, known)

    def check_stock_gpu(self, params: Any, dtype: str) -> None:
        stock.check_runs_on_gpu(dtype, None)

    def stock_attributes(self, params: Any, given: Mapping[str, str]) -> Mapping[str, Any]:
        return {"output_size": params.output_size}

    def can_quantize(self, params: Any, given: Mapping[str, str]) -> bool:
        return False


class MaxUnpool(_OnBothDevices):
    name = "_contrib_MaxUnpool"
    doc = """Puts each value where ``Pooling(return_indices=True)`` found it (mxpool).

The rest of the output is 0. An index of -1 is skipped, and the last of equal indices wins.
"""
    params = UnpoolParams
    inputs = {
        "data": "The pooled values.",
        "indices": "int32 flat positions within each plane of the output.",
    }

    def signature(self, params: UnpoolParams) -> Signature:
        return Signature(("data", "indices"), dtypes={"indices": "int32"}, saved=("indices",))

    def shapes(self, params: UnpoolParams, known: Shapes) -> Shapes:
        indices = known.get("indices", known["data"])
        data = _with_planes_of(
            known.get("output"), filled_in(known["data"], indices), params.layout
        )
        return {"output": params.output_shape(data), "data": data, "indices": data}

    def plan(self, params: UnpoolParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import UnpoolPlan

        layout = layout_of(shapes["data"], params.layout)
        problem = UnpoolProblem(layout, shapes["data"], shapes["output"], dtype_of(dtype))
        return UnpoolPlan(problem, gpu)

    def check_stock_gpu(self, params: UnpoolParams, dtype: str) -> None:
        stock.check_runs_on_gpu(dtype, "max_unpool")
