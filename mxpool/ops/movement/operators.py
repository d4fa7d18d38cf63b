"""The operators in `contrib` that join, split and move channels, and blocks of pixels."""

from __future__ import annotations

from dataclasses import dataclass

from mxpool.core.channels_last import ChannelsLastForm, ChannelsLastParams
from mxpool.core.dtypes import itemsize_of
from mxpool.core.errors import OperatorError
from mxpool.core.layout import UNKNOWN, Shape, filled_in
from mxpool.core.operator import MOST_OUTPUTS, Operator, Plan, Shapes, Signature
from mxpool.core.parameters import Parameters, count, one_of, sizes


@dataclass(frozen=True)
class ConcatParams(Parameters):
    num_args: int = count(0, "How many arrays there are.")

    def checked(self) -> ConcatParams:
        if self.num_args < 1:
            raise self.refuse("num_args", "must be the number of arrays, at least 1")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"arg{index}" for index in range(self.num_args))


class ConcatChannels(Operator[ConcatParams]):
    name = "_contrib_ConcatChannels"
    doc = "Joins arrays along their last axis (mxpool)."
    params = ConcatParams
    inputs = {"data[]": "The arrays."}

    def signature(self, params: ConcatParams) -> Signature:
        return Signature(params.names)

    def shapes(self, params: ConcatParams, known: Shapes) -> Shapes:
        if not all(known.values()):
            raise OperatorError("an array has no axes, so it has no last one")
        positions = filled_in(known["arg0"], *known.values())[:-1]
        *channels, total = (known.get(name, (UNKNOWN,))[-1] for name in (*params.names, "output"))
        found = sum(count for count in channels if count != UNKNOWN)
        if UNKNOWN not in channels:
            total = found
        elif channels.count(UNKNOWN) == 1 and total >= found:
            channels[channels.index(UNKNOWN)] = total - found
        lasts = zip((*params.names, "output"), (*channels, total), strict=True)
        return {name: (*positions, count) for name, count in lasts}

    def plan(self, params: ConcatParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import ConcatPlan

        return ConcatPlan({name: shapes[name] for name in params.names}, itemsize_of(dtype))


@dataclass(frozen=True)
class SplitParams(Parameters):
    num_outputs: int = count(0, "How many parts there are.")

    def checked(self) -> SplitParams:
        if not 1 <= self.num_outputs <= MOST_OUTPUTS:
            raise self.refuse("num_outputs", f"must be from 1 to {MOST_OUTPUTS}")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"output{number}" for number in range(self.num_outputs))


class SplitChannels(Operator[SplitParams]):
    name = "_contrib_SplitChannels"
    doc = "Cuts an array into equal parts along its last axis (mxpool)."
    params = SplitParams

    def signature(self, params: SplitParams) -> Signature:
        return Signature(outputs=params.names)

    def shapes(self, params: SplitParams, known: Shapes) -> Shapes:
        if not all(known.values()):
            raise OperatorError("an array has no axes, so it has no last one")
        *positions, total = filled_in(known["data"], *known.values())
        if known["data"][-1] == UNKNOWN:
            total = total if total == UNKNOWN else total * params.num_outputs
        elif total % params.num_outputs:
            raise params.refuse("num_outputs", f"must divide the axis's length of {total}")
        part = (*positions, total if total == UNKNOWN else total // params.num_outputs)
        return {"data": (*positions, total), **dict.fromkeys(params.names, part)}

    def plan(self, params: SplitParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import CutPlan

        length = shapes["output0"][-1]
        parts = {name: range(n * length, (n + 1) * length) for n, name in enumerate(params.names)}
        return CutPlan(shapes["data"], parts, itemsize_of(dtype))


@dataclass(frozen=True)
class MoveParams(Parameters):
    to: str | None = one_of(("first", "last"), "Where the channels go.")
    axes: tuple[int, ...] = sizes("Instead, any order of the axes, as in transpose.")

    def checked(self) -> MoveParams:
        if (self.to is None) == (not self.axes):
            raise self.refuse("to", "must be first or last, or else axes must be given")
        if sorted(self.axes) != list(range(len(self.axes))):
            raise self.refuse("axes", "must name each axis once, counting from 0")
        return self

    def order(self, shape: Shape) -> tuple[int, ...]:
        if len(shape) < 3 or len(self.axes) not in (0, len(shape)):
            wanted = max(len(self.axes), 3) if self.axes else "at least 3"
            raise OperatorError(f"data has shape {shape}, but must have {wanted} axes")
        others, cut = range(1, len(shape)), 1 if self.to == "last" else -1
        return self.axes or (0, *others[cut:], *others[:cut])


class MoveChannels(Operator[MoveParams]):
    name = "_contrib_MoveChannels"
    doc = "Transposes between channels-first and channels-last, or in any other way (mxpool)."
    params = MoveParams

    def signature(self, params: MoveParams) -> Signature:
        return Signature(no_second_order="")

    def shapes(self, params: MoveParams, known: Shapes) -> Shapes:
        order = params.order(shape := known["data"])
        moved = filled_in(tuple(shape[axis] for axis in order), known.get("output"))
        return {"output": moved, "data": tuple(moved[order.index(n)] for n in range(len(order)))}

    def plan(self, params: MoveParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import TransposePlan

        return TransposePlan(shapes["data"], params.order(shapes["data"]), itemsize_of(dtype))


@dataclass(frozen=True)
class BlockParams(ChannelsLastParams):
    block_size: int = count(0, "The height and width of a block of pixels.")

    def checked(self) -> BlockParams:
        if self.block_size < 1:
            raise self.refuse("block_size", "must be at least 1")
        if str(self.layout) != "NHWC":
            raise self.refuse("layout", "must be NHWC")
        return self


class DepthToSpace(ChannelsLastForm[BlockParams]):
    """Each pixel's channels hold a block of pixels, row by row."""

    name = "depth_to_space"
    params = BlockParams
    #: The array that has the many channels.
    deep = "data"

    def signature(self, params: BlockParams) -> Signature:
        return Signature(no_second_order="")

    def shapes(self, params: BlockParams, known: Shapes) -> Shapes:
        params.data_layout(shape := known["data"])
        block = params.block_size
        widening, deepening = (1, block, block, 1), (1, 1, 1, block**2)
        ups, downs = (widening, deepening) if self.deep == "data" else (deepening, widening)
        if any(n != UNKNOWN and n % down for n, down in zip(shape, downs, strict=True)):
            raise OperatorError(
                f"data has shape {shape}, but with block_size={block} its lengths must be "
                f"multiples of {downs}"
            )
        axes = zip(shape, ups, downs, strict=True)
        return {"output": tuple(n if n == UNKNOWN else n * up // down for n, up, down in axes)}

    def plan(self, params: BlockParams, shapes: Shapes, dtype: str, gpu: int | None) -> Plan:
        from .plans import TransposePlan

        (batch, height, width, depth), block = shapes[self.deep], params.block_size
        middle = (width, block) if self.deep == "data" else (block, width)
        view = (batch * height, *middle, depth // block)
        return TransposePlan(view, (0, 2, 1, 3), itemsize_of(dtype))


class SpaceToDepth(DepthToSpace):
    name = "space_to_depth"
    deep = "output"
