"""A real CUDA wheel on stand-in CUDA libraries, whose "GPU" memory is the host's.

MXNet's own threads launch mxpool's kernels, compiled for the host, so the results are real.
MXNet's own kernels do nothing. Run by the stage `unittest_gpu_dispatch`.
"""

import ctypes
import random
import re

import host_gpu
import mxnet as mx
import numpy as np
import pytest
from arrays import assert_close, sample
from driving import Layer, attach_ones, check_pooling, ndarray
from host_gpu import counter
from problems import problem
from processes import script
from reference import Reference

import mxpool
from mxpool.backends import cuda as device
from mxpool.backends import nvrtc
from mxpool.check import check
from mxpool.core.settings import plan_cache_bytes
from mxpool.native import loader
from mxpool.ops.pooling.cases import CASES

device.gpu, nvrtc.obstacle = host_gpu.gpu, lambda: None  # the host's compiler does for NVRTC

SHAPE, WINDOW = (2, 8, 9, 8), {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}
MODES = [None, {"inline_limit": 0}, {"static_alloc": True, "static_shape": True}]


def layer_of(params, flags):
    layer = Layer(lambda F, x: F.Pooling(x, **params))
    layer.hybridize(flags is not None, **(flags or {}))
    return layer


@pytest.mark.parametrize("flags", MODES, ids=str)
@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "params",
    [
        WINDOW,
        {**WINDOW, "pool_type": "lp", "p_value": 2},
        {"output_size": 4, "pool_type": "avg"},
        {"global_pool": True, "return_indices": True},
    ],
    ids=str,
)
def test_forward_and_backward(params, layout, grad_req, flags):
    params = {**params, "layout": layout}
    check_pooling(sample(SHAPE), params, "float32", grad_req, mx.gpu(), layer_of(params, flags))


@pytest.mark.parametrize("seed", range(40))
def test_random_problems(seed):
    draw, drawn = random.Random(seed), None
    while drawn is None:
        drawn = problem(draw, ["float16", "float32", "float64", "int8", "uint8", "int32"])
    layer = layer_of(drawn.params, MODES[seed % 3])
    check_pooling(drawn.data(), drawn.params, drawn.dtype, ctx=mx.gpu(), pool=layer)


def test_an_executor_may_want_only_the_indices():
    values, params = sample(SHAPE), {**WINDOW, "return_indices": True}
    graph = mx.sym.Pooling(mx.sym.var("x"), **params)[1]
    (indices,) = graph.bind(mx.gpu(), {"x": ndarray(values, ctx=mx.gpu())}).forward()
    assert_close(indices, Reference(values, params).indices)


def test_a_view_at_an_odd_offset():
    values, params = sample(SHAPE), {**WINDOW, "layout": "NHWC"}
    x = ndarray(np.append(0, values), ctx=mx.gpu())[1:].reshape(SHAPE)
    assert_close(mx.nd.Pooling(x, **params), Reference(values, params).y)


def test_adaptive_average_pooling():
    values = sample(SHAPE)
    y = mx.nd.contrib.AdaptiveAvgPooling2D(ndarray(values, ctx=mx.gpu()), output_size=(2, 5))
    assert_close(y, Reference(values, {"pool_type": "avg", "output_size": (2, 5)}).y)


@pytest.mark.parametrize("pool_type", ["max", "avg"])
def test_a_second_order_gradient_launches_all_four_passes(pool_type):
    """Its values would need MXNet's own kernels."""
    x = ndarray(sample(SHAPE), ctx=mx.gpu())
    attach_ones(x, "write")
    mx.nd.Pooling(x, **WINDOW).wait_to_read()  # after the self-check
    before = counter("kernels_run")
    with mx.autograd.record():
        y = mx.nd.Pooling(x, pool_type=pool_type, **WINDOW)
        (dx,) = mx.autograd.grad(y.sin(), [x], create_graph=True)
    dx.backward()
    mx.nd.waitall()
    assert counter("kernels_run") == before + 4


