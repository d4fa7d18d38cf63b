"""The routines of a convolution and the stages that are fused with it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial

from mxpool.core.dtypes import DTYPES, DType
from mxpool.core.errors import OperatorError
from mxpool.core.layout import Shape
from mxpool.core.operator import Plan
from mxpool.core.routine import NOTHING, Array, Pass, Routine, Space, whole_lines
from mxpool.core.settings import preference
from mxpool.jit.sweep import Matrix
from mxpool.jit.threads import thread_count
from mxpool.ops.elementwise.plans import FormulaPlan
from mxpool.ops.elementwise.sums import sum_rows
from mxpool.ops.norm.epilogue import Epilogue
from mxpool.ops.norm.params import EpilogueParams

from .direct import Direct, Forward
from .params import ConvolutionParams
from .passes import Passes
from .tail import Map, Tail

_FOLDED = ("bias", "gamma", "beta", "moving_mean", "moving_var")


@dataclass(frozen=True)
class _Packer:
    """Makes the routine that packs a layer's weights. Those of any size of data are equal."""

    key: tuple[object, ...]
    make: Callable[[], Routine] = field(compare=False)


@lru_cache(maxsize=1024)
def _packing(packer: _Packer) -> Routine:
    return packer.make()


class ConvolutionPlan(Plan):
    """The epilogue runs as separate steps if the gradient reads its input, `convolved`.

    A plan whose result goes on through a formula, `last`, has no gradient.
    """

    has_train_mode = True

    def __init__(
        self, params: ConvolutionParams, data: Shape, dtype: DType, last: FormulaPlan | None
    ) -> None:
        if data[-1] == 0:
            raise OperatorError(f"data has shape {data}, but must have some channels")
        kind = Direct if params.rank == 3 or (params.rank and preference() == "onednn") else Passes
        self.method = kind(params, data, dtype)
        self._bias = None if params.no_bias else self.method.weight_dtype
        self.fused = params if isinstance(params, EpilogueParams) else EpilogueParams()
        *positions, filters = self.method.result.shape
        self.matrix = Matrix(math.prod(positions), filters, dtype)
        self.last, self.has_gradient = last, last is None
        if not last or "x0" in last.batched:
            self.batched = ["data", "residual", *(last.batched if last else ())]

    @property
    def sliceable(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("output", *["data"] * self.method.reads_slices)

    def _epilogue(self, routine: Routine) -> Epilogue:
        return Epilogue(self.fused, self.matrix, routine, self.method.weight_dtype)

    def _tail_operands(self, routine: Routine) -> tuple[Map, ...] | None:
        """The formula's other operands, if they are such that the method can apply it."""
        assert self.last
        result = self.method.result.shape
        if routine.pass_ is not Pass.INFER or self.last.result.shape != result:
            return None
        maps = []
        for number, (shape, dtype) in enumerate(self.last.operands[1:], 1):
            if shape != result and not (
                math.prod(shape) == result[-1] and shape[-1:] == result[-1:]
            ):
                return None
            maps.append(Map(routine[f"x{number}"], dtype, per_filter=shape != result))
        return tuple(maps)

    def forward(self, routine: Routine) -> None:
        output, pitch, last = routine["output"], routine.pitches.get("output", 0), self.last
        tail = Tail(Map(output, self.matrix.dtype, pitch), routine["residual"], self.fused)
        if last is None:
            self._forward(routine, tail)
        elif (operands := self._tail_operands(routine)) is not None:
            y = Map(output, last.result.dtype, pitch)
            self._forward(routine, tail._replace(y=y, formula=last.formula, operands=operands))
        else:
            x0 = routine.allocate(self.matrix.nbytes)
            self._forward(routine, tail._replace(y=Map(x0, self.matrix.dtype)))
            others = [routine[f"x{number}"] for number in range(1, len(last.operands))]
            last.run(routine, [x0, *others, output], [0] * len(last.operands) + [pitch])

    def _forward(self, routine: Routine, tail: Tail) -> None:
        if routine.pass_ is Pass.INFER:
            return self._infer(routine, tail)
        inputs = (routine[name] for name in ("data", "weight", "bias"))
        convolved = routine["convolved"]
        if convolved == NOTHING:
            return self.method.forward_once(routine, tail, *inputs)
        self.method.forward_once(routine, Tail(Map(convolved, self.matrix.dtype)), *inputs)
        self._epilogue(routine).forward(convolved, tail.y.array)

    def _infer(self, routine: Routine, tail: Tail) -> None:
        """Packed weights, with any normalization folded in, come from a weight cache."""
        folds = routine["moments"] != NOTHING
        forward = self.method.forward(DTYPES["float32"] if folds else self._bias, tail)
        key = (self.method.params, self.method.data[-1], self.matrix.dtype, forward.format)
        blank = Routine(routine.inputs, routine.outputs, Pass.INFER)
        make = partial(self._packing, blank, forward)
        routine.start_with(_packing(_Packer((*key, thread_count()), make)))
        packed = Array(Space.CACHE)
        bias = packed.plus(whole_lines(forward.nbytes)) if folds else routine["bias"]
        x = Map(routine["data"], self.matrix.dtype, routine.pitches.get("data", 0))
        forward.run(routine, x, packed, bias)

    def _packing(self, routine: Routine, forward: Forward) -> Routine:
        """Fills the cache: with the weights, and after them the bias if it is folded."""
        folds, scales = routine["moments"] != NOTHING, NOTHING
        folding = (self.fused.eps, self.fused.fix_gamma) if folds else ()
        description = repr((self.method.weight_axes, forward.format, folding))
        nbytes = whole_lines(forward.nbytes) + 4 * self.matrix.channels * folds
        packed = routine.cache(nbytes, description, "weight", _FOLDED if folds else ())
        with routine.only_for(packed):
            if folds:
                bias = packed.plus(whole_lines(forward.nbytes))
                scales = self._epilogue(routine).fold(routine["bias"], bias)
            forward.pack(routine, routine["weight"], scales, packed)
        return routine

    def backward(self, routine: Routine) -> None:
        dy = self._through_epilogue(routine, self._epilogue(routine))
        if routine["d_bias"] != NOTHING and routine["moments"] == NOTHING:
            with routine.only_for(routine["d_bias"]):
                sum_rows(routine, self.matrix, dy, routine["d_bias"], self._bias)
        with routine.only_for(routine["d_weight"]), routine.reusing_scratch():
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
