"""The kernels at the vector widths of other processors."""

from pathlib import Path

import pytest
from numba.core.codegen import get_host_cpu_features
from processes import finish, python, start

TARGETS = {
    "AVX2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+f16c,+fma"},
    "SSE": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"},
}


def test_narrower_vectors():
    if "+avx2" not in get_host_cpu_features():
        pytest.skip("the other tests already run at the narrowest width")
    suites = [Path(__file__).with_name(f"test_{name}.py") for name in ("arrays", "precision")]
    suites.append(f"{Path(__file__).with_name('test_large_windows.py')}::test_random_problems")
    chosen = [*suites, "-k", "not test_other_dtypes_match_the_reference"]  # which compiles longest
    runs = []
    for name, target in TARGETS.items():
        assert f" {name}\n" in python("-m", "mxpool", "info", **target)
        runs.append(
            start("-m", "pytest", "-q", "-pno:cacheprovider", *chosen, OMP_NUM_THREADS=1, **target)
        )
    for run in runs:
        assert " passed" in finish(run)
