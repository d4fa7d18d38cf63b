"""One thing to time, as the driver and every engine see it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Unsupported(Exception):
    """An engine has no way to compute a case."""


class Timed(NamedTuple):
    step: Callable[[], object]
    wait: Callable[[], object] = lambda: None
    #: Takes a step, and gives what `networks.store.sampled` describes.
    results: Callable[[], list[np.ndarray]] | None = None


class Turn(NamedTuple):
    """An engine's reply to a case."""

    samples: list[float]  # seconds per step; none if the engine lacks the case
    wrong: bool = False  # it failed, or its results are not the reference's
    peak_bytes: int = 0


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]  # channels-first, whatever the layout
    params: dict[str, Any]  # of mxpool's Pooling, less the layout
    channels_last: bool = False
    train: bool = False
    dtype: str = "float32"
    #: nd, npx, hybrid, executor or numpy; "onednn" is nd on a convolution's output; "unpool" times
    #: max_unpool on the results of this pooling, and "model" the whole network that `params` names.
    interface: str = "nd"

    @property
    def is_network(self) -> bool:
        return self.interface == "model"

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def layout(self) -> str:
        spatial = "DHW"[-self.rank :]
        return f"N{spatial}C" if self.channels_last else f"NC{spatial}"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        batch, channels, *spatial = self.shape
        return (batch, *spatial, channels) if self.channels_last else self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (2 if "16" in self.dtype else np.dtype(self.dtype).itemsize)

    @property
    def output_size(self) -> tuple[int, ...]:
        """Of an adaptive or a global pooling."""
        sizes = np.broadcast_to(self.params.get("output_size", 1), self.rank)
        return tuple(int(size or n) for size, n in zip(sizes, self.shape[2:], strict=True))

    def get(self, name: str, default: int) -> tuple[int, ...]:
        return tuple(self.params.get(name, (default,) * self.rank))

    def data(self) -> np.ndarray:
        """In the stored order, and as float32 where the dtype is bfloat16."""
        tile = np.random.default_rng(0).uniform(0, 100, 100_003)
        return np.resize(tile.astype(self.dtype.replace("bfloat16", "float32")), self.stored_shape)

    def __str__(self) -> str:
        params = dict(self.params)
        if self.is_network:
            size = "x".join(map(str, self.shape[2:]))
            return f"{params['model']} {size}, batch {self.shape[0]}"
        kind = params.pop("pool_type", "max")
        if params.pop("global_pool", False):
            params = {"global": True}
        short = {
            "kernel": "k",
            "stride": "s",
            "pad": "p",
            "pooling_convention": "",
            "output_size": "to ",
        }
        words = [
            short.get(name, f"{name}=")
            + ("x".join(map(str, value)) if np.ndim(value) else str(value))
            for name, value in params.items()
            if value != "valid"
            and (name, value) != ("count_include_pad", True)
            and np.any(value != 0)
        ]
        extras = [each for each in (self.dtype, self.interface) if each not in ("float32", "nd")]
        return " ".join(["x".join(map(str, self.shape)), kind, *words, *extras])
