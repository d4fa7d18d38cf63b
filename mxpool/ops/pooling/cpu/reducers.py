"""What each pool type computes, forward and backward, as formulas on vectors.

To add a pool type, write its reducer and its gradient's, list them in `_REDUCERS`, and
name them in `reductions.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from mxpool.jit import vector as v
from mxpool.jit.vector import Value, where

from ..geometry import Axis
from ..reductions import Reduction
from .powers import power, root
from .site import Site

State = tuple[Value, ...]
Tags = tuple[np.ndarray | None, np.ndarray | None]


@dataclass(frozen=True)
class Reducer:
    """The plain sum of a target's sources. Other reducers override the steps that differ:

    state = identity
    for each source:  state = extend(state, term(read(source), anchor(target)))
    write(target, state)
    """

    #: Whether a term is the same for every target, so rows can be combined before columns.
    separable: ClassVar[bool] = True
    #: Whether `column` and `stack` can do that all the same, which pays if windows overlap a lot.
    splits: ClassVar[bool] = False
    #: Whether rounding error grows with the number of terms.
    sums: ClassVar[bool] = True
    #: Whether a stacked sample is a number, or a number and a key.
    sample_parts: ClassVar[int] = 1
    #: Whether the axes' tags are numbers that multiply, or integers that add.
    tags_multiply: ClassVar[bool] = True

    @property
    def accumulator(self) -> str | None:
        """A type to compute in, if the dtype's own is too narrow."""
        return None

    def tags(self, axis: Axis) -> Tags:
        """Tables with an entry per source and per target of an axis, for `Site.tag`."""
        return None, None

    def identity(self, number: Value, index: Value) -> State:
        """Given zeros of both kinds, the state that no term has gone into."""
        return (number,)

    def read(self, source: Site) -> State:
        return (source.load("source"),)

    def anchor(self, target: Site) -> State:
        return ()

    def term(self, sample: State, anchor: State) -> State:
        return sample

    def extend(self, state: State, later: State) -> State:
        """Combine with terms that all come later in row-major order."""
        return (state[0] + later[0],)

    def merge(self, state: State, other: State) -> State:
        """Combine with terms in any order."""
        return self.extend(state, other)

    def write(self, target: Site, state: State) -> None:
        target.put(state[0])

    def with_keys_shifted(self, state: State, shift: Value) -> State:
        return state

    def column(self, source: Site, target_row: Value) -> State:
        """As `read`, for a sample that is first stacked with the others of its column."""
        return self.read(source)

    def stack(self, sample: State, below: State) -> State:
        return self.extend(sample, below)


@dataclass(frozen=True)
class Average(Reducer):
    """y = sum(x) / divisor"""

    def tags(self, axis: Axis) -> Tags:
        return None, axis.divisor

    def write(self, target: Site, state: State) -> None:
        target.put(state[0] / target.tag())


@dataclass(frozen=True)
class AverageGradient(Reducer):
    """dx = sum(dy / divisor)"""

    def tags(self, axis: Axis) -> Tags:
        return 1 / axis.divisor, None

    def read(self, source: Site) -> State:
        return (source.load("source") * source.tag(),)


@dataclass(frozen=True)
class Max(Reducer):
    """y = max(x), which is NaN if any x is, and the lowest finite value if there is no x."""

    sums = False
    tags_multiply = False

    def tags(self, axis: Axis) -> Tags:
        return None, np.where(axis.taps.size > 0, 0, NO_TAPS)

    def identity(self, number: Value, index: Value) -> State:
        return (number - math.inf,)

    def extend(self, state: State, later: State) -> State:
        # Only the maximum waits for the state. A comparison of it would lengthen that chain.
        return (where(later[0].is_number(), v.maximum(later[0], state[0]), later[0]),)

    def write(self, target: Site, state: State) -> None:
        target.put(where(_has_no_taps(target), target.dtype.lowest, state[0]))


#: A tag that stays negative when the other axes' keys are added to it.
NO_TAPS = -(2**31)


def _has_no_taps(target: Site) -> Value:
    row, column = target.tags()
    return (row | column) < 0


def _beats(a: Value, b: Value) -> Value:
    return b.is_number() & ~(a <= b)


