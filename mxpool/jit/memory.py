"""Vector loads and stores that stay inside their buffers, and the conversions that go with them."""

from __future__ import annotations

from llvmlite import ir
from numba.core import cgutils

from . import vector as v
from .isa import target
from .vector import F16, F32, F64, I8, I16, I32, I64, Operand, Value, builder, each, where

ELEMENTS = {
    "float16": I16,
    "bfloat16": I16,
    "float32": F32,
    "float64": F64,
    "int8": I8,
    "uint8": I8,
    "int32": I32,
    "int64": I64,
}


def address(base: Value, element: ir.Type, *offsets: Operand) -> Value:
    """`base`, as a pointer to `element`, advanced by each offset in turn."""
    pointer = each(lambda x: builder().bitcast(x, element.as_pointer()), base)
    for offset in offsets:
        index = offset if isinstance(offset, Value) else v.constant(offset, I64)
        pointer = each(lambda x, i: builder().gep(x, [i]), pointer, index)
    return pointer


def advanced(pointer: Value, *offsets: Operand) -> Value:
    return address(pointer, pointer.type.pointee, *offsets)


def given(array: Value) -> Value:
    """Whether an optional array is there."""
    return array.cast("ptrtoint", I64) > 0


def local_array(element: ir.Type, count: int) -> Value:
    """Uninitialised memory that lasts until the kernel returns."""
    return Value(cgutils.alloca_once(builder(), element, count))


def clear(pointer: Value, nbytes: Value) -> None:
    cgutils.memset(builder(), address(pointer, I8).only, nbytes.only, 0)


def _as_vector(pointer: ir.Value, lanes: int) -> ir.Value:
    return builder().bitcast(pointer, v.shaped(pointer.type.pointee, lanes).as_pointer())


def load(pointer: Value, lanes: int = 0) -> Value:
    """A scalar, or a whole vector."""
    return each(lambda x: builder().load(_as_vector(x, lanes), align=1), pointer)


def word(base: Value, index: int, element: ir.Type = I64) -> Value:
    """Entry `index` of an array of 8-byte values."""
    return load(address(base, element, index))


def load_constant(pointer: Value, lanes: int = 0) -> Value:
    """As `load`, of what never changes, so that the compiler may move or repeat the load."""
    loaded = load(pointer, lanes)
    loaded.only.set_metadata("invariant.load", builder().module.add_metadata([]))
    return loaded


def promise_readable(loaded_pointer: Value, size: int) -> None:
    """Promise `size` readable bytes, so that loads may be hoisted out of loops and branches."""
    loaded_pointer.only.set_metadata("dereferenceable", builder().module.add_metadata([I64(size)]))


def store(pointer: Value, value: Value) -> None:
    each(lambda to, x: builder().store(x, _as_vector(to, value.lanes), align=1), pointer, value)


def stream(pointer: Value, value: Value) -> None:
    """Store whole, aligned vectors straight to memory, without first reading their cache lines."""
    hint = builder().module.add_metadata([I32(1)])

    def emit(to: ir.Value, x: ir.Value) -> None:
        size = value.lanes * v.bits(value.element) // 8
        builder().store(x, _as_vector(to, value.lanes), size).set_metadata("nontemporal", hint)

    each(emit, pointer, value)


def load_lanes(pointer: Value, lanes: int, count: Value | None) -> Value:
    """Vectors whose first `count` lanes are loaded, and whose others are 0. None loads all."""
    if count is None:
        return load(pointer, lanes)
    type_ = v.shaped(pointer.type.pointee, lanes)

    def masked(source: ir.Value, mask: ir.Value) -> ir.Value:
        name, zeros = f"llvm.masked.load.{v.type_name(type_)}.p0", ir.Constant(type_, None)
        return v.call(name, type_, _as_vector(source, lanes), I32(1), mask, zeros)

    def through_stack(source: ir.Value, mask: ir.Value) -> ir.Value:
        spare = cgutils.alloca_once(builder(), type_, zfill=True)
        _copy_lanes(builder().bitcast(spare, source.type), source, mask)
        return builder().load(spare)

    emit = masked if _can_mask(type_.element) else through_stack
    return each(emit, pointer, first_lanes(count, lanes))


def _store_masked(to: ir.Value, x: ir.Value, mask: ir.Value) -> None:
    name = f"llvm.masked.store.{v.type_name(x.type)}.p0"
    v.call(name, ir.VoidType(), x, _as_vector(to, x.type.count), I32(1), mask)


def store_lanes(pointer: Value, value: Value, count: Value | None) -> None:
    """Store the first `count` lanes, and touch nothing else. None stores all."""
    if count is None:
        return store(pointer, value)

    def through_stack(to: ir.Value, x: ir.Value, mask: ir.Value) -> None:
        spare = cgutils.alloca_once_value(builder(), x)
        _copy_lanes(to, builder().bitcast(spare, to.type), mask)

    emit = _store_masked if _can_mask(value.element) else through_stack
    each(emit, pointer, value, first_lanes(count, value.lanes))


