"""The operators that mxpool installs, and how each one's attributes become `Params`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields

from ..ops import spelling
from ..ops.errors import PoolingError
from ..ops.layout import Shape
from ..ops.params import Params

Attributes = Mapping[str, str]
#: Name, type and description, as MXNet lists an operator's arguments.
Argument = tuple[str, str, str]

_DATA = ("data", "NDArray-or-Symbol", "The array to pool.")


@dataclass(frozen=True)
class Operator:
    name: str
    backward_name: str
    doc: str
    inputs: tuple[Argument, ...]
    parameters: tuple[Argument, ...]
    parse: Callable[[Attributes], Params]
    #: The attributes of the nearest node that stock's parser accepts.
    stand_in: Callable[[Params], dict[str, object]]
    #: The number of axes that its data must have, if only one will do.
    ndim: int | None = None

    def check_shape(self, shape: Shape) -> None:
        if self.ndim not in (None, len(shape)):
            raise PoolingError(f"data has shape {shape}, but must be {self.ndim}-D")


def _documented(*names: str) -> tuple[Argument, ...]:
    """These fields of Params, or all of them."""
    return tuple(
        (each.name, f"{each.metadata['kind']}, optional, default={each.default!r}", each.metadata["doc"])
        for each in fields(Params)
        if each.name in names or not names
    )


def _pooling_stand_in(params: Params) -> dict[str, object]:
    attributes: dict[str, object] = {
        name: getattr(params, name)
        for name in ("pool_type", "cudnn_off", "p_value", "count_include_pad", "layout")
    }
    if not params.kernel:
        return {**attributes, "global_pool": True}
    convention = params.pooling_convention
    return {
        **attributes,
        "kernel": params.kernel,
        "stride": params.stride,
        "pad": params.pad,
        "pooling_convention": convention if convention in ("full", "same") else "valid",
    }


def _parse_adaptive(attributes: Attributes) -> Params:
    for name in attributes.keys() - {"output_size"}:
        raise PoolingError(f"{name} is not a parameter; the only one is output_size")
    size = attributes.get("output_size", "None")
    params = Params.parse(
        {
            "pool_type": "avg",
            "output_size": 1 if spelling.is_none(size) or not spelling.entries(size) else size,
        }
    )
    if len(params.output_size) > 2 or None in params.output_size:  # stock must read its graphs
        raise PoolingError(f"output_size is {size}, but must have 1 or 2 entries, all integers")
    return params


POOLING = Operator(
    "Pooling",
    "_backward_Pooling",
    """Reduces windows of 1-D, 2-D or 3-D data to their maximum, average, sum or lp norm (mxpool).

Windows are fixed (``kernel``), global (``global_pool``) or adaptive (``output_size``). Along an
axis of length ``n``, with ``t = n + pad + pad_end - (dilate * (kernel - 1) + 1)``,
``pooling_convention`` gives this many fixed windows:

- **valid**: ``floor(t / stride) + 1``
- **full**: ``ceil(t / stride) + 1``
- **ceil**: as full, less a last window that starts past the data
- **same**: ``ceil(n / stride)``, starting at 0 and clipped at the end
- **same_upper**, **same_lower**: ``ceil(n / stride)``, centred, with the odd pad last or first

Adaptive window ``i`` of ``m`` is ``[floor(i * n / m), ceil((i + 1) * n / m))``.
""",
    (_DATA,),
    _documented(),
    Params.parse,
    _pooling_stand_in,
)

ADAPTIVE_AVG_2D = Operator(
    "_contrib_AdaptiveAvgPooling2D",
    "_backward_contrib_AdaptiveAvgPooling2D",
    """Averages NCHW data down to ``output_size`` (mxpool).

The same as ``Pooling(data, pool_type='avg', output_size=output_size)``.
""",
    (_DATA,),
    (("output_size", "Shape(tuple), optional, default=1", "One int, or (height, width)."),),
    _parse_adaptive,
    lambda params: {"output_size": params.output_size},
    ndim=4,
)

OPERATORS = {operator.name: operator for operator in (POOLING, ADAPTIVE_AVG_2D)}
