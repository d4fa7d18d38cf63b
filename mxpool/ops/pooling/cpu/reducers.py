"""What each pool type computes, forward and backward, as formulas on vectors.

To add a pool type, write its reducer and its gradient's, and name them in `reductions.py`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from mxpool.core.dtypes import DType
from mxpool.jit import vector as v
from mxpool.jit.vector import Value, where

from ..geometry import Axis
from ..reductions import Reduction
from .powers import power, root

State = tuple[Value, ...]
Tags = tuple[np.ndarray | None, np.ndarray | None]


class Position(Protocol):
    """A source or a target, as a reducer sees it."""

    @property
    def code_shift(self) -> Value:
        """What to add to an argmax code that comes from a tag."""

    @property
    def dtype(self) -> DType: ...

    def load(self, buffer: str, dtype: str | None = None) -> Value:
        """From one of `problem.ARRAYS`: numbers of the data's dtype, or integers of `dtype`."""

    def store(self, buffer: str, value: Value, dtype: str | None = None) -> None: ...

    def put(self, value: Value) -> None:
        """Write or add the result, as the call asks."""

    def tags(self) -> tuple[Value, Value]:
        """The entries of `Reducer.tags` for this row and this column."""

    def tag(self) -> Value:
        """The product of the `tags`, or their sum."""

    def codes_in_row(self, target_row: Value) -> tuple[Value, Value]:
        """The first argmax code of this window in one row of the input, and the span of them."""


@dataclass(frozen=True)
class Reducer:
    """The plain sum of a target's sources. Other reducers override the steps that differ:

    state = identity
    for each source:  state = extend(state, term(read(source), anchor(target)))
    write(target, state)

    The *anchor* is what a term needs to know of its target. To *stack* is to combine the rows of
    one column first, so that overlapping windows can share the result.
    """

    reduction: Reduction

    #: Whether a term is the same for every target, so rows can be combined before columns.
    separable: ClassVar[bool] = True
    #: Whether `column` and `stack` can do that all the same, which pays if windows overlap a lot.
    stackable: ClassVar[bool] = False
    #: Whether a stacked sample is a number, or a number and an argmax code.
    sample_parts: ClassVar[int] = 1
    #: Whether the axes' tags are numbers that multiply, or integers that add.
    tags_multiply: ClassVar[bool] = True
    #: Of `problem.ARRAYS`, those that it loads at a source, loads at a target, and writes.
    source_arrays: ClassVar[tuple[str, ...]] = ("source",)
    target_arrays: ClassVar[tuple[str, ...]] = ()
    results: ClassVar[tuple[str, ...]] = ("result",)

    @property
    def p(self) -> int:
        return self.reduction.p or 1

    def tags(self, axis: Axis) -> Tags:
        """Tables with an entry per source and per target of an axis, for `Position.tag`."""
        return None, None

    def identity(self, number: Value, index: Value) -> State:
        """Given zeros of both kinds, the state that no term has gone into."""
        return (number,)

    def read(self, source: Position) -> State:
        return (source.load("source"),)

    def anchor(self, target: Position) -> State:
        return ()

    def term(self, sample: State, anchor: State) -> State:
        return sample

    def extend(self, state: State, later: State) -> State:
        """Combine with terms that all come later in row-major order."""
        return (state[0] + later[0],)

    def prepend(self, state: State, earlier: State) -> State:
        """Combine with terms that all come earlier."""
        return self.extend(state, earlier)

    def merge(self, state: State, other: State) -> State:
        """Combine with terms in any order."""
        return self.extend(state, other)

    def write(self, target: Position, state: State) -> None:
        target.put(state[0])

    def with_codes_shifted(self, state: State, shift: Value) -> State:
        return state

    def column(self, source: Position, target_row: Value) -> State:
        """As `read`, for a sample that is first stacked with the others of its column."""
        return self.read(source)

    def stack(self, sample: State, below: State) -> State:
        return self.extend(sample, below)


class Average(Reducer):
    """y = sum(x) / divisor"""

    def tags(self, axis: Axis) -> Tags:
        return None, axis.divisor

    def write(self, target: Position, state: State) -> None:
        target.put(state[0] / target.tag())


class AverageGradient(Reducer):
    """dx = sum(dy / divisor)"""

    def tags(self, axis: Axis) -> Tags:
        return 1 / axis.divisor, None

    def read(self, source: Position) -> State:
        return (source.load("source") * source.tag(),)


class Max(Reducer):
    """y = max(x), which is NaN if any x is, and the lowest finite value if there is no x."""

    tags_multiply = False

    def tags(self, axis: Axis) -> Tags:
        return None, np.where(axis.taps.size > 0, 0, NO_TAPS)

    def identity(self, number: Value, index: Value) -> State:
        return (number - math.inf,)

    def extend(self, state: State, later: State) -> State:
        # Only the maximum waits for the state. A comparison of it would lengthen that chain.
        return (where(later[0].is_number(), v.maximum(later[0], state[0]), later[0]),)

    def write(self, target: Position, state: State) -> None:
        target.put(where(_has_no_taps(target), target.dtype.lowest, state[0]))


#: A tag that stays negative when the other axes' codes are added to it.
NO_TAPS = -(2**31)


def _has_no_taps(target: Position) -> Value:
    row, column = target.tags()
    return (row | column) < 0