def store_every_other(pointer: Value, value: Value) -> None:
    """Into the even elements, and leave the odd ones as they are."""
    spread = value.shuffle([lane // 2 for lane in range(2 * value.lanes)])
    mask = (v.iota(I32, spread.lanes) & 1) == 0
    each(_store_masked, pointer, spread, mask)


def fetch_increment(counter: Value) -> Value:
    """Add 1 and return the count before. What earlier threads stored is visible afterwards."""
    return Value(builder().atomic_rmw("add", counter.only, I64(1), "acq_rel"))


def prefetch(pointer: Value, level: int = 1, writing: bool = False) -> None:
    """Ask for these lines, in that level of cache. Any address will do: a prefetch cannot fault."""
    purpose, keep, data = I32(int(writing)), I32(4 - level), I32(1)
    bytes_ = address(pointer, I8)
    each(lambda x: v.call("llvm.prefetch.p0", ir.VoidType(), x, purpose, keep, data), bytes_)


def first_lanes(count: Value, lanes: int) -> Value:
    return v.iota(I32, lanes) < count


def _can_mask(element: ir.Type) -> bool:
    return v.bits(element) >= target().narrowest_mask


def _copy_lanes(to: ir.Value, source: ir.Value, mask: ir.Value) -> None:
    b = builder()
    flags = b.zext(b.bitcast(mask, ir.IntType(mask.type.count)), I32)
    count = b.cttz(b.not_(flags), v.I1(0))
    with cgutils.for_range(b, count) as loop:
        # An atomic load keeps this a loop. As a call to memcpy it would spill every vector.
        item = b.load_atomic(b.gep(source, [loop.index]), "monotonic", v.bits(to.type.pointee) // 8)
        b.store(item, b.gep(to, [loop.index]))


def decode(stored: Value, dtype: str, element: ir.Type) -> Value:
    """The numbers that `stored` stands for, as `element`."""
    if dtype == "bfloat16":
        stored = (stored.cast("zext", I32) << 16).cast("bitcast", F32)
    elif dtype == "float16":
        stored = stored.cast("bitcast", F16) if target().has_f16c else _half_to_float(stored)
    elif dtype == "uint8":
        stored = stored.cast("zext", I32)
    return stored.to(element)


def encode(value: Value, dtype: str, subnormals: bool = True) -> Value:
    """`value` as `dtype` stores it. Floats round to nearest even; integers keep their low bits.

    Without `subnormals` those may become 0, as they do in the processor's bfloat16 instructions.
    """
    if dtype == "bfloat16" and not subnormals and target().has_bfloat16:
        name, halves = "llvm.x86.avx512bf16.cvtneps2bf16.512", v.shaped(I16, value.lanes)
        return each(lambda x: v.call(name, halves, x), value)
    if dtype == "bfloat16":
        single = value.to(F32)
        raw = single.cast("bitcast", I32)
        rounded = (raw + 0x7FFF + ((raw >> 16) & 1)) >> 16
        return where(single.is_number(), rounded, 0x7FC0).to(I16)
    if dtype == "float16":
        single = value.to(F32)
        return single.to(F16).cast("bitcast", I16) if target().has_f16c else _float_to_half(single)
    element = ELEMENTS[dtype]
    if value.is_float and isinstance(element, ir.IntType):
        least = 0 if dtype == "uint8" else -(2 ** (element.width - 1))
        inside = v.minimum(v.maximum(value, least), least + 2**element.width - 1)
        value = v.round_to_even(inside).to(I32)
    return value.to(element)


# Without F16C, LLVM would call library functions that the process may not have. A float16 has an
# exponent bias of 15 and 10 fraction bits, against 127 and 23.
_REBIAS = (127 - 15) << 23


def _half_to_float(half: Value) -> Value:
    raw = half.cast("zext", I32)
    magnitude = raw & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = (magnitude.to(F32) * 2.0**-24).cast("bitcast", I32)
    result = where(magnitude < 0x400, subnormal, normal)
    result = where(magnitude >= 0x7C00, normal + _REBIAS, result)
    return (result | ((raw & 0x8000) << 16)).cast("bitcast", F32)


def _float_to_half(single: Value) -> Value:
    size = v.math("fabs", single)
    raw = size.cast("bitcast", I32)
    normal = (raw - _REBIAS + 0xFFF + ((raw >> 13) & 1)) >> 13
    subnormal = v.round_to_even(v.minimum(size, 1.0) * 2.0**24).to(I32)
    result = where(size < 2.0**-14, subnormal, v.minimum(normal, 0x7C00))
    result = where(size.is_number(), result, 0x7E00)
    return (result | ((single.cast("bitcast", I32) >> 16) & 0x8000)).to(I16)
