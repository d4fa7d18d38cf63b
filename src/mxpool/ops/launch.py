"""What a backend hands back: native code that runs with no Python."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

ARRAYS, COUNTERS = 8, 65
#: The most pieces that a call's windows are cut into, and room for a total of each.
PIECES, SCRATCH_BYTES = 32, 32 * 512
#: A GPU's widest load. A launch may ask that every array start at a multiple of it.
VECTOR_BYTES = 16


class Launch(NamedTuple):
    #: The address of ``void entry(Call*)``, which every thread of a team calls once.
    entry: int
    #: The constants that `entry` reads. They may be copied anywhere, at any alignment of 8.
    job: bytes
    #: The largest team that is worth starting.
    max_threads: int
    #: Roughly how long one thread takes.
    microseconds: float
    #: Whether it honours `Call.add`.
    can_add: bool
    #: What a status from it means.
    failure: str = ""
    #: A C function and its argument, or zeros. Whoever keeps the launch calls it when done.
    release: tuple[int, int] = (0, 0)


class Call(ctypes.Structure):
    """One run of a launch. The bridge's `Call` has the same fields."""

    _fields_ = (
        ("job", ctypes.c_void_p),
        ("source", ctypes.c_void_p),
        ("result", ctypes.c_void_p),
        # The forward pass's arrays, for the passes that need them.
        ("x", ctypes.c_void_p),
        ("y", ctypes.c_void_p),
        ("argmax", ctypes.c_void_p),
        ("add", ctypes.c_int64),  # add to `result` instead of overwriting it
        ("stream", ctypes.c_void_p),  # on a GPU
        ("threads", ctypes.c_int64),
        ("status", ctypes.c_int64),  # starts at 0; anything else afterwards is a failure
        ("arrays", ctypes.c_void_p * ARRAYS),  # of a step in a routine
        ("counters", ctypes.c_int64 * COUNTERS),  # start at 0; threads count off their shares
        ("arrivals", ctypes.c_int64 * (PIECES // 2)),  # likewise, each window's pieces
        ("scratch", ctypes.c_void_p),  # aligned to 128 bytes
    )


#: The position of each field of a Call, in 8-byte words.
WORD = {name: getattr(Call, name).offset // 8 for name, *_ in Call._fields_}
