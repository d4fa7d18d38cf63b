"""A list of oneDNN calls that Python writes, and a thread without the GIL replays.

A program creates and destroys its own handles each time that it runs, so it can be shared between
threads and dropped at any time. oneDNN's primitive cache keeps the generated code between runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ..cpu import memory
from ..cpu import vector as v
from ..cpu.compiler import native
from ..cpu.site import word
from ..cpu.staging import staged
from ..cpu.vector import I32, I64, Value
from ..launch import WORD, Launch
from . import library

_ARGUMENTS = 12  # the most that any call takes; C ignores those that a function does not declare
_MAX_SLOTS = 96
_JOB, _SOURCE, _RESULT, _STATUS = (WORD[name] for name in ("job", "source", "result", "status"))


class Slot(NamedTuple):
    """A 64-bit variable of the running program, passed by value or by address."""

    number: int
    by_address: bool = False

    @property
    def address(self) -> Slot:
        return Slot(self.number, by_address=True)


Argument = int | Slot | Sequence[int]


class Program:
    #: The call's buffers.
    source, result = Slot(0), Slot(1)

    def __init__(self) -> None:
        self._slots = [0, 0]
        self._calls: list[list[int]] = []
        self._cleanup: list[list[int]] = []

    def slots(self, *values: int) -> list[Slot]:
        """Consecutive new slots with these initial values."""
        self._slots += values
        return list(map(Slot, range(len(self._slots) - len(values), len(self._slots))))

    def call(self, name: str, *arguments: Argument) -> None:
        self._calls.append(self._encode(name, arguments))

    def create(self, kind: str, name: str, *arguments: Argument, into: Slot | None = None) -> Slot:
        """Call a function that makes a handle of this kind, and destroy the handle at the end."""
        handle = into or self.slots(0)[0]
        self.call(name, handle.address, *arguments)
        self._cleanup.insert(0, self._encode(f"{kind}_destroy", [handle]))
        return handle

    def _encode(self, name: str, arguments: Sequence[Argument]) -> list[int]:
        """The function, then (kind, number) per argument: 0 a constant, 1 a slot, 2 its address."""
        words = [library.function(name)]
        for argument in [*arguments, *[0] * (_ARGUMENTS - len(arguments))]:
            if isinstance(argument, int):
                words += [0, argument]
            else:
                slot = argument if isinstance(argument, Slot) else self.slots(*argument)[0].address
                words += [1 + slot.by_address, slot.number]
        return words

    def launch(self) -> Launch:
        calls = self._calls + self._cleanup
        slots = self._slots + [0] * (_MAX_SLOTS - len(self._slots))
        assert len(slots) == _MAX_SLOTS
        job = np.concatenate([[len(calls)], slots, *calls], dtype=np.int64).tobytes()
        return Launch(_entry(), job, 1, math.inf, can_add=False)  # oneDNN starts its own team


@staged
def _new_slots() -> Value:
    return Value(cgutils.alloca_once(v.builder(), I64, _MAX_SLOTS))


@staged
def _get(base: Value, index: Value) -> Value:
    return memory.load(memory.address(base, I64, index))


@staged
def _set(base: Value, index: Value, value: Value) -> None:
    memory.store(memory.address(base, I64, index), value)


@staged
def _job_of(call: Value) -> Value:
    return word(call, _JOB, I64.as_pointer())


@staged
def _invoke(job: Value, number: Value, slots: Value) -> Value:
    """Make the program's call of this number, and return oneDNN's status."""
    encoded = memory.address(job, I64, 1 + _MAX_SLOTS, number * (1 + 2 * _ARGUMENTS))
    arguments = []
    for index in range(_ARGUMENTS):
        kind, operand = word(encoded, 1 + 2 * index), word(encoded, 2 + 2 * index)
        slot = memory.address(slots, I64, v.where(kind == 0, 0, operand))
        indirect = v.where(kind == 1, memory.load(slot), slot.cast("ptrtoint", I64))
        arguments.append(v.where(kind == 0, operand, indirect).only)
    function = word(encoded, 0, ir.FunctionType(I32, [I64] * _ARGUMENTS).as_pointer())
    return Value(v.builder().call(function.only, arguments)).to(I64)


def _replay(call: Any) -> None:
    job, slots = _job_of(call), _new_slots()
    for index in range(_MAX_SLOTS):
        _set(slots, index, _get(job, 1 + index))
    _set(slots, 0, _get(call, _SOURCE))
    _set(slots, 1, _get(call, _RESULT))
    # After a failure the remaining calls get null handles, which oneDNN refuses or ignores.
    for number in range(_get(job, 0)):
        status = _invoke(job, number, slots)
        if _get(call, _STATUS) == 0:
            _set(call, _STATUS, status)


@cache
def _entry() -> int:
    return native(_replay)
