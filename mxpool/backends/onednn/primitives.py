"""oneDNN primitives as the steps of a routine.

A primitive is described while Python plans, which settles its formats and sizes. Its code is
generated only when its step first runs, so inference never pays for the gradients.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping
from typing import Any

from mxpool.core.dtypes import DType
from mxpool.core.errors import OperatorError
from mxpool.core.launch import Launch
from mxpool.core.layout import Shape
from mxpool.core.routine import NOTHING, Array, Lazy, Routine
from mxpool.jit.program import Program, Slot, array, field

from . import library as dnnl

_TYPES = {"float32": dnnl.F32, "bfloat16": dnnl.BF16}


def _check(status: int, name: str) -> None:
    if status == dnnl.UNIMPLEMENTED:
        raise OperatorError(
            f"oneDNN has no {name.split('_primitive')[0]} for this dtype and these sizes on this "
            "CPU; bfloat16 needs AVX-512"
        )
    if status:
        raise OperatorError(f"oneDNN refused these sizes (status {status} from dnnl_{name})")


class Handle:
    """Owns one of oneDNN's objects, and destroys it when collected."""

    def __init__(self, kind: str, name: str, *arguments: Any) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        self._destroy = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(dnnl.function(f"{kind}_destroy"))
        _check(dnnl.call(name, ctypes.byref(self._as_parameter_), *arguments), name)

    def __del__(self) -> None:
        self._destroy(self._as_parameter_)

    def set(self, name: str, *arguments: Any) -> None:
        _check(dnnl.call(name, self, *arguments), name)


def tensor(dims: Shape, dtype: DType, format_: Shape | int = dnnl.ANY_FORMAT) -> Handle:
    """The format is strides or one of oneDNN's tags. By default a primitive chooses it."""
    name = f"memory_desc_create_with_{'tag' if isinstance(format_, int) else 'strides'}"
    return Handle("memory_desc", name, len(dims), dims, _TYPES[dtype.name], format_)


def attributes() -> Handle:
    """With the caller's scratchpad, so that any threads can run the primitive, even at once."""
    handle = Handle("primitive_attr", "primitive_attr_create")
    handle.set("primitive_attr_set_scratchpad_mode", dnnl.USER_SCRATCHPAD)
    return handle


class Primitive(Handle):
    #: The length of its ARG_SOURCE_SCALES argument.
    scales = 0

    def __init__(self, name: str, *arguments: Any) -> None:
        super().__init__("primitive_desc", f"{name}_primitive_desc_create", *arguments)

    def tensor(self, role: int) -> int:
        """The memory descriptor of an argument. It lives as long as this primitive."""
        return dnnl.call("primitive_desc_query_md", self, dnnl.QUERY_ARGUMENT, role)

    def nbytes(self, role: int) -> int:
        return dnnl.call("memory_desc_get_size", self.tensor(role))

    def format(self, role: int) -> str:
        """Equal for arguments whose elements lie in the same places."""

        def query(what: int, answer: Any) -> Any:
            dnnl.call("memory_desc_query", self.tensor(role), what, ctypes.byref(answer))
            return answer

        rank, blocks = (
            query(what, ctypes.c_int()).value for what in (dnnl.QUERY_RANK, dnnl.QUERY_BLOCK_COUNT)
        )
        lengths = {dnnl.QUERY_PADDED_DIMS: rank, dnnl.QUERY_STRIDES: rank}
        lengths |= {dnnl.QUERY_BLOCK_SIZES: blocks, dnnl.QUERY_BLOCK_AXES: blocks}
        pointer = ctypes.POINTER(ctypes.c_int64)
        return repr([query(what, pointer())[:length] for what, length in lengths.items()])

    def avoid(self, implementation: str) -> None:
        """Skip oneDNN's implementations until one's name does not start with this."""
        while True:
            name = ctypes.c_char_p()
            self.set("primitive_desc_query", dnnl.QUERY_IMPLEMENTATION, 0, ctypes.byref(name))
            if not (name.value or b"").decode().startswith(implementation):
                return
            self.set("primitive_desc_next_impl")

    def run_in(self, routine: Routine, arguments: Mapping[int, Array]) -> None:
        """Add a step that runs this on the given arrays, by role."""
        arrays = {role: each for role, each in arguments.items() if each != NOTHING}
        if scratch := self.nbytes(dnnl.ARG_SCRATCHPAD):
            arrays[dnnl.ARG_SCRATCHPAD] = routine.allocate(scratch)
        clone = ctypes.c_void_p()  # shares the memory descriptors, and belongs to the launch
        _check(dnnl.call("primitive_desc_clone", ctypes.byref(clone), self), "primitive_desc_clone")
        description = clone.value or 0
        launch = self._execution(list(arrays))._replace(
            release=(dnnl.function("primitive_desc_destroy"), description)
        )
        create, destroy = map(dnnl.function, ("primitive_create", "primitive_destroy"))
        routine.run(launch, *arrays.values(), lazy=Lazy(create, description, destroy))

    def _described_in(self, program: Program, role: int) -> int | Slot:
        if role != dnnl.ARG_SOURCE_SCALES:
            return self.tensor(role)
        name = "memory_desc_create_with_strides"  # a primitive does not describe its scales
        return program.create("memory_desc", name, 1, [self.scales], dnnl.F32, [1])

    def _execution(self, roles: list[int]) -> Launch:
        program, engine = Program(dnnl.function, "oneDNN could not run it"), dnnl.engine()
        pairs = program.slots(*(word for role in roles for word in (role, 0)))  # dnnl_exec_arg_t
        for index, (role, memory) in enumerate(zip(roles, pairs[1::2], strict=True)):
            data = array(index)
            layout = self._described_in(program, role)
            program.create("memory", "memory_create", layout, engine, data, into=memory)
        stream = program.create("stream", "stream_create", engine, dnnl.IN_ORDER)
        program.call("primitive_execute", field("handle"), stream, len(roles), pairs[0].address)
        program.call("stream_wait", stream)
        return program.launch()


def reorder(
    routine: Routine,
    source: tuple[Handle | int, Array],
    result: tuple[Handle | int, Array],
    scales: Array = NOTHING,
    scaled: Shape = (),
) -> None:
    """Copy between two formats, and multiply by `scales` along leading axes of these lengths."""
    settings, engine = attributes(), dnnl.engine()
    if scales != NOTHING:
        settings.set("primitive_attr_set_scales_mask", dnnl.ARG_SRC, 2 ** len(scaled) - 1)
    primitive = Primitive("reorder", source[0], engine, result[0], engine, settings)
    primitive.scales = math.prod(scaled)
    arrays = {dnnl.ARG_SRC: source[1], dnnl.ARG_DST: result[1], dnnl.ARG_SOURCE_SCALES: scales}
    primitive.run_in(routine, arrays)
