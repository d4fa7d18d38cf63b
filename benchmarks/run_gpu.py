"""Times the CUDA kernels on the zoos' layers, beside PyTorch, torch.compile and cuDNN."""

from __future__ import annotations

import argparse
import itertools
import math
import multiprocessing
import os
import re
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import cupy
import torch
from case import Case
from gpu import measure
from gpu.measure import PASSES, Row
from suites import SUITES

PEERS = ["eager", "cuDNN", "compiled"]


def cases(options: argparse.Namespace) -> list[Case]:
    """Each layer once, with the batch that makes its input as large as was asked."""
    layers = {
        (case.layout, str(replace(case, shape=(1, *case.shape[1:])))): case
        for case in SUITES[options.suite](options.seed)
    }
    result = []
    for case, dtype in itertools.product(layers.values(), ("float16", "float32")):
        one = replace(case, shape=(1, *case.shape[1:]), dtype=dtype, train=False)
        result.append(
            replace(one, shape=(math.ceil(options.megabytes * 1e6 / one.nbytes), *one.shape[1:]))
        )
    return [case for case in result if re.search(options.only, f"{case.layout} {case}")]


def join(turns: Any) -> None:
    global _barrier, _lock
    _barrier, _lock = turns


def work(mine: list[Case], peers: list[str]) -> list[Row]:
    """Compiling takes longest, so the workers do that at once. Then they time one at a time."""
    measure.configure()
    layers = [measure.Layer(case, peers) for case in mine]
    try:
        for layer in layers:
            layer.rows(timed=False)
            measure.release_memory()
    finally:
        _barrier.wait()
    with _lock:
        rows = [row for layer in layers for row in layer.rows()]
        measure.release_memory()
    return rows


def share(row: Row, bandwidth: float) -> float:
    return row.traffic / row.seconds["mxpool"] / bandwidth


def line(row: Row, bandwidth: float) -> str:
    times = (
        f"{row.seconds[n] * 1e6:9.0f}" if n in row.seconds else f"{'-':>9}"
        for n in ["mxpool", *PEERS]
    )
    return (
        f"{''.join(times)}{share(row, bandwidth):7.0%}  {row.pass_:10}{row.case.layout:6}{row.case}"
    )


def summary(rows: list[Row], bandwidth: float) -> list[str]:
    def cells(group: list[Row]) -> str:
        shares = [share(row, bandwidth) for row in group]
        text = f"{geometric_mean(shares):6.0%}{min(shares):7.0%}"
        text += f"{sum(s >= 0.8 for s in shares):5}/{len(group):<4}"
        for peer in PEERS:
            gains = [r.seconds[peer] / r.seconds["mxpool"] for r in group if peer in r.seconds]
            text += (
                f"{geometric_mean(gains):9.2f}x{min(gains):6.2f}x{sum(g < 1 for g in gains):4}"
                if gains
                else " " * 21
            )
        return text

    lines = [
        "Share of the copy bandwidth: geometric mean, least, and layers at 80% or more.",
        f"Then, against {', '.join(PEERS)}: mean gain, least gain, and layers lost.",
    ]
    for last, dtype, pass_ in itertools.product((False, True), ("float16", "float32"), PASSES):
        key = (last, dtype, pass_)
        if group := [r for r in rows if (r.case.channels_last, r.case.dtype, r.pass_) == key]:
            lines.append(
                f"channels-{'last ' if last else 'first'} {dtype} {pass_:10}{cells(group)}"
            )
    return [*lines, f"{'all':33}{cells(rows)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", default="zoo", choices=["zoo", "sweep"])
    add("--seed", type=int, default=0, help="of the sweep")
    add("--peers", nargs="*", default=PEERS, choices=PEERS)
    add("--megabytes", type=float, default=400, help="the size of each input")
    add("--only", default="", help="a regular expression that a layer must match")
    add("--workers", type=int, default=min(os.cpu_count() or 1, 16))
    add("--save", type=Path, default=Path("build/gpu.txt"), help="where to write the table")
    options = parser.parse_args()

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context, chosen = multiprocessing.get_context("spawn"), cases(options)
    turns = context.Barrier(options.workers), context.Lock()
    shares = [(chosen[index :: options.workers], options.peers) for index in range(options.workers)]
    with context.Pool(options.workers, join, [turns]) as pool:
        rows = list(itertools.chain(*pool.starmap(work, shares, chunksize=1)))
    rows.sort(key=lambda row: chosen.index(row.case))
    bandwidth = measure.copy_bandwidth()
    versions = f"CuPy {cupy.__version__}, PyTorch {torch.__version__}"
    versions += f", cuDNN {torch.backends.cudnn.version()}"
    table = "\n".join(
        [
            "".join(f"{name:>9}" for name in ["mxpool", *PEERS])
            + "   copy  (times in microseconds)",
            *(line(row, bandwidth) for row in rows),
            f"\n{torch.cuda.get_device_name()} copies {bandwidth / 1e9:.0f} GB/s; {versions}",
            *summary(rows, bandwidth),
        ]
    )
    options.save.parent.mkdir(parents=True, exist_ok=True)
    options.save.write_text(table + "\n")
    print(table)


if __name__ == "__main__":
    main()
