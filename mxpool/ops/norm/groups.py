"""Normalizes each group of channels of each image: ``y = (x - mean) / std * gamma + beta``.

Without centring the mean is 0, the std is the group's L2 norm, and there are no gamma and beta.
Each pass sums over the positions, then over each group's channels, and then applies the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from mxpool.core.dtypes import DTYPES
from mxpool.core.layout import Shape
from mxpool.core.operator import Plan
from mxpool.core.routine import Array, Pass, Routine
from mxpool.jit import memory, team
from mxpool.jit import vector as v
from mxpool.jit.arguments import unpack
from mxpool.jit.compiler import native
from mxpool.jit.control import Variable, counting, either, when
from mxpool.jit.staging import staged
from mxpool.jit.sweep import Cell, Matrix, Strided
from mxpool.jit.vector import F32, F64, Value, where

from .forms import GROUP_MOMENTS
from .kernels import sum_powers

#: The rows of `moments`. It, and every other table here, has a value for each image and channel.
MEAN, SCALE, SHIFT, INVERSE_STD = range(GROUP_MOMENTS)


def _store_totals(cell: Cell, summed: Value, first: Value, second: Value) -> None:
    for table, total in zip((first, second), cell.totals(summed), strict=True):
        cell.store(table, total)


def _apply(cell: Cell, mean: Value, scale: Value, shift: Value, x: Value, y: Value) -> None:
    centred = cell.load(x) - cell.load(mean)
    cell.store(y, v.math("fmuladd", centred, cell.load(scale), cell.load(shift)))


def _sum_products(cell: Cell, mean: Value, dy: Value, x: Value, sums: Value) -> None:
    g = cell.load(dy)
    cell.add_to(sums, g, g * (cell.load(x) - cell.load(mean)))


def _data_gradient(
    cell: Cell,
    mean: Value,
    scale: Value,
    slope: Value,
    offset: Value,
    dy: Value,
    x: Value,
    dx: Value,
) -> None:
    centred = cell.load(x) - cell.load(mean)
    shared = v.math("fmuladd", centred, cell.load(slope), cell.load(offset))
    cell.store(dx, cell.load(dy) * cell.load(scale) - shared)


class _Arguments(NamedTuple):
    images: Any
    channels: Any
    members: Any  # the channels of a group
    centres: Any
    reals: Any = (0.0, 0.0)  # eps, and what a group's sums are divided by


class _Group(NamedTuple):
    """Of one image."""

    args: _Arguments
    start: Value

    def _at(self, table: Value, element: Any, row: int) -> Value:
        return memory.address(
            table, element, self.args.images * self.args.channels * row, self.start
        )

    def sums(self, totals: Value) -> list[Value]:
        sums = [Variable(v.constant(0, F64)) for _ in range(2)]
        with counting(0, self.args.members) as member:
            for row, each in enumerate(sums):
                each.value += memory.load(memory.advanced(self._at(totals, F64, row), member))
        return [each.value for each in sums]

    def get(self, table: Value, row: int) -> Value:
        return memory.load(self._at(table, F32, row)).to(F64)

    def put(self, table: Value, *rows: Value) -> None:
        """For each of its channels."""
        with counting(0, self.args.members) as member:
            for row, value in enumerate(rows):
                memory.store(memory.advanced(self._at(table, F32, row), member), value.to(F32))


@contextmanager
def _each_image(args: _Arguments, number: Value) -> Iterator[_Group]:
    with counting(0, args.images) as image:
        yield _Group(args, image * args.channels + number * args.members)


@staged
def _find_moments(call: Value, number: Value) -> None:
    args, (totals, moments, *parameters) = unpack(_Arguments, call)
    (eps, size), centres = args.reals, args.centres > 0
    gamma, beta = either(
        centres,
        lambda: tuple(memory.load(memory.address(each, F32, number)) for each in parameters[:2]),
        lambda: (v.constant(1, F32), v.constant(0, F32)),
    )
    with _each_image(args, number) as group:
        total, squares = group.sums(totals)
        mean = where(centres, total / size, 0.0)
        variance = squares / size - mean * mean
        inverse = v.constant(1, F64) / v.math("sqrt", where(variance < 0, 0.0, variance) + eps)
        group.put(moments, mean, inverse * gamma, beta, inverse)


@staged
def _find_terms(call: Value, number: Value) -> None:
    """The gradients of gamma and beta, and the terms that the moments add to the data's."""
    args, (totals, moments, terms, *gradients) = unpack(_Arguments, call)
    (_, size), centres = args.reals, args.centres > 0
    d_gamma, d_beta = (Variable(v.constant(0, F64)) for _ in range(2))
    with _each_image(args, number) as group:
        total, product = group.sums(totals)
        share, inverse = group.get(moments, SCALE) / size, group.get(moments, INVERSE_STD)
        group.put(terms, product * inverse * inverse * share, where(centres, total * share, 0.0))
        d_gamma.value, d_beta.value = d_gamma.value + product * inverse, d_beta.value + total
    with when(centres):
        for array, each in zip(gradients, (d_gamma, d_beta), strict=False):
            memory.store(memory.address(array, F32, number), each.value.to(F32))


