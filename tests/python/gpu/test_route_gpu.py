"""What `mxpool.ops` asks of CuPy and of the driver, with stand-ins for both."""

import contextlib
import ctypes
import gc
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import host_gpu
import numpy as np
import pytest
from arrays import assert_close, sample
from host_gpu import counter
from reference import Reference

from mxpool import check, ops
from mxpool.backends import cuda
from mxpool.ops import devices
from mxpool.ops.pooling.cases import EACH_STRATEGY


class SecondGpu(contextlib.nullcontext):
    id = 1


class Array(np.ndarray):
    device = SecondGpu()
    data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data))
    get = np.ndarray.__array__


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    module = SimpleNamespace(
        ndarray=Array,
        asarray=lambda *given, order=None: np.asarray(*given, order=order).view(Array),
        empty=lambda *given: np.empty(*given).view(Array),
        cuda=SimpleNamespace(
            Device=SecondGpu,
            get_current_stream=lambda number: SimpleNamespace(ptr=70 + number),
            runtime=SimpleNamespace(getDeviceCount=lambda: 2),
        ),
        __spec__=ModuleSpec("cupy", None),
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setattr(cuda, "gpu", host_gpu.gpu)
    yield
    devices._runner.cache_clear()


@pytest.mark.parametrize("offset", [0, 1])
def test_kernels_go_to_the_current_stream_of_the_arrays_device(offset):
    values, params = sample((2, 6, 7, 8)), {"kernel": (3, 3), "layout": "NHWC"}
    x = np.append([0] * offset, values).astype(np.float32)[offset:].reshape(values.shape)
    reference = Reference(values, params)
    y, pull_back = ops.pool_vjp(x.view(Array), **params)
    assert counter("last_context", ctypes.c_long) == 101
    assert counter("last_stream", ctypes.c_long) == 71
    assert isinstance(y, Array)
    assert_close(y, reference.y)
    assert_close(pull_back(reference.y.view(Array)), reference.gradient(reference.y))
    with pytest.raises(ops.OperatorError, match="dy is on the CPU, but the data is on GPU 1"):
        pull_back(reference.y)


def test_tables_are_freed_with_their_plan():
    gc.collect()
    before = counter("allocations")
    ops.pool(np.ones((1, 1, 30), np.float32).view(Array), output_size=7)
    assert counter("allocations") == before + 1
    devices._runner.cache_clear()
    assert counter("allocations") == before


def test_check_reports_on_cupy_arrays(monkeypatch, capsys):
    monkeypatch.setattr(check, "CASES", EACH_STRATEGY[:1])
    monkeypatch.setattr(check, "summary", str)
    assert check.check(["gpu1"])
    report = capsys.readouterr().out
    assert "gpu1, through CuPy: the host" in report and report.endswith("1 ok, 1 skipped\n")
    assert counter("last_context", ctypes.c_long) == 101
