"""A routine: the launches that make up one pass of an operator, and the arrays that each works on.

It is written once for a shape, and then run any number of times without Python.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from .launch import ARRAYS, Launch
from .layout import ceil_div

CACHE_LINE = 64


def whole_lines(nbytes: int) -> int:
    """Rounded up to a multiple of the cache line."""
    return ceil_div(nbytes, CACHE_LINE) * CACHE_LINE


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
    #: A weight cache: what was derived from a weight, for as long as that does not change.
    CACHE = 5


class When(enum.IntEnum):
    """When a step runs."""

    ALWAYS = 0
    #: By what the caller asks for one output: MXNet's `grad_req`.
    WANTED, ADDED, OVERWRITTEN = 1, 2, 3
    #: When a weight cache has to be filled.
    STALE = 4


class Array(NamedTuple):
    space: Space
    number: int = 0
    offset: int = 0  # in bytes

    def plus(self, nbytes: int) -> Array:
        return Array(self.space, self.number, self.offset + nbytes) if nbytes else self


#: A null pointer.
NOTHING = Array(Space.NOWHERE)


class Lazy(NamedTuple):
    """An object that is made when its step first runs, and is that step's `Call.handle`."""

    create: int = 0  # int create(void** handle, void* argument)
    destroy: int = 0  # void destroy(void* handle)
    #: Gives a new argument to each who keeps the step, which they pass to the launch's `release`.
    argument: Callable[[], int] | None = None


class Step(NamedTuple):
    launch: Launch
    arrays: tuple[Array, ...]  # for `Call.arrays`
    when: When
    output: int  # or the weight cache, that `when` is about
    lazy: Lazy
    #: Steps of branch 1, then 2 and so on run side by side, each branch on one thread. A lower
    #: number than the last waits for them all. With 0, a step has the whole team.
    branch: int = 0

    def acquire(self) -> tuple[int, int]:
        """The function that its keeper must call when done, or 0, and the argument for that."""
        function, argument = self.launch.release
        return function, self.lazy.argument() if self.lazy.argument else argument


class Cache(NamedTuple):
    """A weight cache, and what it is derived from."""

    bytes: int
    #: Routines with the same description can share it.
    description: str
    #: The input that it is stored with, and whose every change the engine counts.
    weight: int
    #: Small inputs, which are compared by value.
    compared: tuple[int, ...]


class Turn(NamedTuple):
    """One run of a routine as a part of another. It overwrites its outputs."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    scratch: Array
    branch: int = 0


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
        self.scratch_bytes = self._allocated = 0
        #: Each with its number.
        self.caches: dict[Cache, int] = {}
        #: For each array that is some channels of a wider one: the channels of that.
        self.pitches: Mapping[str, int] = {}
        #: Those of `Plan.contained` and `Plan.views` that need no copy, being there already.
        self.in_place: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> Array:
        """The input or output of this name, or NOTHING if the pass has none."""
        return self._arrays.get(name, NOTHING)

    def allocate(self, nbytes: int) -> Array:
        start, self._allocated = self._allocated, self._allocated + whole_lines(nbytes)
        self.scratch_bytes = max(self.scratch_bytes, self._allocated)
        return Array(Space.SCRATCH, offset=start)

    @contextmanager
    def reusing_scratch(self) -> Iterator[None]:
        """What is allocated inside is for the steps inside alone."""
        before = self._allocated
        yield
        self._allocated = before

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

    def cache(self, nbytes: int, description: str, weight: str, compared: Sequence[str]) -> Array:
        present = (self[name].number for name in compared if self[name] != NOTHING)
        return self._numbered(Cache(nbytes, description, self[weight].number, tuple(present)))

    def _numbered(self, cache: Cache) -> Array:
        return Array(Space.CACHE, self.caches.setdefault(cache, len(self.caches)))

    def start_with(self, other: Routine) -> None:
        """For a routine with no steps yet, and another with the same inputs and outputs.

        Their scratch memory overlaps, so the other's steps must leave nothing there that is needed.
        """
        self.steps, self.caches = list(other.steps), dict(other.caches)
        self.scratch_bytes = max(self.scratch_bytes, other.scratch_bytes)

    def include(self, part: Routine, turns: Sequence[Turn]) -> None:
        """Adds the steps of a forward routine for each turn, after those that fill its caches."""
        known = len(self.caches)
        caches = [self._adopted(cache, turns[0].inputs) for cache in part.caches]
        filling: list[Step] = []
        others: list[Step] = []
        for turn in turns:
            places = ((NOTHING,), turn.inputs, turn.outputs, turn.outputs, (turn.scratch,), caches)
            for launch, arrays, when, output, lazy, branch in part.steps:
                stale = when is When.STALE and caches[output].space is Space.CACHE
                is_filled = stale and (caches[output].number < known or turn is not turns[0])
                if when is When.ADDED or is_filled:
                    continue
                moved = tuple([places[space][n].plus(offset) for space, n, offset in arrays])
                if stale:
                    filling.append(Step(launch, moved, when, caches[output].number, lazy))
                else:
                    others.append(Step(launch, moved, When.ALWAYS, 0, lazy, turn.branch or branch))
        self.steps += filling + others

    def _adopted(self, cache: Cache, inputs: Sequence[Array]) -> Array:
        """Where a part's weight cache goes. One of weights that a step computes cannot be kept."""
        weight, *compared = sources = [inputs[number] for number in (cache.weight, *cache.compared)]
        if any(each.space is not Space.INPUT for each in sources):
            return self.allocate(cache.bytes)
        numbers = tuple([each.number for each in compared])
        return self._numbered(Cache(cache.bytes, cache.description, weight.number, numbers))
