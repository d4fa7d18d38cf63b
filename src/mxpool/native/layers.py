"""The channels-last layers. Numba is slow to import, so each does that only when it is planned."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..ops.dtypes import DType
from ..ops.errors import PoolingError
from ..ops.layers import params as p
from ..ops.layout import Layout, Shape
from ..ops.params import UNKNOWN
from ..ops.routine import Mode, Routine
from .layer import Layer, Passes, Signature
from .operator import Argument

_MOVING = ("moving_mean", "moving_var")
_STATISTICS = ("gamma", "beta", *_MOVING)
_STATISTIC_DTYPES = dict.fromkeys((*_STATISTICS, "moments"), "float32")


def _arrays(**descriptions: str) -> tuple[Argument, ...]:
    return tuple((name, "NDArray-or-Symbol", doc) for name, doc in descriptions.items())


_DATA = _arrays(data="The input.")
_FILTERS = _arrays(weight="The filters.", bias="One per filter, unless no_bias.")
_EPILOGUE = _arrays(
    gamma="As in BatchNorm.",
    beta="As in BatchNorm.",
    moving_mean="As in BatchNorm.",
    moving_var="As in BatchNorm.",
    residual="With add_residual, an array of the output's shape.",
)


def _check_float(dtype: DType) -> None:
    if dtype.name not in ("float32", "bfloat16"):
        raise PoolingError(
            f"data has dtype {dtype.name}, but on the CPU channels-last data must be float32 or "
            "bfloat16"
        )


def _best_known(shape: Shape, known: Mapping[str, Shape], *names: str) -> Shape:
    """`shape`, with its unknown lengths taken from arrays that must have the same."""
    for other in (known.get(name, shape) for name in names):
        if len(other) == len(shape):
            shape = tuple(b if a == UNKNOWN else a for a, b in zip(shape, other, strict=True))
    return shape


def _epilogue_shapes(output: Shape, known: Mapping[str, Shape]) -> dict[str, Shape]:
    output = _best_known(output, known, "output", "residual")
    shapes = dict.fromkeys(("output", "residual", "convolved"), output)
    return shapes | dict.fromkeys(_STATISTICS, output[-1:]) | {"moments": (p.MOMENTS, output[-1])}


class Convolution(Layer[p.Convolution]):
    name = "Convolution"
    doc = ""
    params = p.Convolution
    inputs = _DATA + _FILTERS
    takes_over: tuple[str, ...] = ("layout", *(str(Layout(rank, True)) for rank in (1, 2, 3)))

    def signature(self, params: p.Convolution) -> Signature:
        inputs = ("data", "weight") if params.no_bias else ("data", "weight", "bias")
        stand_in = {name: value for name, value in vars(params).items() if value not in (None, ())}
        stand_in.pop("weight_layout", None)
        if params.rank == 1:
            del stand_in["layout"]
        return Signature(inputs, saved=inputs, stand_in=stand_in)  # as stock's GPU code takes them

    def shapes(self, params: p.Convolution, known: Mapping[str, Shape]) -> Mapping[str, Shape]:
        params.check_channels(known["data"], known.get("weight", ()))
        filters = {"weight": params.weight_shape(known["data"]), "bias": (params.num_filter,)}
        results = _epilogue_shapes(params.output_shape(known["data"]), known)
        return filters | results | {"data": params.data_shape(known["data"], results["output"])}

    def passes(self, params: p.Convolution, shapes: Mapping[str, Shape], dtype: DType) -> Passes:
        from ..ops.layers.convolution import Convolver

        _check_float(dtype)
        convolver = Convolver(params, shapes["data"], dtype)
        return Passes(convolver.forward, convolver.backward)

    def check_runs_on_gpu(self, params: p.Convolution) -> None:
        if params.rank == 1:
            raise params.refuse("layout", "stock's GPU code, which runs it, takes only NCW in 1-D")
        if not params.weight_order.channels_last:
            raise params.refuse(
                "weight_layout", "stock's GPU code, which runs it, needs the weight channels-last"
            )


class Deconvolution(Convolution):
    name = "Deconvolution"
    params = p.Deconvolution


class FusedConvolution(Convolution):
    name = "_contrib_FusedConvolution"
    doc = """A channels-last Convolution, BatchNorm, addition and activation in one (mxpool).

