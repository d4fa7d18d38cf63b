"""The source of a kernel: the templates, and a few lines that specialise them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from mxpool.backends.cuda import KERNEL

MAX_THREADS = 256
#: The C++ type of each accumulator.
NUMBERS = {"float32": "Float", "float64": "double"}

_FOLDER = Path(__file__).with_name("kernels")
_TEMPLATES = "numbers reducers arguments tiles fragments unrolled table_walk unpool"


@cache
def templates(device: Path = _FOLDER / "device.cuh") -> str:
    files = [device, *(_FOLDER / f"{name}.cuh" for name in _TEMPLATES.split())]
    texts = (f'#line 1 "{file.name}"\n{file.read_text()}' for file in files)
    return "\n".join([f"constexpr int kMaxThreads = {MAX_THREADS};", *texts, ""])


def _literal(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def template(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(map(_literal, arguments))}>"


def kernel_key(types: Mapping[str, str], constants: Mapping[str, int]) -> str:
    """The struct that the templates know as `K`."""
    lines = [f"using {name} = {value};" for name, value in types.items()]
    lines += [f"static constexpr auto {name} = {_literal(n)};" for name, n in constants.items()]
    return "\n".join(["struct KernelKey {", *lines, "};\n"])


def entry(function: str, arguments: type) -> str:
    """A kernel that calls `function` with the arrays and this struct of arguments."""
    parameters = f"const Arrays arrays, const {arguments.__name__} args"
    return f"KERNEL void {KERNEL}({parameters}) {{ {function}(arrays, args); }}\n"
