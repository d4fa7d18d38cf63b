import os

import pytest

# MXNet takes half of the cores unless told, which on a small machine would leave threads untested.
os.environ.setdefault("OMP_NUM_THREADS", "2")


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the fuzzers and load tests in full")


@pytest.fixture
def rounds(request):
    """How many inputs a fuzzer or a load test takes."""
    return 100_000 if request.config.getoption("--soak") else 4_000


@pytest.fixture(params=["numba", "onednn"])
def backend(request, monkeypatch):
    monkeypatch.setenv("MXPOOL_BACKEND", request.param)
    return request.param
