"""Long and busy jobs: no hang, no crash, no growth, and the same values."""

import json
import signal
import textwrap

import pytest
from processes import finish, script, start

ENGINES = pytest.mark.parametrize(
    "engine", ["ThreadedEnginePerDevice", "ThreadedEngine", "NaiveEngine"]
)

#: `step` pools and differentiates with MXNet, and compares both with the NumPy interface.
JOB = """
import faulthandler, os, sys, numpy as np, mxpool, mxnet as mx
faulthandler.dump_traceback_later(int(os.environ.get("PATIENCE", 200)), exit=True)
def step(size):
    values = np.random.default_rng(size).standard_normal((1, size, size, 16), np.float32)
    params = {"pool_type": "avg", "output_size": size // 2 + 1, "layout": "NHWC"}
    x = mx.nd.array(values)
    x.attach_grad()
    with mx.autograd.record():
        y = mx.nd.Pooling(x, **params)
    y.backward(y)
    expected, pull_back = mxpool.ops.pool_vjp(values, **params)
    same = (y.asnumpy() == expected).all() and (x.grad.asnumpy() == pull_back(expected)).all()
    return float(same)
def queue_work():
    big = mx.nd.ones((8, 64, 128, 128))
    return [mx.nd.Pooling(big, kernel=(3, 3), pool_type="avg") for _ in range(5)]
SIZES = [4, 200, 10, 300] * 4
"""


def job(source):
    return JOB + textwrap.dedent(source)


@ENGINES
def test_threads_and_forks_with_work_in_flight(engine, backend):
    source = """
        import concurrent.futures
        assert all(map(step, SIZES))
        queued = queue_work()
        data = mx.gluon.data.SimpleDataset(SIZES).transform(step)
        loader = mx.gluon.data.DataLoader(data, 2, num_workers=2)
        print(sum(batch.sum() for batch in loader).asscalar())
        queued = queue_work()
        if (child := os.fork()) == 0:
            os._exit(0 if step(77) and queued[-1].asnumpy().min() == 1 else 1)
        print(os.waitpid(child, 0)[1])
        with concurrent.futures.ThreadPoolExecutor(int(sys.argv[1])) as threads:
            print(sum(threads.map(step, SIZES)))
        queued = queue_work()  # and exit
    """
    threads = 1 if engine == "NaiveEngine" else 4  # which is not thread-safe
    output = script(job(source), threads, MXNET_ENGINE_TYPE=engine)
    assert output.split() == ["16.0", "0", "16.0"]


def test_spawned_workers(tmp_path):
    source = """
        if __name__ == "__main__":
            import multiprocessing
            queued = queue_work()
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                print(sum(pool.map(step, SIZES)))
    """
    (tmp_path / "job.py").write_text(job(source))
    assert finish(start(tmp_path / "job.py")) == "16.0\n"


def test_a_fork_while_another_thread_compiles(tmp_path):
    source = """
        import threading
        from numba.core import event
        from mxpool.jit import threads
        compiling, forked, lock = threading.Event(), threading.Event(), threads.planning
        class Planning:  # keeps the thread out of MXNet's engine, which a fork must not overlap
            def __enter__(self):
                lock.acquire()
            def __exit__(self, *_):
                lock.release()
                if compiling.is_set() and threading.current_thread() is thread:
                    forked.wait()
        threads.planning = Planning()
        class Listener(event.Listener):
            on_start = on_end = lambda self, _: compiling.set()
        event.register("numba:run_pass", Listener())
        def total(dtype):
            return mx.nd.Pooling(mx.nd.ones((1, 1, 4), dtype=dtype), (4,), "sum").asscalar()
        thread = threading.Thread(target=total, args=["float64"])
        thread.start()
        compiling.wait()
        if (child := os.fork()) == 0:
            import signal
            signal.alarm(60)
            os._exit(0 if total("float64") == 4 else 1)
        forked.set()
        print(os.waitpid(child, 0)[1])
        thread.join()
    """
    assert script(job(source), NUMBA_CACHE_DIR=tmp_path) == "0\n"


@ENGINES
def test_ctrl_c_with_work_queued(engine):
    source = """
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        queued = [queue_work() for _ in range(3)]
        print(flush=True)
        while True:  # one long sleep would miss a signal that came just before it
            time.sleep(0.01)
    """
    process = start("-c", job(source), MXNET_ENGINE_TYPE=engine)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert finish(process, -signal.SIGINT).endswith("KeyboardInterrupt\n")


def test_signals_that_arrive_while_the_bridge_asks_python():
    """A timer raises at every point of planning. No array dies, since __del__ would swallow it."""
    source = """
        import itertools, random, signal
        step(4)
        def stop(*_):
            raise random.choice([KeyboardInterrupt, SystemExit(7)])
        signal.signal(signal.SIGALRM, stop)
        x, sizes, kept, seen = mx.nd.ones((1, 2, 9)), itertools.count(1), [], set()
        mx.nd.Pooling(x, output_size=5, pool_type="avg")
        for _ in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 4e-4))
                for size in itertools.islice(sizes, 5):
                    kept.append(mx.nd.Pooling(x, (size,), "avg", pooling_convention="same"))
                signal.setitimer(signal.ITIMER_REAL, 0)
            except (KeyboardInterrupt, SystemExit) as stopped:
                seen.add(getattr(stopped, "code", 0))
        print(sorted(seen), step(33), all((y.asnumpy() == 1).all() for y in kept))
    """
    assert script(job(source)) == "[0, 7] 1.0 True\n"


def test_ever_new_sizes_neither_compile_nor_grow(rounds):
    """A graph from before all the evictions still runs after them."""
    source = """
        import json, time
        from driving import Layer
        from numba.core import event
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
        def call(number):
            shape = np.add(np.unravel_index(number, (14, 53, 47, 3)), (1, 3, 3, 3)).tolist()
            params = {"pool_type": "avg", "layout": ("NCHW", "NHWC")[number % 2]}
            params.update({"output_size": 2} if number % 4 < 2 else {"kernel": (3, 3)})
            y = mx.nd.Pooling(mx.nd.ones(shape), **params).asnumpy()
            assert y.min() == y.max() == 1
            if number % 4 == 0:
                assert (mxpool.ops.pool(np.ones(shape, np.float32), **params) == y).all()
        layer = Layer(lambda F, x: F.Pooling(x, output_size=5, pool_type="avg"))
        layer.hybridize(static_alloc=True, static_shape=True)
        x = mx.nd.random.uniform(shape=(2, 3, 17, 19))
        x.attach_grad()
        with mx.autograd.record():
            pending = mx.nd.Pooling(x, output_size=1, pool_type="avg")
        before = layer(x).asnumpy()
        rounds, sizes = int(sys.argv[1]), []
        for number in range(4):
            call(number)
        started = time.perf_counter()
        with event.install_recorder("numba:run_pass") as passes:
            for number in range(rounds):
                call(number)
                if number % (rounds // 40) == 0:
                    sizes.append(resident())
        each = (time.perf_counter() - started) / rounds * 1e3
        pending.backward()
        assert (layer(x).asnumpy() == before).all() and np.allclose(x.grad.asnumpy(), 1 / 17 / 19)
        report = {"compiled": bool(passes.buffer), "ms a round": each}
        print(json.dumps({**report, "early MB": max(sizes[:16]), "late MB": max(sizes[16:])}))
    """
    report = json.loads(script(job(source), rounds, PATIENCE=590, MXPOOL_PLAN_CACHE_MB=2))
    print(report)
    assert not report["compiled"]
    assert report["late MB"] - report["early MB"] < 8
