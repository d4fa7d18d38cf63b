"""A kernel's run-time constants. `kernels/job.cuh` has the same structs."""

from __future__ import annotations

from ctypes import Structure, c_double, c_int32, c_uint32, c_void_p


class Divider(Structure):
    """``n // divisor`` as ``((n * multiplier >> 32) + n) >> shift``, for n below 2**31."""

    _fields_ = (("divisor", c_uint32), ("multiplier", c_uint32), ("shift", c_uint32))

    def __init__(self, divisor: int) -> None:
        shift = (divisor - 1).bit_length()
        super().__init__(divisor, 2**32 * (2**shift - divisor) // divisor + 1, shift)


class Extent(Structure):
    _fields_ = (("length", c_int32), ("stride", c_int32))


class Axis(Structure):
    _fields_ = (
        ("runs", c_void_p),  # for Walks, per group: first source, sources, first target, targets
        ("divisors", c_void_p),  # per output, unless they are all the same
        ("source", Extent),
        ("target", Extent),
        ("tile_groups", Divider),  # groups of targets in a tile
        ("groups", c_int32),  # and in a plane
        ("origin", c_int32),  # for Patches: the first source of group 0
        ("step", c_int32),  # for Walks: the distance between sources
        ("key_weight", c_int32),
        ("team_bits", c_int32),  # log2 of the threads that share a window's length
    )


class Band(Structure):
    """Band `i` has `length` positions of the first axis, from ``origin + i * advance``."""

    _fields_ = (
        ("plane", c_int32),  # elements in a plane
        ("origin", c_int32),
        ("advance", c_int32),
        ("length", c_int32),
    )


class Job(Structure):
    _fields_ = (
        ("axes", Axis * 3),
        ("divisor", c_double),  # if it is the same for every output
        ("source", Band),
        ("target", Band),
        ("bands", Divider),  # in a plane
        ("width", Divider),  # vectors in a slice of the channels
        ("slices", Divider),
        ("tile_planes", c_int32),
        ("last_tile", c_int32),
        ("last_planes", c_int32),
        ("plane_items", c_int32),  # threads that one plane of a tile needs
        ("vectors", c_int32),  # at one position
        ("team_bits", c_int32),  # the sum over the axes
    )
