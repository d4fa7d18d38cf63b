"""The memory's limit: read each input once and write each output once, into warm buffers."""

from __future__ import annotations

import math

import torch
from case import Case, Timed, Unsupported

from .pytorch import function_for

VERSION = "the limit by PyTorch's sum and fill"


def _buffer(nbytes: int) -> torch.Tensor:
    return torch.ones(max(nbytes // 4, 1))


def prepare(case: Case) -> Timed:
    if case.interface in ("model", "unpool"):
        raise Unsupported
    outputs = function_for(case)(torch.empty(case.shape, device="meta")).numel()
    sizes = (case.nbytes, case.nbytes * outputs // math.prod(case.shape))
    passes = [tuple(map(_buffer, sizes))]
    if case.train:
        passes.append(tuple(map(_buffer, reversed(sizes))))
    return Timed(lambda: [(source.sum(), result.fill_(1)) for source, result in passes])
