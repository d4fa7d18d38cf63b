"""The routines of a convolution and its fused epilogue."""

from __future__ import annotations

import math
from functools import cached_property

from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.layout import Shape
from mxpool.core.operator import Plan
from mxpool.core.routine import NOTHING, Array, Pass, Routine, Space
from mxpool.core.settings import preference
from mxpool.jit.sweep import Matrix
from mxpool.ops.elementwise.sums import sum_rows
from mxpool.ops.norm.epilogue import Epilogue
from mxpool.ops.norm.params import EpilogueParams

from . import pointwise
from .direct import Direct
from .params import ConvolutionParams
from .winograd import method as winograd

_FOLDED = ("bias", "gamma", "beta", "moving_mean", "moving_var")


class ConvolutionPlan(Plan):
    """The epilogue runs as separate steps if the gradient reads its input, `convolved`."""

    has_train_mode = True

    def __init__(self, params: ConvolutionParams, data: Shape, dtype: DType) -> None:
        self._bias = None if params.no_bias else dtype
        self.fused = params if isinstance(params, EpilogueParams) else EpilogueParams()
        *positions, filters = params.output_shape(data)
        self.matrix = Matrix(math.prod(positions), filters, dtype)
        self._problem = params, data, dtype

    @cached_property
    def method(self) -> Direct:
        if preference() != "onednn" and winograd.takes(*self._problem):
            return winograd.Winograd(*self._problem)
        return (pointwise.Pointwise if pointwise.takes(*self._problem) else Direct)(*self._problem)

    def forward(self, routine: Routine) -> None:
        epilogue = Epilogue(self.fused, self.matrix, routine)
        if routine.pass_ is Pass.INFER:
            return self._infer(routine, epilogue)
        inputs = (routine[name] for name in ("data", "weight", "bias"))
        convolved = routine["convolved"]
        if convolved == NOTHING:
            results = (routine["residual"], routine["output"])
            return self.method.forward_once(routine, self.fused, *inputs, *results)
        self.method.forward_once(routine, EpilogueParams(), *inputs, NOTHING, convolved)
        epilogue.forward(convolved)

    def _infer(self, routine: Routine, epilogue: Epilogue) -> None:
        """Packed weights, with any normalization folded in, come from the weight cache."""
        folds = routine["moments"] != NOTHING
        forward = self.method.forward(DTYPES["float32"] if folds else self._bias, self.fused)
        packed = routine.allocate(forward.nbytes, Space.CACHE)
        bias, scales = routine["bias"], NOTHING
        folding = (self.fused.eps, self.fused.fix_gamma) if folds else ()
        description = repr((self.method.weight_axes, forward.format, folding))
        routine.cache_by(description, "weight", _FOLDED if folds else ())
        with routine.only_for(packed):
            if folds:
                bias = routine.allocate(4 * self.matrix.channels, Space.CACHE)
                scales = epilogue.fold(routine["bias"], bias)
            forward.pack(routine, routine["weight"], scales, packed)
        forward.run(routine, routine["data"], packed, bias, routine["residual"], routine["output"])
        if self.fused.keeps_nan and not forward.keeps_nan:
            epilogue.activate(routine["output"])

    def backward(self, routine: Routine) -> None:
        dy = self._through_epilogue(routine, Epilogue(self.fused, self.matrix, routine))
        if routine["d_bias"] != NOTHING and routine["moments"] == NOTHING:
            with routine.only_for(routine["d_bias"]):
                sum_rows(routine, self.matrix, dy, routine["d_bias"])
        with routine.only_for(routine["d_weight"]):
            self.method.weight_gradient(routine, dy, routine["data"], routine["d_weight"])
        with routine.only_for(routine["d_data"]):
            self.method.data_gradient(routine, dy, routine["weight"], routine["d_data"])

    def _through_epilogue(self, routine: Routine, epilogue: Epilogue) -> Array:
        """The gradient of the convolution's own result."""
        if routine["moments"] != NOTHING:
            result = routine.allocate(self.matrix.nbytes)
            epilogue.backward(routine["convolved"], result)
        elif self.fused.act_type or self.fused.add_residual:
            result = routine["d_residual"]
            if result == NOTHING:
                result = routine.allocate(self.matrix.nbytes)
            # relu and leaky need only their input's sign, which y has too. With no activation the
            # array is not used, so dy stands in.
            seen = (routine[name] for name in ("convolved", "output", "dy"))
            epilogue.gate(next(array for array in seen if array != NOTHING), result)
        else:
            result = routine["dy"]
        return result