def _beats(a: Value, b: Value) -> Value:
    return b.is_number() & ~(a <= b)


class ArgMax(Max):
    """As Max, and argmax = the code of the first x that equals y, or -1 if there is no x."""

    sample_parts = 2
    results = ("result", "argmax")

    def tags(self, axis: Axis) -> Tags:
        code = axis.codes
        return code, np.where(axis.taps.size > 0, code[axis.taps.first], NO_TAPS)

    def identity(self, number: Value, index: Value) -> State:
        return number - math.inf, index

    def read(self, source: Position) -> State:
        return source.load("source"), source.tag()

    def extend(self, state: State, later: State) -> State:
        return select(_beats(later[0], state[0]), later, state)

    def prepend(self, state: State, earlier: State) -> State:
        return self.extend(earlier, state)

    def merge(self, state: State, other: State) -> State:
        earlier_tie = ~_beats(state[0], other[0]) & (other[1] < state[1])
        return select(_beats(other[0], state[0]) | earlier_tie, other, state)

    def write(self, target: Position, state: State) -> None:
        super().write(target, state)
        # -inf never beats the identity. If it is the maximum, every tap ties and the first wins.
        code = where(state[0] == -math.inf, target.tag(), state[1])
        code = code + target.code_shift
        target.store("argmax", where(_has_no_taps(target), -1, code), self.reduction.argmax_dtype)

    def with_codes_shifted(self, state: State, shift: Value) -> State:
        return state[0], state[1] + shift


def select(condition: Value, a: State, b: State) -> State:
    return tuple(where(condition, x, y) for x, y in zip(a, b, strict=True))


class MaxGradient(Reducer):
    """dx = sum(dy of the windows whose argmax is this input's code)"""

    separable: ClassVar[bool] = False
    stackable: ClassVar[bool] = True
    sample_parts = 2
    tags_multiply = False
    source_arrays = ("source", "argmax")

    def tags(self, axis: Axis) -> Tags:
        code = axis.codes
        return code[axis.taps.first], code

    def read(self, source: Position) -> State:
        return source.load("source"), self._argmax(source)

    def anchor(self, target: Position) -> State:
        return (self._code(target),)

    def term(self, sample: State, anchor: State) -> State:
        return (where(sample[1] == anchor[0], sample[0], -0.0),)  # adding -0.0 is a masked add

    # Windows over the same columns that win in the same row win at the same input, which is that
    # row's first maximum. So their gradients can be added before that input is known.

    def column(self, source: Position, target_row: Value) -> State:
        dy, argmax = self.read(source)
        first, span = source.codes_in_row(target_row)
        wins = self._stored(argmax - first - source.code_shift).below(span)
        return where(wins, dy, -0.0), where(wins, argmax, -1)

    def stack(self, sample: State, below: State) -> State:
        return sample[0] + below[0], v.maximum(sample[1], below[1])

    def _stored(self, code: Value) -> Value:
        return code & 0xFF if self.reduction.argmax_dtype == "uint8" else code

    def _argmax(self, output: Position) -> Value:
        return output.load("argmax", self.reduction.argmax_dtype)

    def _code(self, input_: Position) -> Value:
        return self._stored(input_.tag() + input_.code_shift)


class MaxTangent(MaxGradient):
    """ddy = ddx at the argmax"""

    stackable = False

    def tags(self, axis: Axis) -> Tags:
        return axis.codes, None

    def read(self, source: Position) -> State:
        return source.load("source"), self._code(source)

    def anchor(self, target: Position) -> State:
        return (self._argmax(target),)


class Lp(Reducer):
    """y = the real p-th root of sum(x ** p), for p > 1"""

    def read(self, source: Position) -> State:
        return (power(source.load("source"), self.p),)

    def write(self, target: Position, state: State) -> None:
        (total,) = state
        target.put(v.math("sqrt", total) if self.p == 2 else root(total, self.p, target.dtype))


class LpGradient(Reducer):
    """dx = sum(dy * (x / y) ** (p - 1)), over the windows whose y is not 0"""

    separable = False

    def read(self, source: Position) -> State:
        return source.load("source"), source.load("y")

    def anchor(self, target: Position) -> State:
        return (target.load("x"),)

    def term(self, sample: State, anchor: State) -> State:
        (dy, y), (x,) = sample, anchor
        return (where(y == 0, 0, dy * power(x / y, self.p - 1)),)


class L2Gradient(Reducer):
    """dx = x * sum(dy / y). Only for p = 2 is there no risk that the factors overflow."""

    source_arrays = ("source", "y")
    target_arrays = ("x",)

    def read(self, source: Position) -> State:
        y = source.load("y")
        return (where(y == 0, 0, source.load("source") / y),)

    def write(self, target: Position, state: State) -> None:
        target.put(where(state[0] == 0, 0, state[0] * target.load("x")))


def _family(reducer: type[Reducer]) -> list[type[Reducer]]:
    return [reducer, *(each for child in reducer.__subclasses__() for each in _family(child))]


_REDUCERS = {"Sum": Reducer} | {reducer.__name__: reducer for reducer in _family(Reducer)}


def reducer_for(reduction: Reduction) -> Reducer:
    if reduction == Reduction("LpGradient", 2):
        return L2Gradient(reduction)
    return _REDUCERS[reduction.name](reduction)