def moments_of_group(call: Any, task: int) -> None:
    _find_moments(call, task)


def terms_of_group(call: Any, task: int) -> None:
    _find_terms(call, task)


class GroupPlan(Plan):
    batched = ("data",)

    def __init__(self, shape: Shape, groups: int, eps: float, centres: bool) -> None:
        images, positions, channels = shape[0], math.prod(shape[1:-1]), shape[-1]
        self._matrix = Matrix(positions, channels, DTYPES["float32"], images)
        self._groups, self._entries, members = groups, images * channels, channels // max(groups, 1)
        reals = eps, positions * members if centres else 1
        self._arguments = _Arguments(images, channels, members, centres, reals)
        self._by_image = Strided(0, np.arange(images) * channels)

    def _rows(self, table: Array, count: int) -> list[Array]:
        return [table.plus(4 * self._entries * row) for row in range(count)]

    def _sweep(self, routine: Routine, formula: Any, tables: list[Array], *arrays: Array) -> None:
        launch = self._matrix.per_element(formula, strides=[self._by_image] * len(tables))
        routine.run(launch, *tables, *arrays)

    def _by_group(
        self, routine: Routine, kernel: Callable[..., None], sums: Array, *arrays: Array
    ) -> None:
        totals = routine.allocate(2 * 8 * self._entries)
        launch = self._matrix.per_channel(_store_totals, dtype=DTYPES["float64"])
        routine.run(launch, sums, totals, totals.plus(8 * self._entries))
        launch = team.launch(native(kernel), self._groups, self._entries / 200, self._arguments)
        routine.run(launch, totals, *arrays)

    def forward(self, routine: Routine) -> None:
        sums, moments = routine.allocate(self._matrix.sums_nbytes), routine["moments"]
        if routine.pass_ is Pass.INFER:
            moments = routine.allocate(4 * GROUP_MOMENTS * self._entries)
        self._sweep(routine, sum_powers, [], routine["data"], sums)
        self._by_group(routine, moments_of_group, sums, moments, routine["gamma"], routine["beta"])
        self._sweep(routine, _apply, self._rows(moments, 3), routine["data"], routine["output"])

    def backward(self, routine: Routine) -> None:
        sums, terms = map(routine.allocate, (self._matrix.sums_nbytes, 4 * 2 * self._entries))
        moments, given = routine["moments"], (routine["dy"], routine["data"])
        self._sweep(routine, _sum_products, [moments], *given, sums)
        gradients = routine["d_gamma"], routine["d_beta"]
        self._by_group(routine, terms_of_group, sums, moments, terms, *gradients)
        with routine.only_for(dx := routine["d_data"]):
            tables = self._rows(moments, 2) + self._rows(terms, 2)
            self._sweep(routine, _data_gradient, tables, *given, dx)
