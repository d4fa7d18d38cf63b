"""Times mxpool beside stock MXNet, PyTorch, ONNX Runtime and OpenVINO, and prints the table."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import pickle
import random
import re
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import chart
import report
from case import Case, Turn
from networks import store
from suites import SUITES

HERE = Path(__file__).parent


class Setup(NamedTuple):
    module: str  # in engines/
    settings: dict[str, Any] = {}  # for its prepare()
    variables: dict[str, str] = {}
    is_peer: bool = False  # whether it runs in the peers' environment


ENGINES = {
    "mxpool": Setup("plugin", variables={"MXPOOL_BACKEND": ""}),
    "oneDNN": Setup("plugin", variables={"MXPOOL_BACKEND": "onednn"}),
    "stock": Setup("stock"),
    "PyTorch": Setup("pytorch", is_peer=True),
    "ORT": Setup("ort", is_peer=True),
    "limit": Setup("limit"),
    # The rest are for whole networks.
    "accelerated": Setup("plugin", {"way": "accelerated"}),
    "accelerated/plain": Setup("plugin", {"way": "accelerated", "interface": "plain"}),
    "accelerated/Module": Setup("plugin", {"way": "accelerated", "interface": "module"}),
    "converted": Setup("plugin", {"way": "converted"}),
    "converted/Module": Setup("plugin", {"way": "converted", "interface": "module"}),
    "converted/float32": Setup("plugin", {"way": "converted", "dtype": "float32"}),
    "stock/plain": Setup("stock", {"interface": "plain"}),
    "stock/fused": Setup("stock", {"interface": "fused"}),
    "stock/Module": Setup("stock", {"interface": "module"}),
    "compile": Setup(
        "pytorch",
        {"compiled": True},
        {"TORCHINDUCTOR_CACHE_DIR": str(store.ROOT / "inductor"), "TORCHINDUCTOR_FREEZING": "1"},
        is_peer=True,
    ),
    "OpenVINO": Setup("open_vino", is_peer=True),
}
#: The defaults of --ours and --engines.
FOR_LAYERS = ["mxpool"], ["stock", "PyTorch", "ORT"]
FOR_NETWORKS = (
    ["accelerated", "accelerated/Module", "converted", "converted/Module"],
    ["stock", "stock/fused", "stock/Module", "PyTorch", "ORT", "OpenVINO"],
)
#: ONNX Runtime has no such switch, and keeps the host's widest vectors.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+f16c,+fma",
    "DNNL_MAX_CPU_ISA": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


class Engine:
    """A worker process. Only one of them is ever busy."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        module, settings, variables, is_peer = ENGINES[name]
        variables = {**variables, **(AVX2 if options.avx2 else {})}
        python = options.peers if is_peer else sys.executable
        self.process = subprocess.Popen(
            [python, HERE / "worker.py", module, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                **os.environ,
                **variables,
                "MXNET_SUBGRAPH_VERBOSE": "0",
                "OMP_NUM_THREADS": str(options.threads),
            },
        )
        self.version = pickle.load(self.process.stdout)

    def send(self, case: Case | None) -> None:
        pickle.dump(case, self.process.stdin)
        self.process.stdin.flush()

    def turn(self, case: Case) -> Turn:
        self.send(case)
        return pickle.load(self.process.stdout)

    def close(self) -> None:
        self.send(None)
        self.process.wait()


def measure_times(case: Case, engines: dict[str, Engine], rounds: int) -> report.Row:
    """The engines take turns, so that a busy spell of the machine falls on all of them."""
    best: dict[str, float] = {}
    wrong = set()
    for _ in range(rounds):
        for name, engine in engines.items():
            hopeless = name in best and best[name] > max(100, 10 * min(best.values()))
            if hopeless and not case.is_network:  # whose one step may have been unlucky
                continue
            turn = engine.turn(case)
            if turn.samples:
                best[name] = min(statistics.median(turn.samples) * 1e3, best.get(name, math.inf))
            if turn.wrong:
                wrong.add(name)
    return report.Row(case, best, wrong)


def measure_memory(case: Case, names: list[str], options: argparse.Namespace) -> report.Row:
    """Each engine in a new process, which no earlier case has left anything in."""
    row = report.Row(case, {}, set())
    for name in names:
        with contextlib.closing(Engine(name, options)) as engine:
            turn = engine.turn(case)
        if turn.samples:
            row.costs[name] = turn.peak_bytes / 2**20
        if turn.wrong:
            row.wrong.add(name)
    return row


def parse_options() -> argparse.Namespace:
    suites = "\n".join(f"  {name:10}{suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"suites:\n{suites}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("suite", nargs="?", default="zoo", choices=SUITES)
    add("--peers", help="the Python that has requirements.txt")
    ours = [name for name, setup in ENGINES.items() if setup.module == "plugin"]
    add("--ours", nargs="*", choices=ours, metavar="NAME", help=f"any of {', '.join(ours)}")
    others = ", ".join(name for name in ENGINES if name not in ours)
    add("--engines", nargs="*", choices=ENGINES, metavar="NAME", help=f"to compare with: {others}")
    add("--dtype", choices=("bfloat16",), help="run whole networks in this precision")
    add("--memory", action="store_true", help="give whole networks' peak memory instead of times")
    add("--threads", type=int, default=2)
    add("--avx2", action="store_true", help="hold the engines to AVX2")
    add("--rounds", type=int, default=3, help="turns that each engine gets per case")
    add("--seed", type=int, default=random.randrange(10**6))
    add("--only", default="", help="a regular expression that a row must match")
    add("--chart", type=Path, help="an SVG file to draw the gains in")
    options = parser.parse_args()
    options.cases = [
        replace(case, dtype=options.dtype or case.dtype)
        for case in SUITES[options.suite](options.seed)
        if re.search(options.only, report.label(case))
    ]
    if not options.cases:
        parser.error(f"no row of {options.suite} matches {options.only!r}")
    of_networks = options.cases[0].is_network
    ours, others = FOR_NETWORKS if of_networks else FOR_LAYERS
    options.ours = ours if options.ours is None else options.ours
    options.engines = others if options.engines is None else options.engines
    names = [*options.ours, *options.engines]
    needs_networks = any(ENGINES[name].settings for name in names) or "OpenVINO" in names
    if not of_networks and (needs_networks or options.dtype or options.memory):
        parser.error(f"these options are for whole networks, and {options.suite} has layers")
    if not options.peers and (peers := [name for name in names if ENGINES[name].is_peer]):
        parser.error(f"--peers is needed for {', '.join(peers)}")
    return options


def main() -> None:
    options = parse_options()
    table = report.Table(options.ours, options.engines)
    for case in options.cases:
        if case.is_network:
            store.make(store.reference_file(case), sys.executable, "build", case)
    engines = {name: Engine(name, options) for name in table.names}
    print(", ".join(dict.fromkeys(engine.version for engine in engines.values())))
    unit = "peak memory in MiB" if options.memory else "times in ms"
    print(f"{report.processor()}, {options.threads} threads, seed {options.seed}, {unit}\n")
    print(table.header())
    rows = []
    for case in options.cases:
        if options.memory:
            rows.append(measure_memory(case, table.names, options))
        else:
            rows.append(measure_times(case, engines, options.rounds))
        print(table.line(rows[-1]), flush=True)
    print(table.summary(rows))
    if options.chart:
        options.chart.write_text(chart.svg(rows))
    for engine in engines.values():
        engine.close()
    if any(row.wrong.intersection(options.ours) for row in rows):
        sys.exit("mxpool failed, or gave wrong results")


if __name__ == "__main__":
    main()
