"""What a backend hands back: native code that runs with no Python."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

#: The most arrays of a call, and a counter for each of up to 64 threads.
ARRAYS, COUNTERS = 8, 64
#: The most splits that a call's reductions are cut into, and room for a total of each.
SPLITS, SCRATCH_BYTES = 32, 32 * 512
#: A GPU's widest load. A launch may ask that every array start at a multiple of it.
VECTOR_BYTES = 16


class Launch(NamedTuple):
    #: The address of ``void entry(Call*)``, which every thread of a team calls once.
    entry: int
    #: The kernel's arguments. They may be copied anywhere, at any alignment of 8.
    arguments: bytes
    #: The largest team that is worth starting.
    max_threads: int
    #: Roughly how long one thread takes.
    microseconds: float
    #: The error message for a call that ends with a nonzero status.
    failure: str = ""
    #: A C function and its argument, or zeros. Whoever keeps the launch calls it when done.
    release: tuple[int, int] = (0, 0)
    #: Roughly, the memory behind `release`, and that of a handle made from it.
    held_bytes: int = 0


class Call(ctypes.Structure):
    """One run of a launch. The bridge has the same struct, and `native/protocol.py` checks that."""

    _fields_ = (
        ("arguments", ctypes.c_void_p),
        ("handle", ctypes.c_void_p),  # see routine.Lazy
        ("add", ctypes.c_int64),  # add to the result instead of overwriting it
        ("stream", ctypes.c_void_p),  # on a GPU
        ("threads", ctypes.c_int64),
        ("status", ctypes.c_int64),  # starts at 0; anything else afterwards is a failure
        ("arrays", ctypes.c_void_p * ARRAYS),
        ("counters", ctypes.c_int64 * COUNTERS),  # start at 0; the shares of work taken so far
        (
            "arrivals",
            ctypes.c_int64 * (SPLITS // 2),
        ),  # start at 0; each reduction's finished splits
        ("scratch", ctypes.c_void_p),  # aligned to 128 bytes
    )


#: The position of each field of a Call, in 8-byte words.
WORD = {name: getattr(Call, name).offset // 8 for name, *_ in Call._fields_}
