"""A list of C calls that Python writes, and a thread without the GIL replays.

Each run has its own variables, so a program can be shared between threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mxpool.core.launch import WORD, Launch

from . import memory
from . import vector as v
from .arguments import start_of
from .compiler import native
from .memory import word
from .staging import staged
from .vector import I32, I64, Value

_ARGUMENTS = 12  # the most that any call takes; C ignores those that a function does not declare
_MAX_SLOTS = 256
_STATUS, _CALL_WORDS = WORD["status"], WORD["counters"]


class Slot(NamedTuple):
    """A 64-bit variable of the running program, passed by value or by address."""

    number: int
    by_address: bool = False

    @property
    def address(self) -> Slot:
        return Slot(self.number, by_address=True)


Operand = int | Slot
#: A sequence is passed as the address of an array.
Argument = Operand | Sequence[Operand]


def field(name: str) -> Slot:
    """The first slots are a copy of the Call. `status` is copied back."""
    return Slot(WORD[name])


def array(index: int) -> Slot:
    return Slot(WORD["arrays"] + index)


class Program:
    """Calls into a library whose functions return 0, or else a status. The first status is kept."""

    def __init__(self, address_of: Callable[[str], int], failure: str) -> None:
        self._address_of, self._failure = address_of, failure
        self._slots: list[Operand] = []
        self._calls: list[list[Operand]] = []
        self._cleanup: list[list[Operand]] = []

    def slots(self, *values: Operand) -> list[Slot]:
        """Consecutive new slots with these initial values."""
        first = _CALL_WORDS + len(self._slots)
        self._slots += values
        return list(map(Slot, range(first, first + len(values))))

    def call(self, name: str, *arguments: Argument) -> None:
        self._calls.append(self._operands(name, arguments))

    def defer(self, name: str, *arguments: Argument) -> None:
        """Call a function at the end, before those that were deferred earlier."""
        self._cleanup.insert(0, self._operands(name, arguments))

    def create(self, kind: str, name: str, *arguments: Argument, into: Slot | None = None) -> Slot:
        """Call a function that makes a handle of this kind, and destroy the handle at the end."""
        handle = into or self.slots(0)[0]
        self.call(name, handle.address, *arguments)
        self.defer(f"{kind}_destroy", handle)
        return handle

    def _operands(self, name: str, arguments: Sequence[Argument]) -> list[Operand]:
        given = [a if isinstance(a, int | Slot) else self.slots(*a)[0].address for a in arguments]
        return [self._address_of(name), *given, *[0] * (_ARGUMENTS - len(given))]

    def launch(self) -> Launch:
        """Its arguments are two counts, then operands: the slots' initial values, and the calls."""
        assert _CALL_WORDS + len(self._slots) <= _MAX_SLOTS
        calls = self._calls + self._cleanup
        words = [(len(self._slots), len(calls))]
        words += [_encode(operand) for part in (self._slots, *calls) for operand in part]
        code = np.array(words, np.int64).tobytes()
        return Launch(native(_replay), code, 1, math.inf, failure=self._failure)


def _encode(operand: Operand) -> tuple[int, int]:
    """(0, a constant), (1, a slot) or (2, a slot whose address is meant)."""
    return (1 + operand.by_address, operand.number) if isinstance(operand, Slot) else (0, operand)


@staged
def _new_slots() -> Value:
    return memory.local_array(I64, _MAX_SLOTS)


@staged
def _get(base: Value, index: Value) -> Value:
    return memory.load(memory.address(base, I64, index))


@staged
def _set(base: Value, index: Value, value: Value) -> None:
    memory.store(memory.address(base, I64, index), value)


def _decode(code: Value, index: Value, slots: Value) -> Value:
    encoded = memory.address(code, I64, 2, 2 * index)
    kind, number = word(encoded, 0), word(encoded, 1)
    slot = memory.address(slots, I64, v.where(kind == 0, 0, number))
    indirect = v.where(kind == 1, memory.load(slot), slot.cast("ptrtoint", I64))
    return v.where(kind == 0, number, indirect)


_operand, _code_of = staged(_decode), staged(start_of)


@staged
def _invoke(code: Value, first: Value, slots: Value) -> Value:
    """Make the call whose operands start at `first`, and return its status."""
    function, *arguments = (_decode(code, first + i, slots) for i in range(1 + _ARGUMENTS))
    return v.call_at(function, I32, *arguments).to(I64)


def _replay(call: Any) -> None:
    code, slots = _code_of(call), _new_slots()
    own_slots, calls = _get(code, 0), _get(code, 1)
    for index in range(_CALL_WORDS):
        _set(slots, index, _get(call, index))
    for index in range(own_slots):
        _set(slots, _CALL_WORDS + index, _operand(code, index, slots))
    # After a failure the remaining calls get null handles, which the libraries refuse or ignore.
    for number in range(calls):
        status = _invoke(code, own_slots + number * (1 + _ARGUMENTS), slots)
        if _get(slots, _STATUS) == 0:
            _set(slots, _STATUS, status)
    _set(call, _STATUS, _get(slots, _STATUS))
