"""Prefetching for a kernel that does not walk its data in the order of memory."""

from __future__ import annotations

from mxpool.core.routine import CACHE_LINE

from . import memory
from . import vector as v
from .control import Variable, counting
from .vector import I8, Value


class Stream:
    """Some bytes that are fetched into the second cache in order, an equal part on each turn.

    Main memory gives twice as much in order as it does to strided reads.
    """

    def __init__(self, start: Value, nbytes: Value, turns: Value) -> None:
        self._next, self._step = Variable(memory.address(start, I8)), nbytes // v.maximum(turns, 1)

    def turn(self) -> None:
        with counting(0, self._step, CACHE_LINE, unroll=False) as offset:
            memory.prefetch(memory.advanced(self._next.value, offset), level=2)
        self._next.value = memory.advanced(self._next.value, self._step)