@dataclass(frozen=True)
class ArgMax(Max):
    """As Max, and argmax = the key of the first x that equals y, or -1 if there is no x."""

    argmax_dtype: str

    sample_parts = 2

    def tags(self, axis: Axis) -> Tags:
        key = axis.codes
        return key, np.where(axis.taps.size > 0, key[axis.taps.first], NO_TAPS)

    def identity(self, number: Value, index: Value) -> State:
        return number - math.inf, index

    def read(self, source: Site) -> State:
        return source.load("source"), source.tag()

    def extend(self, state: State, later: State) -> State:
        return select(_beats(later[0], state[0]), later, state)

    def merge(self, state: State, other: State) -> State:
        earlier_tie = ~_beats(state[0], other[0]) & (other[1] < state[1])
        return select(_beats(other[0], state[0]) | earlier_tie, other, state)

    def write(self, target: Site, state: State) -> None:
        super().write(target, state)
        # -inf never beats the identity. If it is the maximum, every tap ties and the first wins.
        key = where(state[0] == -math.inf, target.tag(), state[1])
        key = key + target.key_shift
        target.store("argmax", where(_has_no_taps(target), -1, key), self.argmax_dtype)

    def with_keys_shifted(self, state: State, shift: Value) -> State:
        return state[0], state[1] + shift


def select(condition: Value, a: State, b: State) -> State:
    return tuple(where(condition, x, y) for x, y in zip(a, b, strict=True))


@dataclass(frozen=True)
class MaxGradient(Reducer):
    """dx = sum(dy of the windows whose argmax is this input's key)"""

    argmax_dtype: str

    separable: ClassVar[bool] = False
    splits: ClassVar[bool] = True
    sample_parts = 2
    tags_multiply = False

    def tags(self, axis: Axis) -> Tags:
        key = axis.codes
        return key[axis.taps.first], key

    def read(self, source: Site) -> State:
        return source.load("source"), self._argmax(source)

    def anchor(self, target: Site) -> State:
        return (self._key(target),)

    def term(self, sample: State, anchor: State) -> State:
        return (where(sample[1] == anchor[0], sample[0], -0.0),)  # adding -0.0 is a masked add

    # Windows over the same columns that win in the same row win at the same input, which is that
    # row's first maximum. So their gradients can be added before that input is known.

    def column(self, source: Site, target_row: Value) -> State:
        dy, argmax = self.read(source)
        _, first_column = source.tags()
        distance = argmax - (first_column + source.work.table("target_row_tag", target_row))
        distance = distance - source.key_shift
        wins = self._stored(distance).below(source.work.job.key_span)
        return where(wins, dy, -0.0), where(wins, argmax, -1)

    def stack(self, sample: State, below: State) -> State:
        return sample[0] + below[0], v.maximum(sample[1], below[1])

    def _stored(self, key: Value) -> Value:
        return key & 0xFF if self.argmax_dtype == "uint8" else key

    def _argmax(self, output: Site) -> Value:
        return output.load("argmax", self.argmax_dtype)

    def _key(self, input_: Site) -> Value:
        return self._stored(input_.tag() + input_.key_shift)


@dataclass(frozen=True)
class MaxTangent(MaxGradient):
    """ddy = ddx at the argmax"""

    splits = False

    def tags(self, axis: Axis) -> Tags:
        return axis.codes, None

    def read(self, source: Site) -> State:
        return source.load("source"), self._key(source)

    def anchor(self, target: Site) -> State:
        return (self._argmax(target),)


@dataclass(frozen=True)
class Lp(Reducer):
    """y = the real p-th root of sum(x ** p), for p > 1"""

    p: int

    @property
    def accumulator(self) -> str | None:
        return "float64" if self.p > 2 else None  # ordinary values overflow float32 as p grows

    def read(self, source: Site) -> State:
        return (power(source.load("source"), self.p),)

    def write(self, target: Site, state: State) -> None:
        (total,) = state
        target.put(v.math("sqrt", total) if self.p == 2 else root(total, self.p, target.dtype))


@dataclass(frozen=True)
class LpGradient(Reducer):
    """dx = sum(dy * (x / y) ** (p - 1)), over the windows whose y is not 0"""

    p: int

    separable = False

    def read(self, source: Site) -> State:
        return source.load("source"), source.load("y")

    def anchor(self, target: Site) -> State:
        return (target.load("x"),)

    def term(self, sample: State, anchor: State) -> State:
        (dy, y), (x,) = sample, anchor
        return (where(y == 0, 0, dy * power(x / y, self.p - 1)),)


@dataclass(frozen=True)
class L2Gradient(Reducer):
    """dx = x * sum(dy / y). Only for p = 2 is there no risk that the factors overflow."""

    def read(self, source: Site) -> State:
        y = source.load("y")
        return (where(y == 0, 0, source.load("source") / y),)

    def write(self, target: Site, state: State) -> None:
        target.put(where(state[0] == 0, 0, state[0] * target.load("x")))


_REDUCERS: dict[str, Callable[..., Reducer]] = {"Sum": Reducer} | {
    reducer.__name__: reducer
    for reducer in (Average, AverageGradient, Max, ArgMax, MaxGradient, MaxTangent, Lp, LpGradient)
}


def reducer_for(reduction: Reduction) -> Reducer:
    if reduction == Reduction("LpGradient", 2):
        return L2Gradient()
    return _REDUCERS[reduction.name](*filter(None, (reduction.p, reduction.argmax_dtype)))
