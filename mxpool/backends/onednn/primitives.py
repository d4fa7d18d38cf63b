"""oneDNN primitives as the steps of a routine.

A primitive is described while Python plans, which settles its formats and sizes. Its code is
generated only when its step first runs, so inference never pays for the gradients.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from mxpool.core.dtypes import DType
from mxpool.core.errors import OperatorError
from mxpool.core.launch import Launch
from mxpool.core.layout import Shape
from mxpool.core.routine import NOTHING, Array, Lazy, Routine
from mxpool.jit.program import Program, array, field
from mxpool.jit.threads import thread_count

from . import library as dnnl

_TYPES = {"float32": dnnl.F32, "bfloat16": dnnl.BF16}
#: Descriptors of each kind. Those of weights serve for every size of data.
_REMEMBERED = 1024
#: What a primitive holds on average, once its code has been generated.
_CODE_BYTES = 112 << 10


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
        self._destroy = dnnl.bound(f"{kind}_destroy")
        _check(dnnl.call(name, ctypes.byref(self._as_parameter_), *arguments), name)

    def __del__(self) -> None:
        self._destroy(self._as_parameter_)

    def set(self, name: str, *arguments: Any) -> None:
        _check(dnnl.call(name, self, *arguments), name)


class Format(Handle):
    """A memory descriptor that a primitive has chosen."""

    _numbers = itertools.count()

    def __init__(self, layout: int) -> None:
        super().__init__("memory_desc", "memory_desc_clone", layout)
        #: The same only for equal descriptors.
        self.name = f"oneDNN {next(self._numbers)}"


@lru_cache(maxsize=_REMEMBERED)
def _formats(nbytes: int) -> list[Format]:
    """Those of this size that have been seen."""
    return []


@lru_cache(maxsize=_REMEMBERED)
def tensor(dims: Shape, dtype: DType, format_: Shape | int = dnnl.ANY_FORMAT) -> Handle:
    """The format is strides or one of oneDNN's tags. By default a primitive chooses it."""
    name = f"memory_desc_create_with_{'tag' if isinstance(format_, int) else 'strides'}"
    return Handle("memory_desc", name, len(dims), dims, _TYPES[dtype.name], format_)


def new_attributes() -> Handle:
    """With the caller's scratchpad, so that any threads can run the primitive, even at once."""
    handle = Handle("primitive_attr", "primitive_attr_create")
    handle.set("primitive_attr_set_scratchpad_mode", dnnl.USER_SCRATCHPAD)
    return handle


#: The same, for a primitive that sets no more.
attributes = cache(new_attributes)


class Primitive(Handle):
    #: The length of its ARG_SOURCE_SCALES argument.
    scales = 0
    held_bytes = _CODE_BYTES

    def __init__(self, name: str, *arguments: Any) -> None:
        super().__init__("primitive_desc", f"{name}_primitive_desc_create", *arguments)

    def _layout(self, role: int) -> int:
        """The memory descriptor of an argument. It lives as long as this primitive."""
        return dnnl.call("primitive_desc_query_md", self, dnnl.QUERY_ARGUMENT, role)

    def nbytes(self, role: int) -> int:
        return dnnl.call("memory_desc_get_size", self._layout(role))

    def format(self, role: int) -> Format:
        """Of an argument. For weights it is the same object for most sizes of data."""
        layout = self._layout(role)
        known = _formats(self.nbytes(role))
        found = next((x for x in known if dnnl.call("memory_desc_equal", x, layout)), None)
        if found is None:
            known.append(found := Format(layout))
        return found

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
        launch = _execution(tuple(arrays), self.scales)._replace(
            release=(dnnl.function("primitive_desc_destroy"), 0), held_bytes=self.held_bytes
        )
        create, destroy = map(dnnl.function, ("primitive_create", "primitive_destroy"))
        routine.run(launch, *arrays.values(), lazy=Lazy(create, destroy, self._clone))

    def _clone(self) -> int:
        clone = ctypes.c_void_p()
        _check(dnnl.call("primitive_desc_clone", ctypes.byref(clone), self), "primitive_desc_clone")
        return clone.value or 0


@cache
def _execution(roles: tuple[int, ...], scales: int) -> Launch:
    """Runs the step's primitive on its arrays, which have these roles. It knows no size."""
    program, engine = Program(dnnl.function, "oneDNN could not run it"), dnnl.engine()
    description, *layouts = program.slots(0, *[0] * len(roles))
    program.call("primitive_get_primitive_desc", field("handle"), description.address)
    pairs = program.slots(*(word for role in roles for word in (role, 0)))  # dnnl_exec_arg_t
    for index, (role, layout) in enumerate(zip(roles, layouts, strict=True)):
        if role == dnnl.ARG_SOURCE_SCALES:  # which a primitive does not describe
            name = "memory_desc_create_with_strides"
            program.create("memory_desc", name, 1, [scales], dnnl.F32, [1], into=layout)
        else:
            query = (dnnl.QUERY_ARGUMENT, role, layout.address)
            program.call("primitive_desc_query", description, *query)
        memory = pairs[2 * index + 1]
        program.create("memory", "memory_create", layout, engine, array(index), into=memory)
    stream = program.create("stream", "stream_create", engine, dnnl.IN_ORDER)
    program.call("primitive_execute", field("handle"), stream, len(roles), pairs[0].address)
    program.call("stream_wait", stream)
    return program.launch()


@lru_cache(maxsize=_REMEMBERED)
def _reorder(source: Handle, result: Handle, scaled: Shape | None, team: int) -> Primitive:
    settings, engine = attributes(), dnnl.engine()
    if scaled is not None:
        settings = new_attributes()
        settings.set("primitive_attr_set_scales_mask", dnnl.ARG_SRC, 2 ** len(scaled) - 1)
    primitive = Primitive("reorder", source, engine, result, engine, settings)
    primitive.scales = math.prod(scaled or ())
    primitive.held_bytes = 0  # oneDNN shares its code among all the plans of one weight
    return primitive


def reorder(
    routine: Routine,
    source: tuple[Handle, Array],
    result: tuple[Handle, Array],
    scales: Array = NOTHING,
    scaled: Shape = (),
) -> None:
    """Copy between two formats, and multiply by `scales` along leading axes of these lengths."""
    primitive = _reorder(
        source[0], result[0], None if scales == NOTHING else scaled, thread_count()
    )
    arrays = {dnnl.ARG_SRC: source[1], dnnl.ARG_DST: result[1], dnnl.ARG_SOURCE_SCALES: scales}
    primitive.run_in(routine, arrays)
