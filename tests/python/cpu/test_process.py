"""What the import does to a process, each in an interpreter of its own."""

import sys

import mxnet as mx
import pytest
from processes import script

NETWORK = """
    import sys, numpy as np, mxnet as mx
    from mxnet.gluon import nn
    def network():
        net = nn.HybridSequential(prefix="")
        net.add(nn.MaxPool2D(3, 2, 1, prefix="a"), nn.MaxPool2D(2, 1, layout="NHWC", prefix="b"))
        net.add(nn.AvgPool2D(2, 1, prefix="c"))
        net.add(nn.HybridLambda(lambda F, x: F.contrib.AdaptiveAvgPooling2D(x, 2, name="d")))
        return net
    def run(net):
        x = mx.nd.array(np.random.default_rng(0).permutation(1200).reshape(2, 5, 10, 12))
        x.attach_grad()
        with mx.autograd.record():
            y = net(x)
        y.backward()
        return np.concatenate([y.asnumpy().ravel(), x.grad.asnumpy().ravel()])
"""


@pytest.mark.parametrize(("writer", "reader"), [("mxpool", "mxnet"), ("mxnet", "mxpool")])
def test_graphs_move_between_stock_and_the_plugin(writer, reader, tmp_path):
    save = """
    net = network()
    net.hybridize()
    np.save("expected", run(net))
    net.export("net")
    """
    load = """
    net = mx.gluon.SymbolBlock.imports("net-symbol.json", "data")
    np.testing.assert_allclose(run(net), np.load("expected.npy"), rtol=1e-6)
    print("same")
    """
    script(f"    import {writer}{NETWORK}{save}", cwd=tmp_path)
    assert script(f"    import {reader}{NETWORK}{load}", cwd=tmp_path) == "same\n"


def test_stock_refuses_a_graph_with_new_parameters(tmp_path):
    import mxpool  # noqa: F401

    mx.sym.Pooling(mx.sym.var("x"), kernel=(2, 2), dilate=(2, 2)).save(str(tmp_path / "g.json"))
    assert "dilate" in script("import mxnet; mxnet.sym.load('g.json')", cwd=tmp_path, status=1)


def test_importing_after_mxnet_has_been_used():
    source = """
    nets = [network() for _ in range(3)]
    nets[1].hybridize()
    nets[2].hybridize(static_alloc=True, static_shape=True)
    before = [run(net) for net in nets]
    graph = nets[0](mx.sym.var("x"))
    executor = graph.simple_bind(mx.cpu(), x=(2, 5, 10, 12))
    early_name = mx.nd.Pooling
    x = mx.nd.ones((1, 4, 4, 2))
    x.attach_grad()
    with mx.autograd.record():
        taped = mx.nd.Pooling(x, kernel=(2, 2), layout="NHWC")

    import mxpool

    nets.append(mx.gluon.SymbolBlock(graph, mx.sym.var("x")))
    for net in nets:
        np.testing.assert_allclose(run(net), before[0], rtol=1e-6)
    executor.forward(True, x=mx.nd.ones((2, 5, 10, 12)))
    executor.backward(executor.outputs)
    assert executor.grad_dict["x"].sum() > 0
    assert early_name(x, output_size=3).shape == (1, 4, 3, 3)
    try:
        taped.backward()
    except mx.MXNetError as error:
        print(error)
    """
    assert "recorded before `import mxpool`" in script(NETWORK + source)


def test_without_mxnet():
    source = """
        import sys
        sys.modules["mxnet"] = None
        import numpy as np, mxpool.ops
        x = np.array([[[1.0, 5, 2, 7]]])
        window = {"kernel": 2, "stride": 2}
        print(mxpool.ops.pool(x, **window), mxpool.ops.pool_grad(x, [[[1, 2]]], **window))
    """
    assert script(source) == "[[[5. 7.]]] [[[0. 1. 0. 2.]]]\n"


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ("mxnet.__version__ = '1.8.0'", "MXNet 1.8.0"),
        (f"mxnet.base._LIB._name = {sys.executable!r}", "MXNet 1.9.1 with build ID"),
    ],
)
def test_an_unsupported_build_is_named(change, found):
    errors = script(f"import mxnet; {change}; import mxpool", status=1)
    assert f"ImportError: mxpool found {found}" in errors
    assert "wheels of 1.9.1: mxnet, mxnet-cu101, " in errors and "mxnet-cu117\n" in errors


@pytest.mark.parametrize("flags", [{}, {"static_alloc": True, "static_shape": True}], ids=str)
def test_engine_threads_never_take_the_gil(flags, backend):
    """Queue new work, and then wait for it without letting go of the GIL."""
    source = f"""
        import ctypes, faulthandler, mxpool, mxnet as mx
        from driving import Layer
        faulthandler.dump_traceback_later(240, exit=True)
        def pools(F, x):
            return F.Pooling(F.Pooling(x, kernel=(3, 3)), pool_type="avg", kernel=(2, 2))
        def in_a_loop(F, x):
            body = lambda each, _: (pools(F, each), [])
            return F.contrib.foreach(body, x.expand_dims(0) * 1, [])[0] * 1
        layer, loop = Layer(pools), Layer(in_a_loop)
        loop.hybridize(**{flags})
        layer.hybridize(**{flags})
        slow = mx.nd.ones((1500, 1500))
        for function in (layer, loop, lambda x: pools(mx.nd, x)):
            x = mx.nd.ones((2, 8, 40, 40))
            x.attach_grad()
            with mx.autograd.record():
                y = function(x * mx.nd.dot(slow, slow).max())
            y.backward()
            assert ctypes.PyDLL(mx.base._LIB._name).MXNDArrayWaitAll() == 0
            print(round(x.grad.sum().asscalar() / y.size))
    """
    assert script(source).split() == ["1500"] * 3
