"""A routine: the launches that make up one pass of an operator, and the arrays that each works on.

It is written once for a shape, and then run any number of times without Python.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from .launch import ARRAYS, Launch
from .layout import ceil_div

_CACHE_LINE = 64


class Pass(enum.IntEnum):
    """What a routine computes."""

    #: x -> y in predict mode.
    INFER = 0
    #: The same, with the hidden outputs that the gradient reads.
    RECORD = 1
    #: x -> y in train mode, with the hidden outputs.
    TRAIN = 2
    #: dy -> dx
    BACKWARD = 3
    #: dy -> dx after RECORD, for an operator whose modes differ.
    PREDICT_BACKWARD = 4
    #: ddx -> ddy, the gradient of BACKWARD with respect to dy.
    TANGENT = 5

    @property
    def is_backward(self) -> bool:
        return self in (Pass.BACKWARD, Pass.PREDICT_BACKWARD)


class Space(enum.IntEnum):
    """Where an array is."""

    NOWHERE = 0
    INPUT = 1
    #: Where to write an output. If it is unwanted, or is to be added to, this is a temporary.
    OUTPUT = 2
    #: The output itself, for a launch that adds to it when `Call.add` says so.
    TOTAL = 3
    SCRATCH = 4
    #: The weight cache: what was derived from the weights, for as long as they do not change.
    CACHE = 5


class When(enum.IntEnum):
    """When a step runs."""

    ALWAYS = 0
    #: By what the caller asks for one output: MXNet's `grad_req`.
    WANTED, ADDED, OVERWRITTEN = 1, 2, 3
    #: When the weight cache has to be filled.
    STALE = 4


class Array(NamedTuple):
    space: Space
    number: int = 0
    offset: int = 0  # in bytes

    def plus(self, nbytes: int) -> Array:
        return self._replace(offset=self.offset + nbytes)


#: A null pointer.
NOTHING = Array(Space.NOWHERE)


class Lazy(NamedTuple):
    """An object that is made when its step first runs, and is that step's `Call.handle`."""

    create: int = 0  # int create(void** handle, void* argument)
    argument: int = 0
    destroy: int = 0  # void destroy(void* handle)


class Step(NamedTuple):
    launch: Launch
    arrays: tuple[Array, ...]  # for `Call.arrays`
    when: When
    output: int  # that `when` is about
    lazy: Lazy


class CacheKey(NamedTuple):
    """What the weight cache is derived from."""

    #: Routines with the same description can share it.
    description: str = ""
    #: The input that it is stored with, and whose every change the engine counts.
    weight: int = 0
    #: Small inputs, which are compared by value.
    compared: tuple[int, ...] = ()


class Routine:
    #: The first input and the first output, whatever the pass calls them.
    source, result = Array(Space.INPUT), Array(Space.TOTAL)

    def __init__(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        pass_: Pass,
        format_: int = 0,
        may_add: bool = False,
    ) -> None:
        """`format_` is one of `Plan.formats`, and `may_add` whether a caller can ask to add."""
        self.inputs, self.outputs = inputs, outputs
        self.pass_, self.format, self.may_add = pass_, format_, may_add
        self._arrays = {name: Array(Space.INPUT, index) for index, name in enumerate(inputs)}
        self._arrays |= {name: Array(Space.OUTPUT, index) for index, name in enumerate(outputs)}
        self._condition = When.ALWAYS, 0
        self.steps: list[Step] = []
        self.sizes = {Space.SCRATCH: 0, Space.CACHE: 0}
        self.cache_key = CacheKey()

    def __getitem__(self, name: str) -> Array:
        """The input or output of this name, or NOTHING if the pass has none."""
        return self._arrays.get(name, NOTHING)

    def allocate(self, nbytes: int, space: Space = Space.SCRATCH) -> Array:
        start = self.sizes[space]
        self.sizes[space] += ceil_div(nbytes, _CACHE_LINE) * _CACHE_LINE
        return Array(space, offset=start)

    def run(self, launch: Launch, *arrays: Array, lazy: Lazy | None = None) -> None:
        assert len(arrays) <= ARRAYS
        self.steps.append(Step(launch, arrays, *self._condition, lazy or Lazy()))

    def uses(self, array: Array) -> bool:
        return any(each[:2] == array[:2] for step in self.steps for each in step.arrays)

    @contextmanager
    def only_if(self, when: When, output: Array) -> Iterator[None]:
        """The steps inside run only then."""
        outer, self._condition = self._condition, (when, output.number)
        yield
        self._condition = outer

    def only_for(self, array: Array) -> AbstractContextManager[None]:
        """The steps inside are skipped when nobody needs `array` to be written."""
        whens = {Space.OUTPUT: When.WANTED, Space.CACHE: When.STALE}
        return self.only_if(whens.get(array.space, When.ALWAYS), array)

    def cache_by(self, description: str, weight: str, compared: Sequence[str]) -> None:
        present = (self[name].number for name in compared if self[name] != NOTHING)
        self.cache_key = CacheKey(description, self[weight].number, tuple(present))
