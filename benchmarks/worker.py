"""One engine in a process of its own: ``worker.py ENGINE``. Cases come in and times go out."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
import time

from case import Timed, Unsupported

#: Calls are made back to back for about this long, as in a network, before waiting for them.
BURST_SECONDS = 0.002
SECONDS_PER_ROUND = 0.015


def burst(timed: Timed, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        timed.step()
    timed.wait()
    return (time.perf_counter() - start) / calls


def samples(timed: Timed) -> list[float]:
    if (once := burst(timed, 1)) > 3 * SECONDS_PER_ROUND:  # too long for cold caches to matter
        return [once]
    calls = max(1, round(BURST_SECONDS / min(once, burst(timed, 1))))
    result, end = [], time.perf_counter() + SECONDS_PER_ROUND
    while len(result) < 2 or time.perf_counter() < end:
        result.append(burst(timed, calls))
    return result


def settle() -> None:
    """Wait for this engine's threads to stop spinning, so that the next one has the cores."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.002)
        if time.process_time() - before < 0.0004:
            return


def main() -> None:
    engine = importlib.import_module(f"engines.{sys.argv[1]}")
    reply: object = engine.VERSION
    prepared = timed = None
    while True:
        settle()
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.flush()
        if (case := pickle.load(sys.stdin.buffer)) is None:
            return
        if case != prepared:
            prepared, timed = case, None
            with contextlib.suppress(Unsupported):
                timed = engine.prepare(case)
                burst(timed, 2)  # compiles, and allocates what is kept
        reply = samples(timed) if timed else None


if __name__ == "__main__":
    main()
