"""Imperative calls that the bridge pushes itself, and the memory of their results."""

import json

import mxnet as mx
import numpy as np
import pytest
from processes import script

import mxpool  # noqa: F401

HALVE = {"kernel": (2, 2), "stride": (2, 2), "pool_type": "avg"}
#: One that runs on the caller's thread, and one that goes to the engine's.
SIZES = pytest.mark.parametrize("shape", [(1, 2, 4, 4), (2, 64, 64, 64)], ids=str)


@SIZES
@pytest.mark.parametrize("bulk", [0, 50])
def test_calls_keep_their_place_among_writes(shape, bulk):
    x, results = mx.nd.zeros(shape), []
    with mx.engine.bulk(bulk):
        for _ in range(20):
            x += 1
            results.append(mx.nd.Pooling(x, **HALVE))
    for step, y in enumerate(results, 1):
        assert (y.asnumpy() == step).all()


@SIZES
def test_an_earlier_failure_reaches_the_result(shape):
    y = mx.nd.Pooling(mx.nd.random.normal(0, -1, shape), **HALVE)
    with pytest.raises(mx.MXNetError, match="scale parameter"):
        y.wait_to_read()


@SIZES
def test_the_result_stays_on_the_device_of_a_dropped_input(shape):
    y = mx.nd.Pooling(mx.nd.full(shape, 3, mx.cpu(1)), **HALVE)
    assert y.context == mx.cpu(1) and (y.asnumpy() == 3).all()


def test_lists_are_read_at_each_call():
    x, kernel = mx.nd.ones((1, 1, 6, 6)), [2, 2]
    assert mx.nd.Pooling(x, kernel=kernel).shape == (1, 1, 5, 5)
    kernel[0] = 3
    assert mx.nd.Pooling(x, kernel=kernel).shape == (1, 1, 4, 5)
    assert mx.nd.Pooling(x, kernel=np.array(kernel)).shape == (1, 1, 4, 5)


def test_the_profiler_counts_calls(tmp_path):
    source = """
        import mxnet as mx, mxpool
        mx.profiler.set_config(profile_all=True, aggregate_stats=True)
        mx.profiler.set_state("run")
        for shape in [(1, 2, 4, 4), *[(8, 64, 64, 64)] * 2]:
            mx.nd.Pooling(mx.nd.ones(shape), kernel=(2, 2), pool_type="avg").wait_to_read()
        mx.nd.waitall()
        mx.profiler.set_state("stop")
        print(mx.profiler.dumps(format="json"))
    """
    report = json.loads(script(source, cwd=tmp_path))
    assert report["Time"]["operator"]["Pooling"]["Count"] == 3


def test_a_large_result_reuses_memory_only_once_it_is_free():
    x, kept = mx.nd.zeros((1, 64, 512, 512)), {}
    for step in range(12):
        x += 1
        y = mx.nd.Pooling(x, **HALVE)
        if step % 3 == 0:
            kept[step + 1] = y[0, 5:]  # a view, which outlives its array
    for value, view in kept.items():
        assert (view.asnumpy() == value).all()


def test_spare_memory_is_reused_bounded_and_given_back():
    source = """
        import resource
        import mxnet as mx, mxpool
        def resident():
            (mx.nd.ones(1) + 1).wait_to_read()  # the engine's thread frees arrays between tasks
            return int(open("/proc/self/statm").read().split()[1]) * 4096 // 2**20
        def pool(data):
            mx.nd.Pooling(data, kernel=(2, 2), pool_type="avg")
            mx.nd.waitall()
        x = mx.nd.ones((64, 16, 129, 129))
        pool(x[:1])
        before = resident()
        pool(x)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(20):
            pool(x)
        print((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) // 20)
        for batch in range(40, 64):
            pool(x[:batch])
        print(resident() - before)
        mx.cpu().empty_cache()
        print(resident() - before)
    """
    faults, held, left = map(int, script(source).split())
    assert faults < 16  # of the 32 that a fresh 64 MiB would take at the least
    assert held < 256 + 16 and left < 16
