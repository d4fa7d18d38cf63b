"""`Pooling` and `contrib.AdaptiveAvgPooling2D`."""

from __future__ import annotations

from collections.abc import Iterator

from ..ops import spelling
from ..ops.dtypes import dtype_of
from ..ops.errors import PoolingError
from ..ops.fields import documented
from ..ops.launch import Launch
from ..ops.layout import Shape
from ..ops.params import Params
from ..ops.plan import Pass, Plan
from . import gpu, stock
from .operator import Argument, Attributes, Description, Operator, Saved, Use

#: The channel blocks of oneDNN's formats on AVX-512, and on AVX2 and SSE.
_BLOCKS = (16, 8)


class Pooling(Operator):
    name = "Pooling"
    backward_name = "_backward_Pooling"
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
    inputs = (("data", "NDArray-or-Symbol", "The array to pool."),)
    parameters: tuple[Argument, ...] = documented(Params)

    def parse(self, attributes: Attributes) -> Params:
        return Params.parse(attributes)

    def new_feature(self, params: Params) -> str | None:
        return stock.new_feature(params)

    def describe(self, attributes: Attributes) -> Description:
        params = self.parse(attributes)
        kernel_rank = len(spelling.entries(attributes.get("kernel", "()")))
        description = Description(
            needed=Saved.X | Saved.Y if params.power else Saved(0),
            needed_by_stock=Saved.X | Saved.Y if gpu.uses_stock() else Saved(0),
            quantizable=stock.can_quantize(params, set(attributes), kernel_rank),
            twice_differentiable=not params.power,
            stand_in=stock.stand_in(params, kernel_rank),
        )
        if params.argmax_dtype is None:
            return description
        return description._replace(
            outputs=("output", "indices" if params.return_indices else "workspace"),
            visible_outputs=1 + params.return_indices,
            argmax_dtype=params.argmax_dtype,
            needed=Saved.ARGMAX,
        )

    def output_shape(self, attributes: Attributes, shapes: list[Shape]) -> Shape:
        return self.parse(attributes).output_shape(shapes[0])

    def launches(self, attributes: Attributes, use: Use) -> Iterator[tuple[Pass, int, Launch]]:
        from ..ops import backends  # Numba is slow to import, so not before it is needed

        params = self.parse(attributes)
        plan = Plan(params, use.shapes[0], dtype_of(use.dtypes[0]))
        stock.check_allocates(plan.output_shape)
        if use.gpu is not None and gpu.uses_stock():
            stock.check_runs_on_gpu(plan.dtype, self.new_feature(params))
            return
        if plan.is_empty:
            return
        if use.gpu is not None:
            gpu.check(use.gpu)
            for pass_ in _distinct(use.passes, plan):
                for alignment, launch in backends.gpu_launches(plan, pass_, use.gpu):
                    yield pass_, alignment, launch
            return
        choice = backends.Choice(plan)
        for pass_ in _distinct(use.passes, plan):
            for inner in (0, *_onednn_formats(plan)):
                for launch in choice.launches(pass_, inner or plan.layout.inner(plan.shape)):
                    yield pass_, inner, launch


def _distinct(passes: set[Pass], plan: Plan) -> set[Pass]:
    """The bridge runs INFER where there is no TRAIN, which differs only by writing the argmax."""
    if plan.dtype.is_integer:
        return {Pass.INFER}
    if plan.params.argmax_dtype:
        return passes
    passes = {Pass.INFER if each is Pass.TRAIN else each for each in passes}
    return passes - {Pass.TANGENT} if plan.params.power else passes


def _onednn_formats(plan: Plan) -> set[int]:
    """The `inner` of each format that a convolution may hand this data over in."""
    if plan.layout.channels_last or plan.params.return_indices:
        return set()
    if plan.dtype.name not in ("float32", "bfloat16"):
        return set()
    return {plan.channels, *(block for block in _BLOCKS if plan.channels % block == 0)}


class AdaptiveAvgPooling2D(Pooling):
    name = "_contrib_AdaptiveAvgPooling2D"
    backward_name = "_backward_contrib_AdaptiveAvgPooling2D"
    doc = """Averages NCHW data down to ``output_size`` (mxpool).

The same as ``Pooling(data, pool_type='avg', output_size=output_size)``.
"""
    parameters = (("output_size", "Shape(tuple), optional, default=1", "An int, or (h, w)."),)

    def parse(self, attributes: Attributes) -> Params:
        for name in attributes.keys() - {"output_size"}:
            raise PoolingError(f"{name} is not a parameter; the only one is output_size")
        size = attributes.get("output_size", "None")
        unset = spelling.is_none(size) or not spelling.entries(size)
        params = Params.parse({"pool_type": "avg", "output_size": 1 if unset else size})
        if len(params.output_size) > 2 or None in params.output_size:  # as stock can load it
            raise PoolingError(f"output_size is {size}, but must have 1 or 2 entries, all integers")
        return params

    def new_feature(self, params: Params) -> None:
        return None

    def describe(self, attributes: Attributes) -> Description:
        size = self.parse(attributes).output_size
        return Description(twice_differentiable=True, stand_in={"output_size": size})

    def output_shape(self, attributes: Attributes, shapes: list[Shape]) -> Shape:
        if len(shapes[0]) != 4:
            raise PoolingError(f"data has shape {shapes[0]}, but must be 4-D")
        return super().output_shape(attributes, shapes)
