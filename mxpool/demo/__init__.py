"""`mxpool demo`: the same code in a process with the plugin and in one without."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np

from mxpool.core.processors import physical_cores

from . import measure


def _measure(*options: str) -> Any:
    same_threads = {"OMP_NUM_THREADS": str(physical_cores()), **os.environ}
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run(
            [sys.executable, measure.__file__, file.name, *options], check=True, env=same_threads
        )
        return pickle.load(file)


def demo() -> None:
    print(f"Batch {measure.BATCH}, float32, times in ms. A first run also compiles the kernels.\n")
    sys.stdout.flush()
    stock, ours = _measure(), _measure("--mxpool")
    print(f"{'':30}{'forward':^24}{'forward + backward':^24}")
    print(f"{'':30}" + f"{'stock':>8}{'mxpool':>8}{'gain':>8}" * 2 + "  values")
    all_agree = True
    for (name, layout), theirs in stock.items():
        mine = ours[name, layout]
        agree = all(np.allclose(mine[i], theirs[i], rtol=1e-4, atol=1e-5) for i in (0, 1))
        all_agree &= agree
        times = "".join(
            f"{theirs[i]:8.2f}{mine[i]:8.2f}{theirs[i] / mine[i]:7.1f}x" for i in (2, 3)
        )
        print(f"{name:25}{layout:5}{times}  {'agree' if agree else 'DIFFER'}")
    if not all_agree:
        sys.exit("mxpool: outputs or gradients differ from stock's")
