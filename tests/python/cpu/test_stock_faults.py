"""Faults in stock's own operators and passes, which the import mends."""

import itertools

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, noise
from processes import script

import mxpool  # noqa: F401


@pytest.mark.parametrize("flags", [{}, {"static_alloc": True, "static_shape": True}], ids=str)
@pytest.mark.parametrize("slopes", [(1,), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4, 5)], ids=str)
def test_the_gradient_of_prelus_slopes(shape, slopes, flags):
    """Inside a graph, the data's gradient could take the memory of the output's."""
    graph = mx.sym.LeakyReLU(mx.sym.var("x") * 1, mx.sym.var("slopes"), act_type="prelu") * 2
    x, gamma = mx.nd.array(noise(shape)), mx.nd.full(slopes, 0.25)
    for array in (x, gamma):
        array.attach_grad()
    with mx.autograd.record():
        y = mx.nd.CachedOp(graph, list(flags.items()))(x, gamma)
    y.backward()
    negative = 2 * np.minimum(noise(shape), 0).reshape(2, 3, -1).sum(-1)
    expected = {(1,): negative.sum().reshape(1), (3,): negative.sum(0), (2, 3): negative}
    assert_near(gamma.grad, expected[slopes])
    assert_near(x.grad, np.where(noise(shape) > 0, 2, 0.5))


def test_batch_norm_after_one_whose_layout_has_another_name():
    source = """
        import mxnet as mx, mxpool, numpy as np
        from models import assert_near, noise
        def check(operator, x, axis, out=None):
            ones, values = mx.nd.ones(x.shape[axis]), x.asnumpy()
            others = tuple(n for n in range(x.ndim) if n != axis % x.ndim)
            arrays = x, ones, ones * 0, ones * 0, ones * 4
            x.attach_grad()
            assert_near(operator(*arrays, axis=axis, eps=1e-9, out=out), clipped(values / 2))
            with mx.autograd.record():
                y = operator(*arrays, axis=axis, eps=1e-9)
            y.backward()
            centred = values - values.mean(others, keepdims=True)
            assert_near(y, clipped(centred / values.std(others, keepdims=True)))
        weight = mx.nd.array(noise((16, 16, 3, 3)))
        for operator, clipped in [
            (mx.nd.BatchNorm, lambda y: y),
            (mx.nd.contrib.BatchNormWithReLU, lambda y: np.maximum(y, 0)),
        ]:
            x = mx.nd.array(noise((6, 16, 1, 1)))
            x = mx.nd.Convolution(x, weight, kernel=(3, 3), pad=(1, 1), num_filter=16, no_bias=1)
            ones = mx.nd.ones(16)
            for mode in (mx.autograd.predict_mode, mx.autograd.record):
                with mode():
                    operator(x, ones, ones, ones, ones, eps=1e-9).wait_to_read()
            for shape, axis in [((3, 1, 2, 16), 3), ((6, 16), 1), ((2, 3, 16), -1)]:
                if operator is mx.nd.BatchNorm:  # the other takes only NCHW
                    check(operator, mx.nd.array(noise(shape)), axis)
            check(operator, mx.nd.array(noise((6, 16, 1, 1))), 1, mx.nd.ones((7, 16, 1, 1))[1:])
        print("ran")
    """
    assert script(source) == "ran\n"


@pytest.mark.parametrize("rank", [1, 3])
def test_batch_norms_gradient_on_data_in_onednns_format(rank):
    kernel, ones, gradients = (3,) * rank, mx.nd.ones(16), []
    x, weight = (mx.nd.array(noise(s)) for s in ((3, 16, *(6,) * rank), (16, 16, *kernel)))
    x.attach_grad()
    for through in (lambda y: y, lambda y: y * 1):  # which makes it plain
        with mx.autograd.record():
            y = mx.nd.Convolution(x, weight, kernel=kernel, num_filter=16, no_bias=True)
            y = mx.nd.BatchNorm(through(y), ones, ones, ones * 0, ones * 1)
        y.backward(mx.nd.array(noise(y.shape, 1)))
        gradients.append(x.grad.asnumpy())
    assert_near(*gradients)


def convolution(F, x, w):
    return F.Convolution(x, w, kernel=(1, 1), num_filter=16, no_bias=True)


def dense(F, x, w):
    return F.FullyConnected(x, w, num_hidden=16, no_bias=True)


