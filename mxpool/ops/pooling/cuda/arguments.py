"""The arguments of the CUDA kernels. `kernels/arguments.cuh` has the same structs."""

from __future__ import annotations

from ctypes import Structure, c_double, c_int32, c_int64, c_uint32, c_void_p


class Divider(Structure):
    """``n // divisor`` as ``((n * multiplier >> 32) + n) >> shift``, for n below 2**31."""

    _fields_ = (("divisor", c_uint32), ("multiplier", c_uint32), ("shift", c_uint32))

    def __init__(self, divisor: int) -> None:
        shift = (divisor - 1).bit_length()
        super().__init__(divisor, 2**32 * (2**shift - divisor) // divisor + 1, shift)


class Dimension(Structure):
    _fields_ = (("length", c_int32), ("stride", c_int32))


class AxisArguments(Structure):
    _fields_ = (
        ("runs", c_void_p),  # for TableWalk: a Run per group
        ("divisors", c_void_p),  # per output, unless they are all the same
        ("source", Dimension),
        ("target", Dimension),
        ("tile_groups", Divider),  # groups of targets in a tile
        ("groups", c_int32),  # groups of targets in a plane
        ("origin", c_int32),  # for Unrolled: the first source of group 0
        ("step", c_int32),  # for TableWalk: the distance between sources
        ("code_weight", c_int32),  # what one position adds to an argmax code
        ("team_bits", c_int32),  # log2 of the threads that split a window along this axis
    )


class BandLayout(Structure):
    """A plane's band `i` has `length` positions of axis 0, from ``origin + i * advance``."""

    _fields_ = (
        ("plane", c_int32),  # elements in a plane
        ("origin", c_int32),
        ("advance", c_int32),
        ("length", c_int32),
    )


class GpuArguments(Structure):
    _fields_ = (
        ("axes", AxisArguments * 3),
        ("divisor", c_double),  # if it is the same for every output
        ("source", BandLayout),
        ("target", BandLayout),
        ("bands", Divider),  # in a plane
        ("width", Divider),  # vectors in a slice of the channels
        ("slices", Divider),  # of the channels
        ("tile_planes", c_int32),
        ("last_tile", c_int32),
        ("last_planes", c_int32),  # planes in the last tile
        ("plane_tasks", c_int32),  # threads that one plane of a tile needs
        ("vectors", c_int32),  # at one position
        ("team_bits", c_int32),  # the sum over the axes
    )


class UnpoolArguments(Structure):
    """A column is one channel of one plane. `pooled` and `unpooled` are a plane's positions."""

    _fields_ = tuple((name, c_int64) for name in ("columns", "channels", "pooled", "unpooled"))
