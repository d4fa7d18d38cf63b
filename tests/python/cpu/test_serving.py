"""What keeps a server fast: shared plans, one OpenMP team, and kernels compiled ahead of time."""

import os
import threading

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn
from processes import python, script

import mxpool
from mxpool.core.routine import Pass
from mxpool.native import planner


@pytest.fixture
def planned(monkeypatch):
    """The passes of each plan that is made from now on."""
    made, plan = [], planner._Node._plan

    def noting(self, use, passes, threads):
        made.append(passes)
        return plan(self, use, passes, threads)

    monkeypatch.setattr(planner._Node, "_plan", noting)
    return made


def test_a_plan_serves_every_thread_and_a_prediction_plans_no_gradient(planned):
    net = mxpool.to_channels_last(nn.Conv2D(11, 3, in_channels=7))
    net.initialize()
    net.hybridize()
    for _ in range(3):
        thread = threading.Thread(target=lambda: net(mx.nd.ones((1, 23, 19, 7))).wait_to_read())
        thread.start()
        thread.join()
    assert planned == [1 << Pass.INFER]


def test_memory_levels_off_over_ever_new_sizes():
    source = """
        import mxnet as mx, mxpool
        y = mx.sym.var("data")
        for filters in range(8, 16):
            y = mx.sym.Convolution(y, kernel=(1, 1), num_filter=filters, layout="NHWC")
        for number in range(700):
            shape = (1, 4 + number % 20, 4 + number // 20, 8)
            y.simple_bind(mx.cpu(), "null", data=shape).forward()[0].wait_to_read()
            if number in (500, 699):
                print(int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20)
    """
    early, late = map(int, script(source, MXPOOL_PLAN_CACHE_MB=8).split())
    assert late - early < 20


def test_a_bad_bound_is_named():
    assert "MXPOOL_PLAN_CACHE_MB" in script("import mxpool", status=1, MXPOOL_PLAN_CACHE_MB="1GB")


def test_numpy_copies_start_no_threads():
    counts = []

    def copy():
        x = mx.nd.ones((1000, 1000))
        (x + x).wait_to_read()
        counts.append(len(os.listdir("/proc/self/task")))
        values = np.arange(x.size, dtype="float32").reshape(x.shape)
        counts.append((mx.nd.array(values).asnumpy() == values).all())
        counts.append(len(os.listdir("/proc/self/task")))

    thread = threading.Thread(target=copy)  # which has no team yet
    thread.start()
    thread.join()
    before, copied, after = counts
    assert copied and after <= before


def test_after_warming_a_first_call_compiles_nothing_and_writes_nothing(tmp_path):
    net = nn.HybridSequential()
    net.add(nn.Conv2D(32, 1), nn.BatchNorm(), nn.Conv2D(32, 1), nn.GlobalMaxPool2D())
    net.initialize()
    net.hybridize()
    net(mx.nd.ones((1, 3, 8, 8)))
    net.export(str(tmp_path / "net"))
    files, cache = [tmp_path / "net-symbol.json", tmp_path / "net-0000.params"], tmp_path / "cache"
    said = python("-m", "mxpool", "warm", "--inference", files[0], NUMBA_CACHE_DIR=cache)
    assert f"kernels are ready in {cache}" in said
    source = """
        import os, sys, mxnet as mx, mxpool
        from numba.core import event
        def read_only(name, arguments):  # permissions would not stop root
            writes = name == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or name == "os.mkdir":
                raise PermissionError(arguments[0])
        sys.addaudithook(read_only)
        mxpool.accelerate()
        net = mx.gluon.SymbolBlock.imports(sys.argv[1], "data", sys.argv[2])
        with event.install_recorder("numba:run_pass") as passes:
            net(mx.nd.ones((2, 3, 75, 41))).wait_to_read()
        print(mxpool.acceleration_report()[0].accelerated, bool(passes.buffer))
    """
    assert script(source, *files, NUMBA_CACHE_DIR=cache) == "True False\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet19"], "neither a -symbol.json file nor a zoo model"),
        (["alexnet", "--shape", "1,3,4,4"], "alexnet does not take (1, 3, 4, 4)"),
    ],
)
def test_warm_names_what_is_wrong(arguments, message):
    assert message in python("-m", "mxpool", "warm", *arguments, status=1)
