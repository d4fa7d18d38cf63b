"""Times mxpool beside stock MXNet, PyTorch and ONNX Runtime, and prints the table."""

from __future__ import annotations

import argparse
import os
import pickle
import random
import re
import statistics
import subprocess
import sys
from pathlib import Path

import chart
import report
from case import Case
from suites import SUITES

HERE = Path(__file__).parent
#: Each engine's module, whether it runs in the peers' environment, and its environment variables.
ENGINES = {
    "mxpool": ("plugin", False, {"MXPOOL_BACKEND": ""}),
    "oneDNN": ("plugin", False, {"MXPOOL_BACKEND": "onednn"}),
    "stock": ("stock", False, {}),
    "PyTorch": ("pytorch", True, {}),
    "ORT": ("ort", True, {}),
    "limit": ("limit", False, {}),
}
#: ONNX Runtime has no such switch, and keeps the host's widest vectors.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+f16c,+fma",
    "DNNL_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


class Engine:
    """A worker process. Only one of them is ever busy."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        module, is_peer, variables = ENGINES[name]
        variables = {**variables, **(AVX2 if options.avx2 else {})}
        self.process = subprocess.Popen(
            [options.peers if is_peer else sys.executable, HERE / "worker.py", module],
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

    def samples(self, case: Case) -> list[float]:
        self.send(case)
        return pickle.load(self.process.stdout) or []


def measure(case: Case, engines: dict[str, Engine], rounds: int) -> report.Row:
    """The engines take turns, so that a busy spell of the machine falls on all of them."""
    medians: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            hopeless = medians[name] and medians[name][0] > max(0.1, 10 * min(medians["mxpool"]))
            hopeless = (
                hopeless and "model" not in case.params
            )  # one step, which may have been unlucky
            if not hopeless and (samples := engine.samples(case)):
                medians[name].append(statistics.median(samples))
    return report.Row(case, {name: min(times) for name, times in medians.items() if times})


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
    add("--engines", nargs="+", default=report.PEERS, choices=ENGINES, help="what to compare with")
    add("--threads", type=int, default=2)
    add("--avx2", action="store_true", help="hold the engines to AVX2")
    add("--rounds", type=int, default=3, help="turns that each engine gets per case")
    add("--seed", type=int, default=random.randrange(10**6))
    add("--only", default="", help="a regular expression that a row must match")
    add("--chart", type=Path, help="an SVG file to draw the gains in")
    options = parser.parse_args()
    if not options.peers and (peers := [name for name in options.engines if ENGINES[name][1]]):
        parser.error(f"--peers is needed for {', '.join(peers)}")
    return options


def main() -> None:
    options = parse_options()
    engines = {name: Engine(name, options) for name in ("mxpool", *options.engines)}
    print(", ".join(engine.version for engine in engines.values()))
    print(f"{report.processor()}, {options.threads} threads, seed {options.seed}, times in ms\n")
    print(report.header(list(engines)))
    rows = []
    for case in SUITES[options.suite](options.seed):
        if re.search(options.only, report.label(case)):
            rows.append(measure(case, engines, options.rounds))
            print(report.line(rows[-1], list(engines)), flush=True)
    print(report.summary(rows, list(engines)))
    if options.chart:
        options.chart.write_text(chart.svg(rows))
    for engine in engines.values():
        engine.send(None)
        engine.process.wait()


if __name__ == "__main__":
    main()
