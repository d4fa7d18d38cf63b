"""The kernels compile for real GPUs, which takes no GPU."""

import re

import nvrtc
import pytest
from gpu_problems import PROBLEMS
from passes import passes_of, use_of

from mxpool.core.dtypes import DTYPES
from mxpool.ops.pooling.cuda import source, unpool
from mxpool.ops.pooling.cuda.schedule import GpuSchedule
from mxpool.ops.pooling.cuda.view import View

pytestmark = [
    pytest.mark.skipif(not nvrtc.library(), reason="NVRTC's wheel is not installed"),
    pytest.mark.parametrize("architecture", ["sm_70", "sm_80", "sm_90"]),
]
_WIDE_LOAD = re.compile(r"ld\.global[.a-z]*\.(v4\.[ubf]32|v2\.[ubf]64)|cp\.async\.cg.*, 16;")


def compiled(architecture, specialisation):
    ptx, code = nvrtc.compile_for(architecture, source.templates() + specialisation)
    assert code.startswith(b"\x7fELF")
    assert not re.search(r"\b(atom|red)\.", ptx)
    return ptx


@pytest.mark.parametrize(
    "name",
    [
        "bands",
        "few_channels",
        "vectors",
        "byte_teams",
        "staged_row_vectors",
        "direct_row_vectors",
        "vector_runs",
        "upsampling",
    ],
)
def test_pooling_loads_16_bytes_at_a_time(name, architecture):
    for pass_ in passes_of(PROBLEMS[name], tangent=False)[-2:]:
        schedule = GpuSchedule(View(use_of(PROBLEMS[name]).plan.problem, pass_, aligned=True))
        ptx = compiled(architecture, schedule.source())
        assert _WIDE_LOAD.search(ptx) or (name == "direct_row_vectors" and schedule.view.backward)


@pytest.mark.parametrize("function", ["check_indices", "unpool", "unpool_gradient"])
def test_unpooling(function, architecture):
    assert "st.global" in compiled(architecture, unpool.source(function, DTYPES["float16"]))
