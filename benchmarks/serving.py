"""What a server meets: a fresh process, ever new sizes, and a new thread for each request.

Each engine runs in processes of its own, with NumPy arrays in and out.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ENGINES = ("stock", "accelerated", "converted")
SIDES = range(48, 177)


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def serve(engine: str, model: str, only_first: bool) -> dict[str, float]:
    if engine != "stock":
        import mxpool
    import mxnet as mx
    import numpy as np

    net = mx.gluon.model_zoo.vision.get_model(model)
    net.initialize()
    net.infer_shape(mx.nd.ones((1, 3, 64, 64)))
    for parameter in net.collect_params().values():
        parameter._finish_deferred_init()
    if engine == "accelerated":
        mxpool.accelerate()
    if engine == "converted":
        net = mxpool.to_channels_last(net)
    net.hybridize()
    mx.nd.waitall()

    def request(size: tuple[int, int] = (112, 112)) -> float:
        image = np.ones((1, *size, 3) if engine == "converted" else (1, 3, *size), np.float32)
        start = time.perf_counter()
        net(mx.nd.array(image)).asnumpy()
        return (time.perf_counter() - start) * 1e3

    def on_new_thread() -> float:
        times = []
        thread = threading.Thread(target=lambda: times.append(request()))
        thread.start()
        thread.join()
        return times[0]

    first = request()
    if only_first:
        return {"First call, empty kernel cache, ms": first}
    sizes = random.Random(0).sample([(h, w) for h in SIDES for w in SIDES], 700)
    results = {
        "First call, warm kernel cache, ms": first,
        "One size on the main thread, ms": statistics.median(request() for _ in range(30)),
        "The same on a new thread, ms": statistics.median(on_new_thread() for _ in range(30)),
        "A new size, ms": statistics.mean(map(request, sizes[:200])),
        "The same 200 sizes again, ms": statistics.mean(map(request, sizes[:200])),
    }
    sum(map(request, sizes[200:400]))
    before = resident_mib()
    sum(map(request, sizes[400:]))
    return results | {"Memory after 400 sizes, MiB": before, "After 700, MiB": resident_mib()}


def in_new_process(*arguments: str, **variables: str) -> dict[str, float]:
    command = [sys.executable, __file__, *sys.argv[1:], *arguments]
    environment = {"OMP_NUM_THREADS": "2", **os.environ, **variables}
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet18_v1")
    parser.add_argument("--engine", choices=ENGINES, help="run only this one, and print JSON")
    parser.add_argument("--only-first", action="store_true", help="with --engine: one call")
    options = parser.parse_args()
    if options.engine:
        print(json.dumps(serve(options.engine, options.model, options.only_first)))
        return
    columns = []
    for engine in ENGINES:
        with tempfile.TemporaryDirectory() as cache:
            cold = in_new_process("--engine", engine, "--only-first", NUMBA_CACHE_DIR=cache)
            if engine != "stock":
                warm = [sys.executable, "-m", "mxpool", "warm", "--inference", options.model]
                subprocess.check_output(warm, env={**os.environ, "NUMBA_CACHE_DIR": cache})
            columns.append(cold | in_new_process("--engine", engine, NUMBA_CACHE_DIR=cache))
    print(f"{options.model:36}", *(f"{engine:>12}" for engine in ENGINES))
    for row in columns[0]:
        print(f"{row:36}", *(f"{column[row]:12.1f}" for column in columns))


if __name__ == "__main__":
    main()
