"""The files of a network, in ~/.cache/mxpool-benchmarks. Each is made when it is first needed."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from case import Case

ROOT = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "mxpool-benchmarks"
#: So slow that the weights stay as they are drawn, and clear of subnormal numbers.
LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 1e-9, 0.9, 1e-4
_SAMPLES = 4096


class Reference(NamedTuple):
    """What stock MXNet makes of a case, with no fusion."""

    shapes: dict[str, tuple[int, ...]]  # of each node's first output
    first_weight: str
    results: list[list[float]]


def _folder(case: Case) -> Path:
    return ROOT / f"{case.params['model']}-{case.shape[2]}x{case.shape[3]}"


def symbol_file(case: Case) -> Path:
    return _folder(case) / "symbol.json"


def weights_file(case: Case) -> Path:
    return _folder(case) / "weights.npz"


def reference_file(case: Case) -> Path:
    return _folder(case) / f"{'training' if case.train else 'inference'}-{case.shape[0]}.pickle"


def onnx_file(case: Case) -> Path:
    return _folder(case) / f"{case.shape[0]}.onnx"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A name to write `path` under, so that an interrupted run leaves no half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{os.getpid()}-{path.name}")
    yield partial
    partial.replace(path)


def make(path: Path, python: str, module: str, case: Case) -> Path:
    """Has a module of this package write `path`, in a process whose memory no engine pays for."""
    if not path.exists():
        done = subprocess.run(
            [python, "-W", "ignore", "-m", f"networks.{module}"],
            input=pickle.dumps(case),
            capture_output=True,
            cwd=Path(__file__).parent.parent,
        )
        if done.returncode:
            raise RuntimeError(f"cannot make {path}:\n{done.stderr.decode()}")
    return path


def reference(case: Case) -> Reference:
    return pickle.loads(reference_file(case).read_bytes())


def images(case: Case, channels_last: bool = False) -> np.ndarray:
    x = np.random.RandomState(0).standard_normal(case.shape).astype(np.float32)
    # Without colours of their own all pool to one mean, and BatchNorm would normalize rounding.
    x[1:] += np.random.RandomState(1).standard_normal((len(x) - 1, x.shape[1], 1, 1))
    return np.ascontiguousarray(np.moveaxis(x, 1, -1)) if channels_last else x


def sampled(results: list[np.ndarray]) -> list[list[float]]:
    """Enough of each channels-first array to compare engines by, as lists, which any NumPy reads.

    A prediction's results are its outputs. A training step's are its loss, and the gradient of the
    first convolution's weight, which every layer has a part in.
    """
    return [
        each.ravel()[np.linspace(0, each.size - 1, min(each.size, _SAMPLES), dtype=int)].tolist()
        for each in results
    ]


def disagreement(case: Case, results: list[list[float]]) -> str:
    """Nothing, if the root-mean-square error of each result is no more than rounding explains."""
    exact, norm = case.dtype == "float32", np.linalg.norm
    pairs = list(zip(results, reference(case).results, strict=True))
    limits = [1e-3 if exact else 0.1] * len(pairs)
    if case.train:
        # Rounding flips ReLUs, and each BatchNorm magnifies that: noise of 1e-6 on the images moves
        # stock's own gradient by up to 0.12. In bfloat16, only its norm can be compared.
        limits[1] = 0.25 if exact else 0.5
        pairs[1] = pairs[1] if exact else tuple(map(norm, pairs[1]))
    errors = [norm(np.subtract(actual, expected)) / norm(expected) for actual, expected in pairs]
    if np.less_equal(errors, limits).all():
        return ""
    return f"the relative errors are {np.round(errors, 5)}, but may be {limits}"
