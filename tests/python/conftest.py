import os

import pytest

# MXNet takes half of the cores unless told, which on a small machine would leave threads untested.
os.environ.setdefault("OMP_NUM_THREADS", "2")


@pytest.fixture(params=["numba", "onednn"])
def backend(request, monkeypatch):
    monkeypatch.setenv("MXPOOL_BACKEND", request.param)
    return request.param