def relu(F, x):
    return F.Activation(x, act_type="relu")


def residual_chain(F, layer, x):
    """The first result feeds a ReLU and, further on, a sum."""
    y = layer(x)
    for _ in range(2):
        y = y + layer(relu(F, layer(relu(F, y))))
    return [relu(F, y)]


def two_sums(F, layer, x):
    a, b = layer(x), layer(-x)
    return [a + b, relu(F, b), relu(F, a)]


READ_AGAIN = {
    "by a later sum": residual_chain,
    "as an output": lambda F, layer, x: [y := layer(x), relu(F, y)],
    "as a later output": lambda F, layer, x: [relu(F, y := layer(x)), y],
    "after the sum": lambda F, layer, x: [y := layer(x) + x, relu(F, y)],
    "by the same sum": lambda F, layer, x: [(y := layer(x)) + y],
    "by a sum that is taken": two_sums,
}


@pytest.mark.parametrize("kind", [convolution, dense])
@pytest.mark.parametrize("case", READ_AGAIN)
def test_fusion_keeps_a_value_that_is_read_again(case, kind):
    x, w = (16, 6, 6), (16, 16, 1, 1)
    if kind is dense:
        x, w = x[:1], w[:2]
    arrays = {"x": mx.nd.array(noise((2, *x))), "w": mx.nd.array(noise(w, 1) / 4)}

    def model(F, x, w):
        return READ_AGAIN[case](F, lambda x: kind(F, x, w), x)

    graph = mx.sym.Group(model(mx.sym, *map(mx.sym.var, arrays)))
    fused = graph.optimize_for("MKLDNN")
    assert "_sg_mkldnn" in fused.tojson()
    bound = graph.bind(mx.cpu(), arrays, grad_req="null").forward()
    cached = mx.nd.CachedOp(fused)(*map(arrays.get, fused.list_inputs()))
    outputs = itertools.chain(bound, cached if isinstance(cached, list) else [cached])
    for actual, expected in zip(outputs, model(mx.nd, **arrays) * 2, strict=True):
        assert_near(actual, expected)


def test_fusion_keeps_the_statistics_that_batch_norm_outputs():
    graph = convolution(mx.sym, mx.sym.var("x"), mx.sym.var("w"))
    graph = mx.sym.BatchNorm(graph, output_mean_var=True, name="norm")
    executor = graph.simple_bind(mx.cpu(), grad_req="null", x=(1, 16, 2, 2))
    executor.aux_dict["norm_moving_mean"][:] = 3
    assert executor.forward()[1].asnumpy().tolist() == [3] * 16


@pytest.mark.parametrize("changed", ["w", "b", "norm_gamma", "norm_moving_mean"])
@pytest.mark.parametrize("layer", ["Convolution", "FullyConnected"])
def test_a_fused_node_follows_its_parameters(layer, changed):
    sizes = {"kernel": (1, 1), "num_filter": 8} if layer == "Convolution" else {"num_hidden": 8}
    graph = getattr(mx.sym, layer)(*map(mx.sym.var, "xwb"), **sizes)
    graph = mx.sym.BatchNorm(graph, fix_gamma=False, name="norm")
    executor = graph.simple_bind(mx.cpu(), grad_req="null", x=(2, 16, 3, 3))
    arrays = executor.arg_dict | executor.aux_dict
    assert "_sg_mkldnn" in executor.debug_str()
    for seed, array in enumerate(arrays.values()):
        array[:] = abs(noise(array.shape, seed))
    for _ in range(3):
        expected = mx.nd.CachedOp(graph)(*map(arrays.get, graph.list_inputs()))
        assert_near(executor.forward()[0], expected)
        arrays[changed] *= -2


def test_a_modules_parameters_include_its_last_steps_statistics():
    y = mx.sym.BatchNorm(mx.sym.var("data"), momentum=0.5, name="norm")
    y = mx.sym.Convolution(y, kernel=(3, 3), num_filter=64)
    module = mx.mod.Module(mx.sym.MakeLoss(y), label_names=None)
    module.bind([("data", (8, 16, 64, 64))])
    module.init_params()
    module.init_optimizer()
    for step in range(1, 6):
        module.forward_backward(mx.io.DataBatch([mx.nd.ones((8, 16, 64, 64))]))
        module.update()
        np.testing.assert_allclose(
            module.get_params()[1]["norm_moving_mean"].asnumpy(), 1 - 0.5**step
        )
