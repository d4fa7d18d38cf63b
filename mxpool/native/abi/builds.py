"""The builds of MXNet whose binary interface `abi.h` describes."""

from __future__ import annotations

import re
from functools import cache

import mxnet

#: The GNU build ID of each wheel's libmxnet.so.
SUPPORTED_BUILDS = {
    "472988f6268780302be9ee15d6c53d9a07b534f5": "mxnet",
    "9523fbda21d9ef14722537c1896afda0cdd1778e": "mxnet-cu112",
}

# An ELF note: name length 4, description length 20, type 3. The linker puts it on the first page.
_BUILD_ID_NOTE = re.compile(rb"\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0(.{20})", re.DOTALL)


@cache
def wheel() -> str:
    """Which supported wheel is installed."""
    found = f"MXNet {mxnet.__version__}"
    if mxnet.__version__ == "1.9.1":
        path = mxnet.base._LIB._name
        with open(path, "rb") as library:
            note = _BUILD_ID_NOTE.search(library.read(4096))
        build = note[1].hex() if note else "none"
        if build in SUPPORTED_BUILDS:
            return SUPPORTED_BUILDS[build]
        found += f" with build ID {build} ({path})"
    supported = " and ".join(f"{name}==1.9.1" for name in SUPPORTED_BUILDS.values())
    raise ImportError(
        f"mxpool found {found}, but binds to the binary interface of two builds only: "
        f"the Linux x86-64 wheels {supported}"
    )


def has_cuda() -> bool:
    return wheel() != "mxnet"
