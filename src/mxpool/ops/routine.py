"""A routine: the launches that make up one pass of a layer, and the arrays that each works on.

`bridge/layer.h` mirrors the enumerations here, and `bridge/routine.cc` runs the steps in order.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .launch import ARRAYS, Launch

_CACHE_LINE = 64


class Mode(enum.IntEnum):
    """How a forward pass is run. Its gradient is taken in the same mode."""

    #: Predict mode, and no hidden output is wanted.
    INFER = 0
    #: Predict mode, with hidden outputs for a gradient.
    RECORD = 1
    TRAIN = 2


class Space(enum.IntEnum):
    NOWHERE = 0
    INPUT = 1
    #: Where to write an output. If it is unwanted, or is to be added to, this is a temporary.
    OUTPUT = 2
    #: An output that is to be added to.
    TOTAL = 3
    SCRATCH = 4
    #: Memory that keeps what was derived from the weights for as long as they do not change.
    KEPT = 5


class Array(NamedTuple):
    space: Space
    number: int = 0
    offset: int = 0  # in bytes

    def plus(self, nbytes: int) -> Array:
        return self._replace(offset=self.offset + nbytes)


#: A null pointer.
NOTHING = Array(Space.NOWHERE)


class Lazy(NamedTuple):
    """A handle that is made when its step first runs, and is that step's `Call.source`."""

    create: int = 0  # int create(void** handle, void* argument)
    argument: int = 0
    destroy: int = 0  # void destroy(void* handle)


class Step(NamedTuple):
    launch: Launch
    arrays: tuple[Array, ...]  # for `Call.arrays`
    #: It runs only if this output is wanted, this total is added to, or the kept memory is stale.
    condition: Array
    lazy: Lazy


class Keeping(NamedTuple):
    """What the kept memory is derived from."""

    #: Routines with the same recipe can share it.
    recipe: str = ""
    #: The input that it stays with, and whose every change the engine counts.
    weight: int = 0
    #: Small inputs, which are compared by value.
    compared: tuple[int, ...] = ()


class Routine:
    def __init__(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._arrays = {name: Array(Space.INPUT, index) for index, name in enumerate(inputs)}
        self._arrays |= {name: Array(Space.OUTPUT, index) for index, name in enumerate(outputs)}
        self._condition = NOTHING
        self.steps: list[Step] = []
        self.sizes = {Space.SCRATCH: 0, Space.KEPT: 0}
        self.keeping = Keeping()

    def __getitem__(self, name: str) -> Array:
        """The input or output of this name, or NOTHING if the layer has none."""
        return self._arrays.get(name, NOTHING)

    def allocate(self, nbytes: int, space: Space = Space.SCRATCH) -> Array:
        start = self.sizes[space]
        self.sizes[space] += -(-nbytes // _CACHE_LINE) * _CACHE_LINE
        return Array(space, offset=start)

    def run(self, launch: Launch, *arrays: Array, lazy: Lazy | None = None) -> None:
        assert len(arrays) <= ARRAYS
        self.steps.append(Step(launch, arrays, self._condition, lazy or Lazy()))

    @contextmanager
    def only_for(self, array: Array) -> Iterator[None]:
        """The steps inside are skipped when nobody needs `array` to be written."""
        outer, self._condition = self._condition, array
        yield
        self._condition = outer

    def keep(self, recipe: str, weight: str, compared: Sequence[str]) -> None:
        present = (self[name].number for name in compared if self[name] != NOTHING)
        self.keeping = Keeping(recipe, self[weight].number, tuple(present))
