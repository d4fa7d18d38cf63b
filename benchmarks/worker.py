"""One engine in a process of its own: ``worker.py MODULE SETTINGS``. Cases in, turns out."""

from __future__ import annotations

import ctypes
import gc
import importlib
import json
import os
import pickle
import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from case import Case, Timed, Turn, Unsupported
from networks import store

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


def peak_bytes() -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def forget_peak() -> None:
    """Return what setting up has freed to the system, and start the peak afresh."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def warmed(engine: Any, case: Case, settings: dict[str, Any]) -> tuple[Timed | None, bool]:
    """The case's step after it has compiled and allocated, and whether it is wrong."""
    try:
        timed = engine.prepare(case, **settings)
        if timed.results:
            if wrong := store.disagreement(case, store.sampled(timed.results())):
                print(f"{engine.VERSION} on {case}: {wrong}", file=sys.stderr)
            timed.wait()
            forget_peak()
        else:
            wrong = ""
            burst(timed, 1)
        burst(timed, 1)
    except Unsupported:
        return None, False
    except Exception:  # the table goes on, and marks the cell
        traceback.print_exc(-2)
        return None, True
    return timed, bool(wrong)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints is no reply
    engine, settings = importlib.import_module(f"engines.{sys.argv[1]}"), json.loads(sys.argv[2])
    reply: object = engine.VERSION
    prepared = None
    while True:
        settle()
        pickle.dump(reply, replies)
        replies.flush()
        if (case := pickle.load(sys.stdin.buffer)) is None:
            return
        if case != prepared:
            prepared, timed = case, None
            timed, wrong = warmed(engine, case, settings)
        reply = Turn(samples(timed) if timed else [], wrong, peak_bytes())


if __name__ == "__main__":
    main()
