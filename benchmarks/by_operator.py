"""Where a network's time goes, by operator: ``by_operator.py converted resnet50_v1 --batch 8``."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import re
import sys
from dataclasses import replace

import report
from networks import store
from run import ENGINES
from suites import classics, held_out, networks
from worker import burst


def main() -> None:
    cases = [*networks(0), *held_out(0), *classics(0)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "engine", choices=[name for name, each in ENGINES.items() if not each.is_peer]
    )
    parser.add_argument("model", choices=sorted({case.params["model"] for case in cases}))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--threads", default="2")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    # MXNet reads these when it is imported. Operators that run in bulk would be timed as one.
    os.environ["OMP_NUM_THREADS"] = options.threads
    os.environ["MXNET_EXEC_BULK_EXEC_INFERENCE"] = os.environ["MXNET_EXEC_BULK_EXEC_TRAIN"] = "0"
    os.environ["MXPOOL_FUSION"] = "layers"
    import mxnet as mx

    wanted = (options.model, options.train)
    case = next(each for each in cases if (each.params["model"], each.train) == wanted)
    case = replace(case, shape=(options.batch, *case.shape[1:]), dtype=options.dtype)
    store.make(store.reference_file(case), sys.executable, "build", case)
    engine = ENGINES[options.engine]
    timed = importlib.import_module(f"engines.{engine.module}").prepare(case, **engine.settings)
    burst(timed, 2)
    mx.profiler.set_config(aggregate_stats=True, profile_memory=False, filename=os.devnull)
    mx.profiler.set_state("run")
    burst(timed, options.steps)
    mx.profiler.set_state("stop")
    operators = json.loads(mx.profiler.dumps(format="json"))["Time"]["operator"]
    print(f"{report.label(case)}\n{'ms':>9}{'calls':>7}")
    for name, each in sorted(operators.items(), key=lambda item: -item[1]["Total"]):
        name = re.sub(r"^\[|\]$", "", name)
        print(f"{each['Total'] / options.steps:9.2f}{each['Count'] // options.steps:7}  {name}")


if __name__ == "__main__":
    main()
