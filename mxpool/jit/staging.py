"""`staged`: call a function on `Value`s from a Numba kernel.

A staged function runs while its caller is compiled, and the instructions that it emits take the
place of the call. Kernels stay plain loops, and the vector code inside them is generic Python.

Arguments and results are Values, tuples of them (named or not), and `Static` objects; an argument
may also be a NamedTuple class. A kernel sees a lone int64 or boolean as Numba's own type, and any
other Value as an opaque one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.datamodel import default_manager
from numba.core.imputils import lower_constant
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model, typeof_impl

from .vector import I1, I64, Value, builder, emitting_to


class Static:
    """A hashable object that kernels pass around, and that exists only while they compile."""


class _StaticType(types.Dummy):
    def __init__(self, value: Static) -> None:
        self.value = value
        super().__init__(repr(value))


class _Registers(types.Type):
    def __init__(self, register: ir.Type, count: int) -> None:
        self.llvm = ir.ArrayType(register, count)
        super().__init__(f"Registers({self.llvm})")


register_model(_StaticType)(models.OpaqueModel)
typeof_impl.register(Static)(lambda value, _: _StaticType(value))
lower_constant(_StaticType)(lambda context, *_: context.get_dummy_value())
register_model(_Registers)(lambda dmm, type_: models.PrimitiveModel(dmm, type_, type_.llvm))


def _like(model: Any, items: Iterable[Any]) -> Any:
    """A tuple of the class `model`."""
    return model(*items) if hasattr(model, "_fields") else tuple(items)


def _typeof(tree: Any) -> types.Type:
    if tree is None:
        return types.none
    if isinstance(tree, Static):
        return _StaticType(tree)
    if isinstance(tree, tuple):
        return types.BaseTuple.from_types(list(map(_typeof, tree)), type(tree))
    native = {I64: types.int64, I1: types.boolean}.get(tree.type)
    return (
        native
        if native and len(tree.registers) == 1
        else _Registers(tree.type, len(tree.registers))
    )


def _from_numba(type_: types.Type, value: ir.Value) -> Any:
    if isinstance(type_, _StaticType):
        return type_.value
    if isinstance(type_, types.NamedTupleClass):
        return type_.instance_class
    if isinstance(type_, types.BaseTuple):
        items = (
            _from_numba(item, builder().extract_value(value, i)) for i, item in enumerate(type_)
        )
        return _like(getattr(type_, "instance_class", tuple), items)
    if isinstance(type_, _Registers):
        return Value(*(builder().extract_value(value, i) for i in range(type_.llvm.count)))
    return Value(value)


def _to_numba(context: Any, type_: types.Type, tree: Any) -> ir.Value:
    if tree is None or isinstance(tree, Static):
        return context.get_dummy_value()
    if isinstance(tree, tuple):
        items = [_to_numba(context, *item) for item in zip(type_, tree, strict=True)]
    elif isinstance(type_, _Registers):
        items = list(tree.registers)
    else:
        return tree.only
    result = ir.Constant(context.get_value_type(type_), ir.Undefined)
    for index, item in enumerate(items):
        result = builder().insert_value(result, item, index)
    return result


def _run(function: Callable[..., Any], to: ir.IRBuilder, types_: Any, values: Any) -> Any:
    with emitting_to(to):
        return function(*map(_from_numba, types_, values))


@cache
def _result_type(function: Callable[..., Any], arguments: tuple[types.Type, ...]) -> types.Type:
    """Found by running the function on a scrap module, unless it is declared to have none."""
    if function.__annotations__.get("return") == "None":
        return types.none
    llvm = [default_manager.lookup(type_).get_value_type() for type_ in arguments]
    scrap = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), llvm), "scrap")
    return _typeof(_run(function, ir.IRBuilder(scrap.append_basic_block()), arguments, scrap.args))


class _Staged:
    """Kernels call it as one of Numba's intrinsics, and other staged code calls it as it is."""

    def __init__(self, function: Callable[..., Any], as_intrinsic: Any) -> None:
        self.function, self.intrinsic = function, as_intrinsic

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def _typeof_staged(value: _Staged, _: Any) -> types.Type:
    return cpu_target.typing_context.resolve_value_type(value.intrinsic)


typeof_impl.register(_Staged, _typeof_staged)


def staged(function: Callable[..., Any]) -> Callable[..., Any]:
    def define(_: Any, *arguments: types.Type) -> Any:
        arguments = tuple(map(types.unliteral, arguments))
        result = _result_type(function, arguments)

        def emit(context: Any, to: ir.IRBuilder, _: Any, packed: list[ir.Value]) -> ir.Value:
            values = [to.extract_value(packed[0], i) for i in range(len(arguments))]
            tree = _run(function, to, arguments, values)
            with emitting_to(to):
                return _to_numba(context, result, tree)

        return result(types.StarArgTuple.from_types(arguments)), emit

    define.__name__ = function.__name__
    return _Staged(function, intrinsic(define))
