"""`mxpool.ops` on CuPy arrays."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import assert_close, sample
from gpus import cupy_sees_a_gpu
from reference import Reference

from mxpool import ops
from mxpool.backends import cuda
from mxpool.ops import devices
from mxpool.ops.pooling import self_check

if not cupy_sees_a_gpu():
    pytest.skip("CuPy sees no GPU", allow_module_level=True)

import cupy

WINDOW = {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("params", [{}, {"pool_type": "avg"}, {"pool_type": "lp", "p_value": 2}])
@pytest.mark.parametrize("view", ["plain", "offset", "transposed"])
def test_public_functions(view, params, layout):
    params, values = {**WINDOW, **params, "layout": layout}, sample((2, 8, 9, 16))
    x = cupy.asarray(values, np.float32, order="F" if view == "transposed" else "C")
    if view == "offset":
        x = cupy.concatenate([cupy.zeros(1, np.float32), x.ravel()])[1:].reshape(x.shape)
    reference = Reference(values, params)
    dy = sample(reference.y.shape, seed=1)
    y, pull_back = ops.pool_vjp(x, **params)
    assert_close(y.get(), reference.y)
    assert_close(ops.pool(x, **params).get(), reference.y)
    assert_close(pull_back(cupy.asarray(dy)).get(), reference.gradient(dy))
    assert_close(ops.pool_grad(x, cupy.asarray(dy), **params).get(), reference.gradient(dy))


def test_indices_and_unpooling():
    x = cupy.array([[[1, 5, 7, 2, 3]]], np.float16)
    y, indices = ops.pool(x, kernel=2, stride=2, return_indices=True)
    assert indices.tolist() == [[[1, 2]]]
    assert ops.max_unpool(y, indices, output_size=5).tolist() == [[[0, 5, 7, 0, 0]]]


def test_work_is_queued_on_the_current_stream():
    """A capture records that stream alone, and fails on any wait."""
    x, stream = cupy.zeros((1, 2, 6, 6), np.float32), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        ops.pool(x, output_size=4)
        stream.begin_capture()
        y = ops.pool(x, output_size=4)
        graph = stream.end_capture()
        x.fill(3)
        graph.launch()
        assert (y == 3).all()


def test_any_thread_may_call():
    x = cupy.asarray(sample((2, 8, 20, 20)), np.float32)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda size: ops.pool(x, output_size=size), range(1, 13))
    for size, y in enumerate(results, 1):
        assert_close(y.get(), Reference(x.get(), {"output_size": size}).y)


def test_a_plan_may_be_dropped_with_work_in_flight():
    x = cupy.ones((64, 64, 100, 100), np.float32)
    results = [ops.pool(x, output_size=37, pool_type="avg") for _ in range(50)]
    devices._runner.cache_clear()
    gc.collect()
    ops.pool(x[:1], output_size=36)
    assert all((y == 1).all() for y in results)


def test_tables_can_be_freed_by_a_thread_that_never_used_the_gpu():
    gpu = cuda.gpu(0)
    free, address = gpu.release(gpu.upload(b"table"))
    with ThreadPoolExecutor(1) as pool:
        assert (
            pool.submit(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(free), address).result()
            == 0
        )


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("params", [{"kernel": (2, 2), "stride": (2, 2)}, {"global_pool": True}])
def test_more_than_2_to_the_32_elements(params, layout):
    if cupy.cuda.Device().mem_info[0] < 24 << 30:
        pytest.skip("needs 24 GB")
    x = cupy.zeros((2**14 + 3, 64, 64, 64), np.float16)
    x[-1] = cupy.asarray(sample(x.shape[1:]))
    y, pull_back = ops.pool_vjp(x, layout=layout, **params)
    reference = Reference(x[-1:].get(), {"layout": layout, **params})
    assert_close(y[-1:].get(), reference.y)
    assert_close(pull_back(y)[-1:].get(), reference.gradient(reference.y))
    del x, y, pull_back
    cupy.get_default_memory_pool().free_all_blocks()


def test_an_empty_batch_gives_an_empty_result():
    assert ops.pool(cupy.zeros((0, 3, 4), np.float32), kernel=2).shape == (0, 3, 3)


def test_the_self_check_passes():
    assert self_check.run(0) is None
