"""One period of a sliding window's table, small enough to compile into a kernel."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ..geometry import Taps
from ..windows import Sliding
from .source import template


class Stencil(NamedTuple):
    """Group `g` has `targets` targets, and `sources` sources from ``origin + g * advance``."""

    targets: int
    sources: int
    advance: int
    origin: int
    #: Bit ``t * sources + s`` says whether target t gathers source s.
    taps: int

    @property
    def fits_a_word(self) -> bool:
        return self.targets * self.sources <= 64

    def __str__(self) -> str:
        return template("Stencil", self.targets, self.sources, self.advance, f"{self.taps:#x}u")


def stencil(window: Sliding, windows: int, backward: bool) -> Stencil:
    """The stencil of a group that covers this many windows."""
    shift, phase = divmod(window.pad, window.stride)
    found = _stencil(replace(window, pad=phase, pad_end=0), windows, backward)
    return found._replace(origin=found.origin + (shift if backward else -shift * window.stride))


@lru_cache(maxsize=256)
def _stencil(window: Sliding, windows: int, backward: bool) -> Stencil:
    """Builds the table of a long axis, and reads a group far from both ends."""
    inputs, group = windows * window.stride, window.span + 1
    table = window.windows((2 * group + 1) * inputs + window.span)
    taps = Taps(*table.in_data(), table.step, table.length)
    taps, targets, advance = (
        (taps.transposed(), inputs, windows) if backward else (taps, windows, inputs)
    )
    pairs = [
        (target, int(taps.first[at]) + tap * taps.step)
        for target, at in enumerate(range(group * targets, (group + 1) * targets))
        for tap in range(taps.size[at])
    ]
    low, high = min(source for _, source in pairs), max(source for _, source in pairs)
    sources = high - low + 1
    bits = sum(1 << target * sources + source - low for target, source in pairs)
    return Stencil(targets, sources, advance, low - group * advance, bits)
