"""The instruction set that kernels are compiled for.

It is Numba's target: the host, unless ``NUMBA_CPU_NAME`` and ``NUMBA_CPU_FEATURES`` say otherwise.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

from numba.core import config
from numba.core.codegen import get_host_cpu_features


@dataclass(frozen=True)
class Isa:
    name: str
    vector_bytes: int
    #: Vectors in a register block: enough to hide latency, few enough not to spill.
    unroll: int
    #: The narrowest element, in bits, that has masked loads and stores.
    narrowest_mask: float
    #: Whether float16 converts in hardware.
    has_f16c: bool
    #: Whether bfloat16 multiplies in hardware.
    has_bfloat16: bool = False

    @property
    def has_free_masks(self) -> bool:
        """Whether a partial vector is loaded and stored as quickly as a whole one."""
        return self.name == "AVX-512"


@cache
def target() -> Isa:
    listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    features = {name[1:] for name in listed.split(",") if name.startswith("+")}
    f16c = "f16c" in features
    if features >= {"avx512f", "avx512bw", "avx512vl", "avx512dq"}:
        return Isa("AVX-512", 64, 4, 8, f16c, "avx512bf16" in features)
    if "avx2" in features:
        return Isa("AVX2", 32, 2, 32, f16c)
    return Isa("SSE", 16, 2, math.inf, f16c)


def lanes(itemsize: int = 4) -> int:
    """The elements in a vector, which are float32 unless said otherwise."""
    return target().vector_bytes // itemsize
