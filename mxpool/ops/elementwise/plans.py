"""The routines of a formula over arrays that are broadcast to one shape.

Neighbouring axes are merged where every array allows it. The last two that remain are the rows and
the channels of a sweep, and the others its planes. So a gate of shape (N, 1, 1, C) on a feature map
makes N planes of H * W rows, and varies along the channels alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.layout import Shape, strides_of
from mxpool.core.operator import Plan, Shapes
from mxpool.core.routine import NOTHING, Array, Routine
from mxpool.jit.sweep import Matrix, Strided

from . import formula as f
from . import kernels, sums
from .kernels import Varies
from .params import FormulaParams, fused_dtype

_FLOAT32 = DTYPES["float32"]
#: The channels from which a row is long enough, so that no more axes are merged into it.
_LONG_ROW = 128


class ArrayType(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Axis(NamedTuple):
    length: int
    #: Of each operand, and then of the result. 0 where it is broadcast.
    steps: tuple[int, ...]


def _steps(shape: Shape, pitch: int, rank: int) -> list[int]:
    wide = (*shape[:-1], pitch) if pitch else shape
    steps = [step * (length > 1) for step, length in zip(strides_of(wide), shape, strict=True)]
    return [0] * (rank - len(shape)) + steps


def _merged(shapes: Sequence[Shape], pitches: Sequence[int]) -> list[_Axis]:
    """At least two axes. Along the last, each step is 0 or 1."""
    rank = len(shapes[-1])
    steps = (_steps(shape, pitch, rank) for shape, pitch in zip(shapes, pitches, strict=True))
    axes = [_Axis(*each) for each in zip(shapes[-1], zip(*steps, strict=True), strict=True)]
    axes, unit = [axis for axis in axes if axis.length > 1], _Axis(1, (1,) * len(shapes))
    merged = [axes.pop() if axes and max(axes[-1].steps) == 1 else unit]
    for axis in reversed(axes):
        length, inner = merged[0]
        follows = axis.steps == tuple(step * length for step in inner)
        if follows and (len(merged) > 1 or length < _LONG_ROW):
            merged[0] = _Axis(length * axis.length, inner)
        else:
            merged.insert(0, axis)
    return [unit] * (2 - len(merged)) + merged


class FormulaPlan(Plan):
    def __init__(
        self, formula: f.Formula, operands: Sequence[ArrayType], result: ArrayType
    ) -> None:
        self.formula, self.operands, self.result = formula, operands, result
        self._names = f.NAMES[: len(operands)]
        self.sliceable = (*self._names, "output")
        pairs = list(zip(self._names, operands, strict=True))
        if self.result.shape:
            samples = (len(result.shape), result.shape[:1])
            self.batched = [name for name, (x, _) in pairs if (len(x), x[:1]) == samples]

    def forward(self, routine: Routine) -> None:
        pitches = [routine.pitches.get(name, 0) for name in self.sliceable]
        self.run(routine, [routine[name] for name in self.sliceable], pitches)

    def run(self, routine: Routine, arrays: Sequence[Array], pitches: Sequence[int] = ()) -> None:
        """On the operands and then the result. A pitch of 0 is that of an array of its own."""
        axes = self._axes(pitches)
        matrix, strides = self._swept(axes)
        key = kernels.FormulaValue(*self._key(axes))
        routine.run(matrix.per_element(key, f.numbers(self.formula), strides), *arrays)

    def backward(self, routine: Routine) -> None:
        """The kernel sums within each plane. Any other axes are summed afterwards, in float32."""
        axes = self._axes()
        (matrix, strides), (formula, dtypes, varies) = self._swept(axes), self._key(axes)
        shapes = [self._within_planes(axes, each) for each in varies]
        gradients = [routine[f"d_{name}"] for name in self._names]
        partial, stored = list(gradients), list(dtypes[:-1])
        for number, (shape, operand) in enumerate(zip(shapes, self.operands, strict=True)):
            is_whole = math.prod(shape) == math.prod(operand.shape)
            if not is_whole or (varies[number] is not Varies.BOTH and operand.dtype != _FLOAT32):
                partial[number], stored[number] = routine.allocate(4 * math.prod(shape)), _FLOAT32
        totals = routine.allocate(matrix.sums_nbytes) if Varies.CHANNELS in varies else NOTHING
        key = kernels.FormulaGradients(formula, dtypes, varies, tuple(stored))
        launch = matrix.per_element(key, f.numbers(self.formula), strides[:-1])
        routine.run(
            launch, *(routine[name] for name in self._names), routine["dy"], *partial, totals
        )
        for number, gradient in enumerate(gradients):
            with routine.only_for(gradient):
                if varies[number] is Varies.CHANNELS:
                    earlier = varies[:number].count(Varies.CHANNELS) * matrix.sum_nbytes
                    sums.store_totals(routine, matrix, totals.plus(earlier), partial[number])
                if partial[number] != gradient:
                    kept = [axis.steps[number] > 0 for axis in axes]
                    summed = _summed(routine, partial[number], shapes[number], kept)
                    operand = self.operands[number]
                    cast = FormulaPlan(f.Operand(0), [operand._replace(dtype=_FLOAT32)], operand)
                    cast.run(routine, [summed, gradient])

    def _axes(self, pitches: Sequence[int] = ()) -> list[_Axis]:
        shapes = [each.shape for each in (*self.operands, self.result)]
        return _merged(shapes, pitches or [0] * len(shapes))

    def _key(self, axes: list[_Axis]) -> tuple[f.Formula, tuple[DType, ...], tuple[Varies, ...]]:
        varies = tuple(
            Varies.ROWS if not across else Varies.BOTH if down else Varies.CHANNELS
            for down, across in zip(axes[-2].steps[:-1], axes[-1].steps, strict=False)
        )
        dtypes = tuple(each.dtype for each in (*self.operands, self.result))
        return kernels.without_numbers(self.formula), dtypes, varies

    @staticmethod
    def _swept(axes: list[_Axis]) -> tuple[Matrix, list[Strided]]:
        *outer, rows, channels = axes
        strides = []
        for number, pitch in enumerate(rows.steps):
            starts = (np.arange(axis.length) * axis.steps[number] for axis in outer)
            strides.append(Strided(pitch, reduce(np.add.outer, starts).ravel() if outer else 0))
        planes = math.prod(axis.length for axis in outer)
        return Matrix(rows.length, channels.length, _FLOAT32, planes), strides

    @staticmethod
    def _within_planes(axes: list[_Axis], varies: Varies) -> Shape:
        """The shape of a gradient that the kernel has summed."""
        *outer, rows, channels = (axis.length for axis in axes)
        plane = {Varies.ROWS: (rows, 1), Varies.CHANNELS: (1, channels)}
        return (*outer, *plane.get(varies, (rows, channels)))


def _summed(routine: Routine, array: Array, shape: Shape, kept: Sequence[bool]) -> Array:
    """Over each of a float32 array's axes that is not kept."""
    planes = 1
    for axis, length in enumerate(shape):
        if kept[axis] or length == 1:
            planes *= length
            continue
        matrix = Matrix(length, math.prod(shape[axis + 1 :]), _FLOAT32, planes)
        source, array = array, routine.allocate(matrix.nbytes // length)
        sums.sum_rows(routine, matrix, source, array)
    return array


def formula_plan(params: FormulaParams, shapes: Shapes, dtype: str) -> FormulaPlan:
    assert params.formula is not None
    *operands, result = (
        ArrayType(shapes[name], fused_dtype(params.fixed_dtypes.get(name, dtype)))
        for name in (*params.operands, "output")
    )
    return FormulaPlan(params.formula, operands, result)


class ForkPlan(Plan):
    def __init__(self, data: ArrayType) -> None:
        self._data = data

    def forward(self, routine: Routine) -> None:
        for name in routine.outputs:
            copy = FormulaPlan(f.Operand(0), [self._data], self._data)
            copy.run(routine, [routine["data"], routine[name]])

    def backward(self, routine: Routine) -> None:
        """A few terms at a time, into a float32 total."""
        terms = [(routine[name], self._data) for name in routine.inputs]
        while terms:
            taken, terms = terms[: f.OPERANDS], terms[f.OPERANDS :]
            array, result = routine["d_data"], self._data
            if terms:
                result = result._replace(dtype=_FLOAT32)
                terms.insert(0, (array := routine.allocate(result.nbytes), result))
            total = FormulaPlan(
                f.parse("+".join(f.NAMES[: len(taken)])), [x for _, x in taken], result
            )
            total.run(routine, [*(each for each, _ in taken), array])
