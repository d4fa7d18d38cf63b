"""One engine in a process of its own: ``worker.py ENGINE``. Cases come in and times go out."""

from __future__ import annotations

import importlib
import pickle
import sys
import time

from case import Timed, Unsupported

#: Calls are made back to back for about this long, as in a network, before waiting for them.
BURST_SECONDS = 0.002
SECONDS_PER_ROUND = 0.04


def burst(timed: Timed, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        timed.step()
    timed.wait()
    return (time.perf_counter() - start) / calls


def samples(timed: Timed) -> list[float]:
    burst(timed, 1)
    if (once := burst(timed, 1)) > 5 * SECONDS_PER_ROUND:
        return [once]
    calls = max(1, round(BURST_SECONDS / min(once, burst(timed, 1))))
    result, end = [], time.perf_counter() + SECONDS_PER_ROUND
    while len(result) < 3 or time.perf_counter() < end:
        result.append(burst(timed, calls))
    return result


def main() -> None:
    engine = importlib.import_module(f"engines.{sys.argv[1]}")
    reply: object = engine.VERSION
    while True:
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.flush()
        if (case := pickle.load(sys.stdin.buffer)) is None:
            return
        try:
            reply = samples(engine.prepare(case))
        except Unsupported:
            reply = None
        time.sleep(0.01)  # for its threads to stop spinning before the next engine starts


if __name__ == "__main__":
    main()