Computes ``activation(batch_norm(convolution(data)) + residual)``. Each stage is optional.
"""
    params = p.FusedConvolution
    inputs = _DATA + _FILTERS + _EPILOGUE
    dtypes = _STATISTIC_DTYPES
    takes_over = ()

    def signature(self, params: Any) -> Signature:
        statistics = _STATISTICS * params.batch_norm
        residual = ("residual",) * params.add_residual
        inputs = super().signature(params).inputs + statistics + residual
        if not params.batch_norm and params.act_type != "clip":
            return Signature(inputs, saved=("data", "weight", *["output"] * bool(params.act_type)))
        hidden, moving = ("convolved", *["moments"] * params.batch_norm), statistics[2:]
        saved = ("data", "weight", *hidden, *moving, *residual * bool(params.act_type))
        return Signature(inputs, ("output", *hidden), moving, saved)

    def check_runs_on_gpu(self, params: p.Convolution) -> None:
        Layer.check_runs_on_gpu(self, params)


class FusedBatchNorm(Layer[p.Epilogue]):
    name = "_contrib_FusedBatchNorm"
    doc = """Computes ``activation(batch_norm(data) + residual)`` over the last axis (mxpool)."""
    params = p.Epilogue
    inputs = _DATA + _EPILOGUE
    dtypes = _STATISTIC_DTYPES

    def signature(self, params: p.Epilogue) -> Signature:
        residual = ("residual",) * params.add_residual
        saved = ("data", "moments", *_MOVING, *residual * bool(params.act_type))
        return Signature(("data", *_STATISTICS, *residual), ("output", "moments"), _MOVING, saved)

    def shapes(self, params: p.Epilogue, known: Mapping[str, Shape]) -> Mapping[str, Shape]:
        if len(known["data"]) < 2:
            raise PoolingError(f"data has shape {known['data']}, but must have at least 2 axes")
        results = _epilogue_shapes(known["data"], known)
        return results | {"data": results["output"]}

    def passes(self, params: p.Epilogue, shapes: Mapping[str, Shape], dtype: DType) -> Passes:
        from ..ops.cpu.sweep import Matrix
        from ..ops.layers.epilogue import Stages

        _check_float(dtype)
        matrix = Matrix(math.prod(shapes["data"][:-1]), shapes["data"][-1], dtype)

        def forward(routine: Routine, mode: Mode) -> None:
            Stages(params, matrix, routine, mode).forward(routine["data"])

        def backward(routine: Routine, mode: Mode) -> None:
            Stages(params, matrix, routine, mode).backward(routine["data"], routine["d_data"])

        return Passes(forward, backward)


@dataclass(frozen=True)
class _Concat(p.Parameters):
    num_args: int = p.count(0, "How many arrays there are.")

    def checked(self) -> _Concat:
        if self.num_args < 1:
            raise self.refuse("num_args", "must be the number of arrays, at least 1")
        return self


class ConcatChannels(Layer[_Concat]):
    name = "_contrib_ConcatChannels"
    doc = "Joins arrays along their last axis (mxpool)."
    params = _Concat
    inputs = (("data", "NDArray-or-Symbol[]", "The arrays."),)

    def signature(self, params: _Concat) -> Signature:
        return Signature(tuple(f"arg{index}" for index in range(params.num_args)))

    def shapes(self, params: _Concat, known: Mapping[str, Shape]) -> Mapping[str, Shape]:
        if not all(known.values()):
            raise PoolingError("an array has no axes, so it has no last one")
        names = self.signature(params).inputs
        positions = _best_known(known["arg0"], known, *names, "output")[:-1]
        channels = [known.get(name, (UNKNOWN,))[-1] for name in names]
        if channels.count(UNKNOWN) == 1 and known.get("output", (UNKNOWN,))[-1] != UNKNOWN:
            others = sum(count for count in channels if count != UNKNOWN)
            channels[channels.index(UNKNOWN)] = known["output"][-1] - others
        total = UNKNOWN if UNKNOWN in channels else sum(channels)
        shapes = {f"arg{index}": (*positions, count) for index, count in enumerate(channels)}
        return shapes | {"output": (*positions, total)}

    def passes(self, params: _Concat, shapes: Mapping[str, Shape], dtype: DType) -> Passes:
        from ..ops.cpu.copies import copy_rows

        names, rows = self.signature(params).inputs, math.prod(shapes["output"][:-1])
        sizes = [shapes[name][-1] * dtype.itemsize for name in names]
        starts = itertools.accumulate(sizes, initial=0)
        parts = [part for part in zip(names, sizes, starts, strict=False) if part[1]]

        def forward(routine: Routine, _: Mode) -> None:
            for name, size, start in parts:
                launch = copy_rows(rows, size, size, sum(sizes))
                routine.run(launch, routine[name], routine["output"].plus(start))

        def backward(routine: Routine, _: Mode) -> None:
            for name, size, start in parts:
                with routine.only_for(gradient := routine[f"d_{name}"]):
                    launch = copy_rows(rows, size, sum(sizes), size)
                    routine.run(launch, routine["dy"].plus(start), gradient)

        return Passes(forward, backward)


@dataclass(frozen=True)
class _Move(p.Parameters):
    to: str | None = p.one_of(("first", "last"), "Where the channels go.")

    def checked(self) -> _Move:
        if self.to is None:
            raise self.refuse("to", "must be first or last")
        return self


class MoveChannels(Layer[_Move]):
    name = "_contrib_MoveChannels"
    doc = "Transposes between channels-first and channels-last (mxpool)."
    params = _Move
    inputs = _DATA

    def signature(self, params: _Move) -> Signature:
        return Signature(("data",))

    def shapes(self, params: _Move, known: Mapping[str, Shape]) -> Mapping[str, Shape]:
        if len(shape := known["data"]) < 3:
            raise PoolingError(f"data has shape {shape}, but must have at least 3 axes")
        cut = 2 if params.to == "last" else -1
        moved = _best_known((shape[0], *shape[cut:], *shape[1:cut]), known, "output")
        return {"output": moved, "data": (moved[0], *moved[1 - cut :], *moved[1 : 1 - cut])}

    def passes(self, params: _Move, shapes: Mapping[str, Shape], dtype: DType) -> Passes:
        from ..ops.cpu.copies import transpose

        shape, cut = shapes["data"], 2 if params.to == "last" else -1
        rows, columns = math.prod(shape[1:cut]), math.prod(shape[cut:])

        def forward(routine: Routine, _: Mode) -> None:
            launch = transpose(shape[0], rows, columns, dtype.itemsize)
            routine.run(launch, routine["data"], routine["output"])

        def backward(routine: Routine, _: Mode) -> None:
            launch = transpose(shape[0], columns, rows, dtype.itemsize)
            routine.run(launch, routine["dy"], routine["d_data"])

        return Passes(forward, backward)


LAYERS: dict[str, Layer[Any]] = {
    layer.name: layer
    for layer in (
        *(Convolution(), Deconvolution(), FusedConvolution()),
        *(FusedBatchNorm(), ConcatChannels(), MoveChannels()),
    )
}
