"""`mxpool check`: compares mxpool with the reference on each device, and prints a report."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from mxpool.core.errors import OperatorError
from mxpool.info import summary
from mxpool.ops.pooling.cases import CASES, Case

from .devices import Device, Skipped, find_devices

#: The error of each result that was compared, and the most that it may be.
Errors = Mapping[str, tuple[float, float]]

_SETTINGS = ("MXPOOL_", "MXNET_", "NUMBA_CPU_", "OMP_", "DNNL_", "ONEDNN_", "CUDA_VISIBLE_")


def _pooling_errors(device: Device, case: Case) -> Errors:
    inferred, recorded, gradient = device.pool(case)
    results = {"inference": inferred, "output": recorded, "gradient": gradient}
    return {name: (case.error(name, result), case.tolerance) for name, result in results.items()}


def _row(name: str, compare: Callable[[], Errors]) -> str:
    """Prints a comparison and returns its verdict. The name comes first, in case of a crash."""
    print(f"  {name:32}", end="", flush=True)
    try:
        errors = compare()
    except Skipped as reason:
        verdict, details = "skipped", str(reason)
    except Exception as error:
        message = str(error).strip().replace("\n", "\n    ")
        verdict, details = "FAILED", f"{type(error).__name__}: {message}"
    else:
        verdict = "ok" if all(error <= most for error, most in errors.values()) else "DIFFERS"
        details = "  ".join(f"{result} {error:.0e}" for result, (error, _) in errors.items())
    print(f"{verdict:9}{details}", flush=True)
    return verdict


def check(names: Sequence[str]) -> bool:
    """Whether all is right on the devices with these names, or else on every one."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # or cuDNN may round float32 to 10 bits
    devices, notes = find_devices()
    for name in set(names) - {device.name for device in devices}:
        found = ", ".join(dict.fromkeys(device.name for device in devices))
        raise OperatorError("; ".join([f"there is no device {name!r}, only {found}", *notes]))
    given = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(_SETTINGS)]
    print(summary(), f"{'settings':10}{' '.join(given) or 'none'}", *notes, sep="\n")
    print("\nErrors are relative to float64 results. A first run also compiles the kernels.")
    verdicts = Counter[str]()
    for device in devices:
        if not names or device.name in names:
            print(f"\n{device}", flush=True)
            rows = {str(case): partial(_pooling_errors, device, case) for case in CASES}
            rows["converted model, NHWC float32"] = partial(device.model_errors)
            verdicts.update(_row(*each) for each in rows.items())
    print("\n" + ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    return verdicts.keys() <= {"ok", "skipped"}
