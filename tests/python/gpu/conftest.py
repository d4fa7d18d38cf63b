import sys
from pathlib import Path

import host_gpu
import pytest
from gpus import OnGpu, OnHost, Redirected, cupy_sees_a_gpu

from mxpool.backends import cuda
from mxpool.ops import devices

sys.path.append(str(Path(__file__).parents[1] / "cpu"))  # whose tests are shared, as upstream's are


@pytest.fixture(params=["host", "cupy"])
def gpu(request, monkeypatch):
    """Where the kernels run. `mxpool.ops` takes NumPy arrays there too."""
    if request.param == "host":
        monkeypatch.setattr(cuda, "gpu", host_gpu.gpu)
    elif not cupy_sees_a_gpu():
        pytest.skip("CuPy sees no GPU")
    chosen = OnHost() if request.param == "host" else OnGpu()
    monkeypatch.setattr(devices, "_HOST", Redirected(chosen))
    return chosen
