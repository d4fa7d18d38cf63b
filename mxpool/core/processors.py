"""How many threads can really run at once."""

from __future__ import annotations

import math
import os
from pathlib import Path


def physical_cores(root: Path = Path("/sys")) -> int:
    """Those that this process may run on, and no more than its container's share of their time."""

    def words(*names: str) -> tuple[str, ...]:
        files = filter(Path.exists, map(root.joinpath, names))
        return tuple(word for file in files for word in file.read_text().split())

    siblings = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({words(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    version_1 = (f"fs/cgroup/cpu/cpu.cfs_{name}_us" for name in ("quota", "period"))
    quota, period = words("fs/cgroup/cpu.max") or words(*version_1) or ("max", "")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdecimal() else cores
