"""Explicit vectors: arithmetic on `Value` emits LLVM instructions.

This code runs while a kernel is compiled (see `staging`), so Python loops and branches around it
cost nothing at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from llvmlite import ir
from numba.core import cgutils

from .isa import target

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

Integer = TypeVar("Integer", int, "Value")

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def builder() -> ir.IRBuilder:
    return _builder.get()


@contextmanager
def emitting_to(destination: ir.IRBuilder) -> Iterator[None]:
    token = _builder.set(destination)
    try:
        yield
    finally:
        _builder.reset(token)


def bits(element: ir.Type) -> int:
    return int(element.width if isinstance(element, ir.IntType) else element.intrinsic_name[1:])


def _binary(
    on_ints: str, on_floats: str = "", reflected: bool = False
) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = alike(other, self) if reflected else alike(self, other)
        return each(getattr(builder(), on_floats if a.is_float else on_ints), a, b)

    return method


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = alike(self, other)
        compare = builder().fcmp_ordered if a.is_float else builder().icmp_signed
        return each(lambda x, y: compare(symbol, x, y), a, b)

    return method


class Value:
    """One or more registers that all hold scalars or all hold vectors. An operation acts on each.

    Operands broadcast: a Python number to any type, a scalar to every lane, and one register to
    every register. Comparisons are false for NaN.
    """

    def __init__(self, *registers: ir.Value) -> None:
        self.registers = registers

    @property
    def type(self) -> ir.Type:
        return self.registers[0].type

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return int(self.type.count) if isinstance(self.type, ir.VectorType) else 0

    @property
    def element(self) -> ir.Type:
        return self.type.element if self.lanes else self.type

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    @property
    def only(self) -> ir.Value:
        (register,) = self.registers
        return register

    def __getitem__(self, index: int | slice) -> Value:
        chosen = self.registers[index]
        return Value(*chosen) if isinstance(index, slice) else Value(chosen)

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until run time; use where()")

    def __invert__(self) -> Value:
        return self ^ -1

    __add__ = __radd__ = _binary("add", "fadd")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", reflected=True)
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __truediv__ = _binary("", "fdiv")
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")  # of non-negative integers
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__: Any = _comparison("==")

    def below(self, limit: Value) -> Value:
        """Whether these integers are in ``range(limit)``."""
        return each(lambda x, y: builder().icmp_unsigned("<", x, y), *alike(self, limit))

    def is_number(self) -> Value:
        return each(lambda x: builder().fcmp_ordered("ord", x, x), self)

    def cast(self, instruction: str, element: ir.Type) -> Value:
        """Apply one of LLVM's conversion instructions to every lane."""
        to = shaped(element, self.lanes)
        return each(lambda x: getattr(builder(), instruction)(x, to), self)

    def to(self, element: ir.Type) -> Value:
        """The same numbers in another type. Integers are signed, and floats round towards 0."""
        if element == self.element:
            return self
        wider = bits(element) > bits(self.element)
        if isinstance(element, ir.IntType):
            return self.cast("fptosi" if self.is_float else "sext" if wider else "trunc", element)
        return self.cast(("fpext" if wider else "fptrunc") if self.is_float else "sitofp", element)

    def splat(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        blank = ir.Constant(shaped(self.type, lanes), ir.Undefined)
        first = each(lambda x: builder().insert_element(blank, x, I32(0)), self)
        return first.shuffle([0] * lanes)

    def lane(self, number: int) -> Value:
        return each(lambda x: builder().extract_element(x, I32(number)), self)

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """The lanes named by `order`; those of `other` are numbered after this value's."""
        mask = ir.Constant(shaped(I32, len(order)), list(order))
        second = self if other is None else other
        return each(lambda x, y: builder().shuffle_vector(x, y, mask), self, second)


Operand = Value | int | float


def shaped(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes else element


def constant(number: float, element: ir.Type, lanes: int = 0) -> Value:
    number = number if isinstance(element, ir.IntType) else float(number)
    return Value(ir.Constant(element, number)).splat(lanes)


def iota(element: ir.Type, lanes: int) -> Value:
    return Value(ir.Constant(shaped(element, lanes), list(range(lanes))))


def joined(values: Sequence[Value]) -> Value:
    """One value with the registers of all."""
    return Value(*(register for value in values for register in value.registers))


def each(emit: Callable[..., ir.Value], *operands: Value) -> Value:
    """Emit once per register."""
    count = max(len(operand.registers) for operand in operands)
    columns = [operand.registers * (count // len(operand.registers)) for operand in operands]
    return Value(*(emit(*registers) for registers in zip(*columns, strict=True)))


def alike(*operands: Operand) -> list[Value]:
    """The operands in one type: that of the vectors, if there are any, and then the widest."""
    known = [operand for operand in operands if isinstance(operand, Value)]
    model = max(known, key=lambda value: (value.lanes, bits(value.element)))
    values = (x if isinstance(x, Value) else constant(x, model.element) for x in operands)
    return [value.to(model.element).splat(model.lanes) for value in values]


def where(condition: Value, a: Operand, b: Operand) -> Value:
    x, y = (value.splat(condition.lanes) for value in alike(a, b))
    return each(builder().select, condition, x, y)


def opaque(scalar: Value) -> Value:
    """The same scalar, hidden from the optimiser: nothing computed from it can move above here."""
    signature = ir.FunctionType(scalar.type, [scalar.type])
    return each(lambda x: builder().asm(signature, "", "=r,0", [x], side_effect=True), scalar)


def minimum(a: Value, b: Operand) -> Value:
    return where(a < b, a, b)


def maximum(a: Value, b: Operand) -> Value:
    """`b` if either is NaN, as the instruction has it."""
    return where(a > b, a, b)


def round_up(size: Integer, step: int) -> Integer:
    """To a multiple of `step`, in Python or in staged code."""
    return (size + (step - 1)) // step * step


def type_name(type_: ir.Type) -> str:
    """As LLVM writes a type in the names of its intrinsics."""
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{type_.element.intrinsic_name}"
    return str(type_.intrinsic_name)


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder().module, signature, name)
    return builder().call(function, arguments)


def call_at(address: Value, result: ir.Type, *arguments: Value) -> Value:
    """Call the C function whose address is this integer."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = address.cast("inttoptr", signature.as_pointer())
    return Value(builder().call(function.only, [argument.only for argument in arguments]))


def math(name: str, first: Value, *rest: Operand) -> Value:
    """One of LLVM's lane-wise intrinsics, such as sqrt."""
    operands = alike(first, *rest)
    type_ = operands[0].type
    return each(lambda *xs: call(f"llvm.{name}.{type_name(type_)}", type_, *xs), *operands)


def dot_pairs(a: Value, b: Value, total: Value) -> Value:
    """Each int32 lane holds two bfloat16. Adds their two products to that lane of `total`."""
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return each(lambda *xs: call(name, total.type, *xs), total, a, b)


def across_lanes(operation: str, value: Value) -> Value:
    """One of LLVM's reductions of a vector of integers to a scalar, such as "or"."""
    name = f"llvm.vector.reduce.{operation}.{type_name(value.type)}"
    return each(lambda x: call(name, value.element, x), value)


def round_to_even(x: Value) -> Value:
    """For |x| below 2**22 (2**51 in float64): a sum this large has no fraction bits left."""
    shift = 1.5 * 2.0 ** (23 if x.element == F32 else 52)
    return (x + shift) - shift


def permute(index: Value, low: Value, high: Value | None = None) -> Value:
    """Lane `i` takes lane ``index[i]`` of `low`, or of `high` numbered after it.

    With `low` alone, indices wrap around. With both, one out of range takes any lane.
    """
    lanes, width = low.lanes, bits(low.element)
    if target().name == "AVX-512" and high is not None:
        name = f"llvm.x86.avx512.vpermi2var.{_suffix(low)}.512"
        return each(lambda a, i, b: call(name, low.type, a, i, b), low, index, high)
    if target().name == "AVX-512":
        name = f"llvm.x86.avx512.permvar.{_suffix(low, single=True)}.512"
        return each(lambda a, i: call(name, low.type, a, i), low, index)
    if high is not None:
        return where(index < lanes, permute(index, low), permute(index, high))
    if target().name == "AVX2":
        if width == 64:  # AVX2 permutes 32-bit lanes only, so move both halves
            index = (index << 1) * (2**32 + 1) + 2**32
        words = shaped(I32, 8)
        as_words = [each(lambda x: builder().bitcast(x, words), v) for v in (low, index)]
        moved = each(lambda a, i: call("llvm.x86.avx2.permd", words, a, i), *as_words)
        return each(lambda x: builder().bitcast(x, low.type), moved)
    # SSE has no permute by a register: pick among the broadcasts of each lane.
    result, index = low.shuffle([0] * lanes), index & (lanes - 1)
    for lane in range(1, lanes):
        result = where(index == lane, low.shuffle([lane] * lanes), result)
    return result


def _suffix(value: Value, single: bool = False) -> str:
    """As AVX-512's permutes name an element type."""
    names = {F32: ("ps", "sf"), F64: ("pd", "df"), I32: ("d", "si"), I64: ("q", "di")}
    return names[value.element][single]
