"""Answers the bridge's questions about layers. `bridge/layer.h` reads what is written here."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..ops import dtypes as element_types
from ..ops.errors import PoolingError
from ..ops.layout import Shape
from ..ops.params import UNKNOWN
from ..ops.routine import Mode, Routine, Space
from ..ops.threads import team_of
from .layer import Layer, Passes, Signature
from .operator import Attributes
from .replies import DTYPES, Reply, counted, launch_fields, read_shapes, read_use, stand_in


def signature(layer: Layer[Any], attributes: Attributes, _: str) -> Reply:
    node = layer.signature(layer.params.parse(attributes))
    yield from (*counted(node.inputs), *counted(node.outputs))
    for names in (node.auxiliary, node.saved):
        yield from counted([(node.inputs + node.outputs).index(name) for name in names])
    yield from stand_in(node.stand_in)


def _merged(name: str, given: Shape, needed: Shape) -> Shape:
    pairs = list(zip(given, needed, strict=False))
    if len(given) != len(needed) or any(a != b and UNKNOWN not in (a, b) for a, b in pairs):
        raise PoolingError(f"{name} has shape {given}, but must have {needed}")
    return tuple(map(max, pairs))


def _all_shapes(layer: Layer[Any], params: Any, known: Mapping[str, Shape]) -> dict[str, Shape]:
    """Applies the layer's rules until they tell nothing more."""
    shapes, before = dict(known), None
    while shapes != before:
        before = dict(shapes)
        for name, needed in layer.shapes(params, before).items():
            shapes[name] = _merged(name, shapes.get(name, needed), needed)
    return shapes


def shapes(layer: Layer[Any], attributes: Attributes, context: str) -> Reply:
    """The context has each array's shape, and then whether its rank is known."""
    params = layer.params.parse(attributes)
    node, (given, ranked) = layer.signature(params), context.split(";")
    arrays = zip(node.inputs + node.outputs, read_shapes(given), ranked, strict=False)
    result = _all_shapes(layer, params, {name: shape for name, shape, has in arrays if has == "1"})
    yield len(node.inputs + node.outputs)
    for name in node.inputs + node.outputs:
        yield from counted(result[name])


def dtypes(layer: Layer[Any], attributes: Attributes, context: str) -> Reply:
    node = layer.signature(layer.params.parse(attributes))
    flags = list(map(int, context.split()))
    data = DTYPES[flags[0]]
    needed = [layer.dtypes.get(name, data) for name in node.inputs + node.outputs]
    for name, flag, dtype in zip(node.inputs, flags, needed, strict=False):
        if flag != UNKNOWN and DTYPES[flag] != dtype:
            raise PoolingError(f"{name} has dtype {DTYPES[flag]}, but must have {dtype}")
    yield from counted(list(map(DTYPES.index, needed)))


def _element_type(name: str) -> element_types.DType:
    """Arrays of a type that no kernel computes with can still be moved."""
    return element_types.DTYPES.get(name) or element_types.DType(
        name, np.dtype(name).itemsize, "", math.nan
    )


def _routine(
    passes: Passes | None,
    node: Signature,
    arrays: Mapping[str, tuple[int, element_types.DType]],
    mode: Mode,
    backward: bool,
) -> Routine:
    """Without passes the output is empty, so every gradient is 0."""
    from ..ops.layers.totals import add_to_total, clear

    if backward:
        written = {f"d_{name}": arrays[name] for name in node.differentiable}
        routine = Routine(("dy", *node.saved), list(written))
    else:
        written, routine = {"output": arrays["output"]}, Routine(node.inputs, node.outputs)
    if passes:
        passes[backward](routine, mode)
    for name, (size, dtype) in written.items():
        if size and dtype.accumulator:
            if not passes:
                clear(routine, name, size, dtype)
            add_to_total(routine, name, size, dtype)
    return routine


def _choices(node: Signature, recorded: bool) -> Iterator[tuple[Mode, bool] | None]:
    """For each mode's forward and then backward pass, the mode and direction that serve for it.

    Only hidden outputs tell RECORD from INFER, or make a gradient depend on the mode.
    """
    modal = recorded and len(node.outputs) > 1
    for mode in Mode:
        yield Mode.INFER if mode is Mode.RECORD and not modal else mode, False
        if modal:
            yield None if mode is Mode.INFER else (mode, True)
        else:
            yield (Mode.TRAIN, True) if recorded else None


def routines(layer: Layer[Any], attributes: Attributes, context: str) -> Reply:
    """The distinct routines, and then which of them is each mode's forward and backward pass."""
    purpose, given, given_dtypes, gpu, rest = read_use(context)
    threads = int(rest.rpartition(";")[2])
    params = layer.params.parse(attributes)
    if gpu is not None:
        layer.check_runs_on_gpu(params)
        yield from (0, *[-1] * (2 * len(Mode)))
        return
    node = layer.signature(params)
    sizes = _all_shapes(layer, params, dict(zip(node.inputs, given, strict=True)))
    arrays = {
        name: (math.prod(shape), _element_type(layer.dtypes.get(name, given_dtypes[0])))
        for name, shape in sizes.items()
    }
    chosen = list(_choices(node, recorded=purpose != "inference"))
    distinct = [each for each in dict.fromkeys(chosen) if each]
    with team_of(threads):
        size, dtype = arrays["output"]
        passes = layer.passes(params, sizes, dtype) if size else None
        built = [_routine(passes, node, arrays, *each) for each in distinct]
    yield len(built)
    for routine in built:
        yield from _routine_fields(routine, threads)
    yield from (distinct.index(each) if each else -1 for each in chosen)


def _routine_fields(routine: Routine, threads: int) -> Reply:
    recipe, weight, compared = routine.keeping
    yield from (routine.sizes[Space.SCRATCH], routine.sizes[Space.KEPT])
    yield from (recipe, weight, *counted(compared), len(routine.steps))
    for launch, arrays, condition, lazy in routine.steps:
        # libgomp ends the threads that a smaller team leaves out, and oneDNN's next needs them all.
        yield from launch_fields(
            launch._replace(max_threads=threads if launch.max_threads > 1 else 1)
        )
        yield from (*lazy, *condition, len(arrays))
        for array in arrays:
            yield from array
