"""The source of a kernel: the templates, and a few lines that specialise them."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mxpool.backends.cuda import KERNEL
from mxpool.core.dtypes import DType

from ..reductions import Reduction
from .job import Job

MAX_THREADS = 256

_FOLDER = Path(__file__).with_name("kernels")
_TEMPLATES = ("numbers", "reducers", "job", "tiles", "sites", "patches", "walks", "unpool")
NUMBERS = {"float32": "Float", "float64": "double"}


@cache
def templates(device: Path = _FOLDER / "device.cuh") -> str:
    files = [device, *(_FOLDER / f"{name}.cuh" for name in _TEMPLATES)]
    texts = (f'#line 1 "{file.name}"\n{file.read_text()}' for file in files)
    check = f'static_assert(sizeof(Job) == {ctypes.sizeof(Job)}, "job.py differs");'
    return "\n".join([f"constexpr int kMaxThreads = {MAX_THREADS};", *texts, check, ""])


def template(name: str, *arguments: object) -> str:
    texts = (str(each).lower() if isinstance(each, bool) else str(each) for each in arguments)
    return f"{name}<{', '.join(texts)}>"


def _reducer(reduction: Reduction) -> str:
    return template(reduction.name, "Dtype", "Number", *filter(None, [reduction.p]))


@dataclass(frozen=True)
class Recipe:
    """All that a pooling kernel is specialised on. No size is part of it."""

    strategy: str
    reduction: Reduction
    dtype: DType
    accumulator: str
    argmax_dtype: str | None
    rank: int
    #: Channels to a thread.
    lanes: int
    backward: bool
    one_channel: bool
    #: Whether every output has the same divisor.
    even: bool
    #: The threads of a block that stages its tile, or 0.
    stage_threads: int
    may_add: bool
    teams: bool

    def source(self) -> str:
        flags = {
            "kBackward": self.backward,
            "kOneChannel": self.one_channel,
            "kEven": self.even,
            "kStaged": self.stage_threads > 0,
            "kMayAdd": self.may_add,
            "kTeams": self.teams,
        }
        return f"""
struct Recipe {{
  using Dtype = {self.dtype.name};
  using Number = {NUMBERS[self.accumulator]};
  using Key = {"int" if self.argmax_dtype == "int32" else "unsigned char"};
  using Reducer = {_reducer(self.reduction)};
  using Strategy = {self.strategy};
  static constexpr int kRank = {self.rank}, kLanes = {self.lanes};
  static constexpr int kStageThreads = {self.stage_threads or 1};
  static constexpr bool {", ".join(f"{name} = {int(flag)}" for name, flag in flags.items())};
}};
KERNEL void {KERNEL}(const Arrays arrays, const Job job) {{ run_tile<Recipe>(arrays, job); }}
"""
