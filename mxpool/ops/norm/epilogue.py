"""The steps of ``y = activation(normalized(x) + residual)``.

They find gamma, beta, the moving statistics, the residual, the hidden `moments` and the gradients
of these in the routine by name. Without `moments` there is no normalization.
"""

from __future__ import annotations

import math

from mxpool.core.dtypes import DType
from mxpool.core.layout import Shape
from mxpool.core.operator import Plan
from mxpool.core.routine import NOTHING, Array, Pass, Routine
from mxpool.jit.sweep import Matrix, Strided
from mxpool.ops.elementwise.activation import Activation

from . import kernels
from .params import MOMENTS, EpilogueParams


class Epilogue:
    def __init__(
        self, params: EpilogueParams, matrix: Matrix, routine: Routine, bias: DType | None = None
    ) -> None:
        """`bias` is the dtype of a convolution's bias."""
        self.params, self.matrix, self.routine, self._bias = params, matrix, routine, bias
        self.by_batch = routine.pass_ in (Pass.TRAIN, Pass.BACKWARD) and not params.use_global_stats

    def _table(self, rows: int) -> Array:
        return self.routine.allocate(4 * rows * self.matrix.channels)

    def moments(self, x: Array = NOTHING) -> Array:
        """Each channel's moments: of `x` in training, and otherwise from the moving statistics."""
        routine, matrix = self.routine, self.matrix
        moments = self._table(MOMENTS) if routine.pass_ is Pass.INFER else routine["moments"]
        if self.by_batch:
            formula, sources = kernels.batch_moments, [routine.allocate(matrix.sums_nbytes)]
            routine.run(matrix.per_element(kernels.sum_powers), x, *sources)
        else:
            formula = kernels.moving_moments  # type: ignore[assignment]
            sources = [routine["moving_mean"], routine["moving_var"]]
        gamma = NOTHING if self.params.fix_gamma else routine["gamma"]
        launch = matrix.per_channel(formula, (self.params.eps, matrix.rows))
        routine.run(launch, *sources, gamma, routine["beta"], moments)
        return moments

    def fold(self, bias: Array, folded_bias: Array) -> Array:
        """Folds the normalization into a convolution: writes the bias, returns filter scales."""
        moments = self.moments()
        launch = self.matrix.per_channel(kernels.fold_bias, (), self._bias)
        self.routine.run(launch, bias, moments, folded_bias)
        return moments.plus(4 * kernels.SCALE * self.matrix.channels)

    def forward(self, x: Array, y: Array) -> None:
        routine = self.routine
        moments = NOTHING if routine["moments"] == NOTHING else self.moments(x)
        pitches = map(routine.pitches.get, ("data", "residual", "moments", "output"))
        strides = [Strided(pitch) if pitch else None for pitch in pitches]
        launch = self.matrix.per_element(kernels.apply, Activation.of(self.params), strides)
        routine.run(launch, x, routine["residual"], moments, y)

    def gate(self, x: Array, gated: Array) -> Array:
        """Writes `gated`, dy times the activation's slope at `x`, and returns its channel sums."""
        routine, sums = self.routine, self.routine.allocate(self.matrix.sums_nbytes)
        launch = self.matrix.per_element(kernels.gate, Activation.of(self.params))
        routine.run(launch, routine["dy"], x, routine["residual"], routine["moments"], gated, sums)
        return sums

    def backward(self, x: Array, dx: Array) -> None:
        """Needs `moments`. As in stock on the CPU, this pass updates the moving statistics."""
        routine, matrix, moments = self.routine, self.matrix, self.routine["moments"]
        gated, terms = routine["d_residual"], self._table(2)
        sums = self.gate(x, gated)
        numbers = (self.by_batch / matrix.rows, not self.params.fix_gamma)
        launch = matrix.per_channel(kernels.parameter_gradients, numbers, self._bias)
        gradients = (routine[name] for name in ("d_gamma", "d_beta", "d_bias"))
        routine.run(launch, sums, moments, *gradients, terms)
        if self.by_batch:
            launch = matrix.per_channel(kernels.update_moving, [self.params.momentum])
            routine.run(launch, moments, routine["moving_mean"], routine["moving_var"])
        dy, activation = gated, Activation()
        if gated == NOTHING:  # recomputing it is cheaper than storing it
            dy, activation = routine["dy"], Activation.of(self.params)
        with routine.only_for(dx):
            launch = matrix.per_element(kernels.data_gradient, activation)
            routine.run(launch, dy, x, moments, terms, dx)


class NormPlan(Plan):
    has_train_mode = True
    sliceable = ("data", "residual", "output")
    batched = ("data", "residual")

    def __init__(self, params: EpilogueParams, shape: Shape, dtype: DType) -> None:
        self.params, self.matrix = params, Matrix(math.prod(shape[:-1]), shape[-1], dtype)

    def forward(self, routine: Routine) -> None:
        Epilogue(self.params, self.matrix, routine).forward(routine["data"], routine["output"])

    def backward(self, routine: Routine) -> None:
        Epilogue(self.params, self.matrix, routine).backward(routine["data"], routine["d_data"])