@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_unpooling(grad_req):
    x = ndarray([[[1, 5, 7, 2, 3]]], ctx=mx.gpu())
    y, indices = mx.nd.Pooling(x, kernel=2, stride=2, return_indices=True)
    attach_ones(y, grad_req)
    with mx.autograd.record():
        restored = mxpool.max_unpool(y, indices, 5)
    restored.backward(x)
    assert_close(restored, [[[0, 5, 7, 0, 0]]])
    assert_close(y.grad, np.array([[[5, 7]]]) + (grad_req == "add"))
    with pytest.raises(mx.MXNetError, match="indices has an entry"):
        mxpool.max_unpool(y, indices, 2).wait_to_read()


@pytest.mark.parametrize("number", [0, 1])
def test_kernels_go_to_mxnets_stream_on_the_arrays_device(number):
    mx.nd.Pooling(ndarray(sample(SHAPE), ctx=mx.gpu(number)), **WINDOW).wait_to_read()
    assert counter("last_context", ctypes.c_long) == 100 + number
    assert counter("last_stream", ctypes.c_long) == 1000 + number


def test_launching_takes_neither_the_gil_nor_a_wait():
    x = ndarray(sample(SHAPE), ctx=mx.gpu())
    mx.nd.Pooling(x, output_size=5).wait_to_read()
    before = counter("kernels_run"), counter("waits")
    wait_with_the_gil = ctypes.PyDLL(mx.base._LIB._name).MXNDArrayWaitAll
    results = [mx.nd.Pooling(x, output_size=5) for _ in range(20)]
    assert wait_with_the_gil() == 0
    assert (counter("kernels_run"), counter("waits")) == (before[0] + len(results), before[1])


def test_tables_are_freed_with_their_plans():
    before, plans = counter("allocations"), 1500
    loader.bridge().mxpool_limit_replies(ctypes.c_size_t(1 << 18))
    for length in range(100, 100 + plans):
        mx.nd.Pooling(mx.nd.empty((1, 1, length), mx.gpu()), output_size=3).wait_to_read()
    loader.bridge().mxpool_limit_replies(ctypes.c_size_t(plan_cache_bytes()))
    assert counter("allocations") - before < plans / 4


def test_pooling_in_place_is_refused():
    x = ndarray(sample(SHAPE), ctx=mx.gpu())
    with pytest.raises(mx.MXNetError, match="out shares memory with an input"):
        mx.nd.Pooling(x, kernel=(3, 3), pad=(1, 1), out=x).wait_to_read()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("", "CUDA error|cuda|CUDA"),  # the real CuPy, which has no real driver
        (
            "device.gpu = host_gpu.gpu; compile = host_gpu.compiled;"
            "host_gpu.compiled = lambda source: compile(source.replace('Average', 'Sum'))",
            "differs from the reference",
        ),
    ],
)
def test_a_gpu_that_fails_the_check_gives_an_error_at_the_call(fault, cause):
    source = f"""
        import host_gpu, mxnet as mx, mxpool, pytest
        from mxpool.backends import cuda as device, nvrtc
        nvrtc.obstacle = lambda: None
        {fault}
        message = r"(?s)failed their check on gpu.0.*({cause}).*Set MXPOOL_GPU_BACKEND=stock"
        for length in 4, 5:
            with pytest.raises(mx.MXNetError, match=message):
                mx.nd.Pooling(mx.nd.empty((1, 1, length), mx.gpu()), kernel=2)
        print(mx.nd.Pooling(mx.nd.ones((1, 1, 4)), kernel=2).sum().asscalar())
    """
    assert script(source) == "3.0\n"


def test_check_reports_on_a_gpu(capsys, monkeypatch):
    """MXNet's own kernels do nothing here, which the model must show."""
    monkeypatch.setenv("MXNET_USE_FUSION", "0")  # which needs a real NVRTC
    assert not check(["gpu1"])
    report = capsys.readouterr().out
    assert "GPUs      mxpool's kernels\n" in report and "\ncpu" not in report
    assert "\ngpu1, through MXNet: the host, sm_70, driver for CUDA 11.2\n" in report
    assert re.search(r"converted model, NHWC float32 +DIFFERS", report)
    assert report.endswith(f"\n{len(CASES)} ok, 1 DIFFERS\n")


@pytest.mark.parametrize("params", [{}, {"pool_type": "lp", "p_value": 2}], ids=str)
def test_the_cpu_works_with_this_wheel(params):
    check_pooling(sample(SHAPE), {"output_size": 3, "layout": "NHWC", **params})
