"""Python and the kernels lay out the structs that they share alike."""

import ctypes

import host_gpu
import pytest

from mxpool.core.dtypes import DTYPES
from mxpool.ops.pooling.cuda import arguments, unpool
from mxpool.ops.pooling.problem import ARRAYS


class Arrays(ctypes.Structure):
    """As `Gpu.enqueue` passes them."""

    _fields_ = (*((name, ctypes.c_void_p) for name in ARRAYS), ("add", ctypes.c_int64))


def compile_checks(*structs):
    facts = [f"sizeof({each.__name__}) == {ctypes.sizeof(each)}" for each in structs]
    for struct in structs:
        for name, _ in struct._fields_:
            field, owner = getattr(struct, name), struct.__name__
            facts.append(f"__builtin_offsetof({owner}, {name}) == {field.offset}")
            facts.append(f"sizeof({owner}::{name}) == {field.size}")
    checks = "".join(f'static_assert({fact}, "{fact}");\n' for fact in facts)
    return host_gpu.compiled(checks + unpool.source("unpool", DTYPES["float32"]))


def test_every_field_has_the_same_offset_and_size():
    structs = [each for each in vars(arguments).values() if hasattr(each, "_fields_")]
    assert arguments.GpuArguments in structs
    assert compile_checks(Arrays, *structs).ptr


def test_swapped_fields_are_found():
    swapped = type(
        "Dimension", (ctypes.Structure,), {"_fields_": arguments.Dimension._fields_[::-1]}
    )
    with pytest.raises(AssertionError, match=r"offsetof\(Dimension, stride\) == 0"):
        compile_checks(swapped)
