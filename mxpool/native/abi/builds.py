"""The builds of MXNet whose binary interface `abi.h` describes."""

from __future__ import annotations

import re
from functools import cache

import mxnet

#: The GNU build ID of each wheel's libmxnet.so. The stage `unittest_wheels` tests every CUDA one.
SUPPORTED_BUILDS = {
    "472988f6268780302be9ee15d6c53d9a07b534f5": "mxnet",
    "56f2104fd2c0542e9ce76b5993f4737120c4015f": "mxnet-cu101",
    "362130921fa5354c419045d9c4f3fb5c3257fa2f": "mxnet-cu102",
    "481f95d33a3998cdfa493cb0992afd67fde0f34e": "mxnet-cu110",
    "e68f967ae374512b88b871fc1628f5801cd08a59": "mxnet-cu111",
    "9523fbda21d9ef14722537c1896afda0cdd1778e": "mxnet-cu112",
    "13aacc2d34427f5650d4d5d5cafea2204e75f25a": "mxnet-cu113",
    "b9dd5760c77ef487b5320bf92f52a5fd7c542cb7": "mxnet-cu114",
    "56debcbc2bc579f85a3f282593c450e3f358d8dd": "mxnet-cu115",
    "183f23488201e797794e38b348b6b73e0dc6801d": "mxnet-cu116",
    "6bfb9927daa3303df270b8456610012f8a9797f2": "mxnet-cu117",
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
    raise ImportError(
        f"mxpool found {found}, but binds only to the binary interface of these Linux x86-64 "
        f"wheels of 1.9.1: {', '.join(SUPPORTED_BUILDS.values())}"
    )


def has_cuda() -> bool:
    return wheel() != "mxnet"
