"""The table and its summary."""

from __future__ import annotations

import itertools
import re
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from case import Case

PEERS = ("stock", "PyTorch", "ORT")


class Row(NamedTuple):
    case: Case
    seconds: dict[str, float]  # of the engines that have the case

    def gain(self, *peers: str) -> float | None:
        """How many times faster mxpool is than the fastest of these."""
        times = [self.seconds[peer] for peer in peers if peer in self.seconds]
        return min(times) / self.seconds["mxpool"] if times else None


def processor() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else "unknown CPU"


def label(case: Case) -> str:
    return f"{case.layout:6}{'train' if case.train else 'infer':6}{case}"


def header(engines: list[str]) -> str:
    return "".join(f"{name:>9}" for name in [*engines, "gain"]) + "  case"


def _gain(gain: float | None) -> str:
    return f"{gain:8.2f}x" if gain else f"{'-':>9}"


def line(row: Row, engines: list[str]) -> str:
    times = (f"{row.seconds[n] * 1e3:9.3f}" if n in row.seconds else f"{'-':>9}" for n in engines)
    return f"{''.join(times)}{_gain(row.gain(*PEERS))}  {label(row.case)}"


def mean_gain(rows: list[Row], *peers: str) -> float | None:
    gains = [gain for row in rows if (gain := row.gain(*peers))]
    return geometric_mean(gains) if gains else None


def groups(rows: list[Row]) -> dict[str, list[Row]]:
    result = {}
    for last, train in itertools.product((False, True), repeat=2):
        name = (
            f"channels-{'last' if last else 'first'} {'forward+backward' if train else 'forward'}"
        )
        result[name] = [r for r in rows if (r.case.channels_last, r.case.train) == (last, train)]
    return result


def summary(rows: list[Row], engines: list[str]) -> str:
    lines = ["", "Geometric mean of the gain over each peer, and over the fastest on each case:"]
    lines.append(f"{'':34}" + "".join(f"{name:>9}" for name in [*engines[1:], "fastest", "cases"]))
    for name, group in groups(rows).items():
        gains = [*(mean_gain(group, peer) for peer in engines[1:]), mean_gain(group, *PEERS)]
        lines.append(f"{name:34}{''.join(map(_gain, gains))}{len(group):9}")
    large = [row for row in rows if row.case.nbytes >= 10**6]
    losses = [row for row in large if (row.gain(*PEERS) or 1) < 1]
    lines += ["", f"Slower than a peer on {len(losses)} of {len(large)} inputs of 1 MB or more"]
    lines += [line(row, engines) for row in sorted(losses, key=lambda row: row.gain(*PEERS))]
    return "\n".join(lines)
