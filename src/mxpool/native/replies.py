"""The pieces that the bridge's questions and their replies are made of."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ..ops.launch import Launch
from ..ops.layout import Shape
from ..ops.params import UNKNOWN

Reply = Iterator[int | str | bytes]

#: By MXNet's type flag.
DTYPES = (
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
    *("int16", "uint16", "uint32", "uint64", "bfloat16"),
)


def read_shapes(text: str) -> list[Shape]:
    return [tuple(map(int, shape.split())) for shape in text.split(",")[:-1]]


def read_use(context: str) -> tuple[str, list[Shape], list[str], int | None, str]:
    """A plan's purpose, the inputs' shapes and dtypes, the GPU if any, and the rest."""
    purpose, shapes, dtypes, device, rest = context.split(";", 4)
    return (
        purpose,
        # Outside NumPy mode, MXNet reports an empty axis as unknown.
        [tuple(0 if n == UNKNOWN else n for n in shape) for shape in read_shapes(shapes)],
        [DTYPES[int(flag)] for flag in dtypes.split()],
        None if device == "cpu" else int(device),
        rest,
    )


def counted(items: Collection[int] | Collection[str]) -> Reply:
    yield len(items)
    yield from items


def stand_in(attributes: Mapping[str, object]) -> Reply:
    yield len(attributes)
    for name, value in attributes.items():
        yield from (name, str(value))


def launch_fields(launch: Launch) -> Reply:
    yield from (launch.can_add, launch.max_threads, launch.entry, launch.job)
    yield from (launch.failure, *launch.release)
