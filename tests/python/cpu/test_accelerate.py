"""Under `accelerate()` a program sees what it sees on stock."""

import json
import re

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, noise, randomize
from mxnet.gluon import nn
from processes import script
from switching import on_both

import mxpool
from mxpool.core.processors import physical_cores

SHAPE = (2, 3, 12, 12)


def outcome():
    return mxpool.acceleration_report()[-1]


def image(shape=SHAPE):
    return mx.nd.array(noise(shape))


def network(*middle):
    net = nn.HybridSequential()
    net.add(nn.Conv2D(32, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"), *middle)
    net.add(nn.Conv2D(64, 3), nn.BatchNorm(), nn.MaxPool2D(2), nn.Conv2D(4, 1))
    return randomize(net, image())


def graph():
    return network()(mx.sym.var("data"))


def filled(executor):
    for seed, array in enumerate([*executor.arg_arrays, *executor.aux_arrays]):
        array[:] = np.abs(noise(array.shape, seed)) / 4
    return executor


def test_a_plain_import_leaves_it_off():
    source = """
        import mxnet as mx, mxpool
        net = mx.gluon.model_zoo.vision.squeezenet1_1()(mx.sym.var("data"))
        net.simple_bind(mx.cpu(), data=(1, 3, 224, 224))
        print(len(mxpool.acceleration_report()))
    """
    assert script(source) == "0\n"


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("random", [nn.Dropout(0.5), nn.Dropout(0.5, axes=(2,))], ids=str)
def test_training_with_a_seed_draws_stocks_masks(random, static):
    def run():
        net, x = network(random), image()
        net.hybridize(static_alloc=static, static_shape=static)
        x.attach_grad()
        with mx.autograd.record():
            y = net(x)
        y.backward(image(y.shape))
        return y, x.grad, net[0].weight.grad(), net[1].running_var.data(), net(x)

    for expected, actual in zip(*on_both(run), strict=True):
        assert_near(actual, expected)
    assert outcome().accelerated


@pytest.mark.parametrize("partitioned", [False, True])
def test_exported_files_are_stocks(partitioned, tmp_path):
    def run():
        net = network()
        net.optimize_for(image(), backend="MKLDNN") if partitioned else net.hybridize()
        y = net(image())
        net.export(str(tmp_path / "net"))
        names = tmp_path / "net-symbol.json", tmp_path / "net-0000.params"
        imported = mx.gluon.SymbolBlock.imports(str(names[0]), "data", str(names[1]))
        return [name.read_bytes() for name in names], y, imported(image())

    (files, y, _), (same_files, *results) = on_both(run)
    assert files == same_files
    for result in results:
        assert_near(result, y)
    assert all(each.accelerated for each in mxpool.acceleration_report()) and outcome()


def test_a_partitioned_graph_keeps_its_moving_statistics_in_train_mode():
    def run():
        net = network()
        net.optimize_for(image(), backend="MKLDNN")
        with mx.autograd.train_mode():
            return net(image()), net[1].running_mean.data()

    for expected, actual in zip(*on_both(run), strict=True):
        assert_near(actual, expected)
    assert outcome().accelerated


def test_an_executor_shows_stocks_names_and_graph_and_takes_new_shapes():
    def run():
        executor = filled(graph().simple_bind(mx.cpu(), "null", data=(1, 3, 12, 12)))
        resized = executor.reshape(allow_up_sizing=True, data=(3, 3, 9, 14))
        y = resized.forward(data=image((3, 3, 9, 14)))[0]
        shown = json.loads(resized.get_optimized_symbol().tojson())["nodes"]
        return y, list(resized.output_dict), list(resized.aux_dict), [n["op"] for n in shown]

    (y, *names), (same_y, *same_names) = on_both(run)
    assert_near(same_y, y)
    assert names == same_names and outcome().accelerated


def test_monitors_and_hooks_see_stocks_arrays():
    def run():
        seen = []

        def note(name, *details):
            handle = mx.base.ctypes.cast(details[-1], mx.base.NDArrayHandle)
            seen.append((name, mx.nd.NDArray(handle).shape))

        executor = filled(graph().simple_bind(mx.cpu(), data=SHAPE))
        executor.set_monitor_callback(note)
        executor.forward()[0].wait_to_read()
        net = network()
        net.hybridize()
        net(image())
        net.register_op_hook(note)
        net(image()).wait_to_read()
        return seen

    expected, actual = on_both(run)
    assert actual == expected and len(actual) > 12
    assert "hook" in outcome().reason


def test_buckets_share_their_weights_and_train_alike():
    def run():
        net = network()

        def bucket(_):
            scores = mx.sym.Pooling(net(mx.sym.var("data")), global_pool=True).flatten()
            return mx.sym.SoftmaxOutput(scores, name="softmax"), ["data"], ["softmax_label"]

        def shapes(width):
            return [("data", (2, 3, 12, width))], [("softmax_label", (2,))]

        module = mx.mod.BucketingModule(bucket, default_bucket_key=20)
        module.bind(*shapes(20))
        module.init_params(mx.init.Xavier())
        module.init_optimizer()
        for width in 12, 20, 9, 12:
            data, labels = shapes(width)
            batch = [image(data[0][1])], [mx.nd.arange(2)]
            module.forward_backward(mx.io.DataBatch(*batch, 0, None, width, data, labels))
            module.update()
        weights, statistics = module.get_params()
        return weights | statistics

    expected, actual = on_both(run)
    for name, value in expected.items():
        assert_near(actual[name], value, floor=0.01, name=name)
    assert outcome().accelerated


def test_a_length_of_one_is_not_relied_on():
    class Gated(nn.Conv2D):
        def forward(self, x, gate):
            return mx.gluon.HybridBlock.forward(self, x, gate)

        def hybrid_forward(self, F, x, gate, weight, bias):
            y = F.broadcast_mul(super().hybrid_forward(F, x, weight, bias), gate)
            return F.max(y, axis=(2, 3))

    def run():
        net = Gated(64, 3, padding=1, in_channels=3)
        net.initialize()
        net.hybridize()
        return [net(image(), image(gate)) for gate in [(1, 64, 1, 1), (2, 64, 12, 12)]]

    for expected, actual in zip(*on_both(run), strict=True):
        assert_near(actual, expected)
    assert outcome().accelerated


def lone_convolution(**options):
    return mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=3, **options)


def same_names():
    a, b = (mx.sym.var("weight", shape=(3, 3, 1, 1)) for _ in range(2))
    return mx.sym.Convolution(lone_convolution(weight=a), b, kernel=(1, 1), num_filter=3)


def quantized():
    return mx.sym.contrib.quantize_v2(graph())[0]


@pytest.mark.parametrize(
    ("make", "dtype", "reason"),
    [
        (lone_convolution, "float32", "no quicker"),
        (lone_convolution, "float64", "is float64"),
        (same_names, "float32", "one name"),
        (quantized, "float32", "quantized"),
    ],
)
def test_what_is_left_to_stock_says_why(make, dtype, reason):
    def run():
        symbol = make()
        arguments, _, states = symbol.infer_shape(data=SHAPE)
        names = symbol.list_arguments() + symbol.list_auxiliary_states()
        shapes = dict(zip(names, arguments + states, strict=True))
        arrays = [image(shapes[name]).abs().astype(dtype) for name in symbol.list_inputs()]
        return mx.nd.CachedOp(symbol)(*arrays).asnumpy()

    np.testing.assert_array_equal(*on_both(run))
    assert not outcome().accelerated and reason in str(mxpool.acceleration_report())


def test_a_bad_input_gets_stocks_error_and_changes_nothing():
    def run():
        net, symbol = network(), graph()
        net.hybridize()
        net(image())
        with pytest.raises(mx.MXNetError) as from_block:
            net(image((2, 5, 12, 12)))
        with pytest.raises(RuntimeError) as from_bind:
            symbol.simple_bind(mx.cpu(), data=(2, 3, 2, 2))
        lines = (str(each.value).splitlines()[-1] for each in (from_block, from_bind))
        return net(image()), *(re.sub(r"\[[\d:]+\]", "", line) for line in lines)  # less the time

    (y, *errors), (same_y, *same_errors) = on_both(run)
    assert_near(same_y, y)
    assert errors == same_errors and all(
        each.accelerated for each in mxpool.acceleration_report()[:1]
    )


@pytest.mark.parametrize("setting", [None, "1"])
def test_threads_are_the_physical_cores_unless_they_are_set(setting):
    source = """
        import os, sys, threading
        if sys.argv[1] == "None":
            del os.environ["OMP_NUM_THREADS"]
        import mxnet as mx, mxpool
        mx.nd.ones(10).wait_to_read()
        mxpool.accelerate()
        show = lambda: print(mxpool.native.loader.bridge().mxpool_threads())
        show()
        threading.Thread(target=show).start()
    """
    expected = setting or str(physical_cores())
    assert script(source, setting, OMP_NUM_THREADS=setting).split() == [expected] * 2


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 4),
        ({"cpu.max": "max 100000"}, 4),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_cores_follow_hyperthreads_affinity_and_quotas(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 3, 8, 9})
    files = {f"fs/cgroup/{name}": text for name, text in files.items()}
    for cpu in range(16):
        siblings = f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        files[siblings] = f"{cpu % 8},{cpu % 8 + 8}"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert physical_cores(tmp_path) == expected
