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

import report
from case import Case
from suites import SUITES

HERE = Path(__file__).parent
BACKENDS = {"oneDNN": "onednn"}


class Engine:
    """A worker process. Only one of them is ever busy."""

    def __init__(self, python: str, name: str, **environment: str) -> None:
        self.process = subprocess.Popen(
            [python, HERE / "worker.py", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **environment},
        )
        self.version = pickle.load(self.process.stdout)

    def send(self, case: Case | None) -> None:
        pickle.dump(case, self.process.stdin)
        self.process.stdin.flush()

    def samples(self, case: Case) -> list[float] | None:
        self.send(case)
        return pickle.load(self.process.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="zoo", choices=SUITES)
    parser.add_argument("--peers", required=True, help="the Python that has requirements.txt")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--rounds", type=int, default=1, help="turns that each engine gets per case"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--only", default="", help="a regular expression that a row must match")
    parser.add_argument(
        "--engines",
        nargs="+",
        default=report.PEERS,
        choices=[*report.PEERS, *BACKENDS],
        help="what to compare with; oneDNN is mxpool's other backend",
    )
    arguments = parser.parse_args()

    commands = {
        "mxpool": (sys.executable, "plugin"),
        "oneDNN": (sys.executable, "plugin"),
        "stock": (sys.executable, "stock"),
        "PyTorch": (arguments.peers, "pytorch"),
        "ORT": (arguments.peers, "ort"),
    }
    engines = {
        name: Engine(
            *command, OMP_NUM_THREADS=str(arguments.threads), MXPOOL_BACKEND=BACKENDS.get(name, "")
        )
        for name, command in commands.items()
        if name in ("mxpool", *arguments.engines)
    }
    print(", ".join(engine.version for engine in engines.values()))
    print(
        f"{report.processor()}, {arguments.threads} threads, seed {arguments.seed}, times in ms\n"
    )
    print(report.header(list(engines)))
    rows = []
    for case in SUITES[arguments.suite](arguments.seed):
        if not re.search(arguments.only, report.label(case)):
            continue
        samples: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(arguments.rounds):
            for name, engine in engines.items():
                samples[name] += engine.samples(case) or []
        rows.append(report.Row(case, {n: statistics.median(s) for n, s in samples.items() if s}))
        print(report.line(rows[-1], list(engines)), flush=True)
    print(report.summary(rows, list(engines)))
    for engine in engines.values():
        engine.send(None)
        engine.process.wait()


if __name__ == "__main__":
    main()
