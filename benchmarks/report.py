"""The table and its summary."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from case import Case

PEERS = (
    "stock",
    "stock/plain",
    "stock/fused",
    "stock/Module",
    "PyTorch",
    "compile",
    "ORT",
    "OpenVINO",
)


class Row(NamedTuple):
    case: Case
    costs: dict[str, float]  # the time or the memory of the engines that have the case
    wrong: set[str]  # the engines that failed, or whose results are not the reference's

    def gain(self, *peers: str, of: str = "mxpool") -> float | None:
        """How many times less an engine costs than the best of these."""
        costs = [self.costs[peer] for peer in peers if peer in self.costs]
        return min(costs) / self.costs[of] if costs and of in self.costs else None


def processor() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else "unknown CPU"


def label(case: Case) -> str:
    layout = "" if case.is_network else f"{case.layout:6}"
    return f"{layout}{'train' if case.train else 'infer':6}{case}"


def mean_gain(rows: list[Row], *peers: str, of: str = "mxpool") -> float | None:
    gains = [gain for row in rows if (gain := row.gain(*peers, of=of))]
    return geometric_mean(gains) if gains else None


def groups(rows: list[Row]) -> dict[str, list[Row]]:
    def group(case: Case) -> str:
        if case.is_network:
            return "training" if case.train else "inference"
        layout = "channels-last" if case.channels_last else "channels-first"
        return f"{layout} {'forward+backward' if case.train else 'forward'}"

    ordered = sorted(rows, key=lambda row: (row.case.channels_last, row.case.train))
    return {name: list(each) for name, each in itertools.groupby(ordered, lambda r: group(r.case))}


def _cells(names: list[str], texts: Iterable[str]) -> str:
    """Columns as wide as their names."""
    return "".join(t.rjust(max(10, len(n) + 1)) for n, t in zip(names, texts, strict=True))


def _ratio(gain: float | None) -> str:
    return f"{gain:.2f}x" if gain else "-"


class Table(NamedTuple):
    ours: list[str]
    others: list[str]

    @property
    def names(self) -> list[str]:
        return [*self.ours, *self.others]

    def header(self) -> str:
        columns = [*self.names, *["gain"] * len(self.ours)]
        return f"{_cells(columns, columns)}  case"

    def line(self, row: Row) -> str:
        """Each engine's cost, and the gain of each of ours over the best peer."""
        costs = (
            ("!" if name in row.wrong else "")
            + (f"{row.costs[name]:.3f}" if name in row.costs else "-")
            for name in self.names
        )
        gains = "".join(f"{_ratio(row.gain(*PEERS, of=name)):>10}" for name in self.ours)
        return f"{_cells(self.names, costs)}{gains}  {label(row.case)}"

    def summary(self, rows: list[Row]) -> str:
        lines = ["", "! failed, or gave wrong results"] if any(row.wrong for row in rows) else []
        columns = [*self.others, "best", "cases"]
        large = [row for row in rows if row.case.is_network or row.case.nbytes >= 10**6]
        for of in self.ours:
            lines += ["", f"Geometric mean of the gain of {of} over each peer, and over the best:"]
            lines.append(f"{'':34}{_cells(columns, columns)}")
            for name, group in groups(rows).items():
                gains = [mean_gain(group, peer, of=of) for peer in self.others]
                gains.append(mean_gain(group, *PEERS, of=of))
                lines.append(f"{name:34}{_cells(columns, [*map(_ratio, gains), str(len(group))])}")
            losses = [(gain, row) for row in large if (gain := row.gain(*PEERS, of=of) or 1) < 1]
            what = "cases" if rows[0].case.is_network else "inputs of 1 MB or more"
            lines.append(f"Behind a peer on {len(losses)} of {len(large)} {what}")
            losses.sort(key=lambda loss: loss[0])
            lines += [f"{_ratio(gain):>10}  {label(row.case)}" for gain, row in losses]
        return "\n".join(lines)
