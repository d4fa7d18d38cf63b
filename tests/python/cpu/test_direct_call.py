"""The short ways from Gluon and from NumPy into the engine, which must be as stock's long ones."""

import threading

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, last, noise, randomize, values_for
from mxnet import sym as F
from mxnet.gluon import nn

import mxpool

STATIC = {"static_alloc": True, "static_shape": True}
IMAGES = noise((2, 5, 9, 9))


def layers(x):
    for _ in range(2):
        x = F.relu(F.BatchNorm(F.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=5)))
    return x


GRAPHS = {
    "nothing else": layers,
    "outputs out of order": lambda x: F.Group([F.tanh(y := layers(x)), y]),
    "an output twice": lambda x: F.Group([y := layers(x), y]),
    "the input as an output": lambda x: F.Group([layers(x), x]),
    "stock's nodes after": lambda x: F.broadcast_mul(F.cos(layers(x)), F.sin(x)),
    "a second subgraph": lambda x: layers(F.cos(layers(x))),
    "stock's nodes before": lambda x: layers(F.cos(x)),
}


@pytest.mark.parametrize("flags", [{}, STATIC])
@pytest.mark.parametrize("case", GRAPHS)
def test_whatever_is_around_the_first_subgraph(case, flags):
    symbol = GRAPHS[case](F.var("data"))
    values = values_for(symbol, data=IMAGES.shape)
    net = mx.gluon.SymbolBlock(symbol, F.var("data", dtype="float32"))
    net.collect_params().load_dict({k: mx.nd.array(v) for k, v in values.items() if k != "data"})
    converted = mxpool.to_channels_last(net)
    converted.hybridize(**flags)
    for x in (IMAGES, IMAGES[:1] * 2, IMAGES * 3):
        pair = converted(mx.nd.array(last(x))), net(mx.nd.array(x))
        for actual, expected in zip(
            *(y if isinstance(y, list) else [y] for y in pair), strict=True
        ):
            assert_near(actual, last(expected.asnumpy()))


def test_out_is_written():
    symbol = mxpool.to_channels_last(layers(F.var("data")))
    values = values_for(symbol, data=last(IMAGES).shape)
    compiled, arrays = (
        mx.nd.CachedOp(symbol),
        [mx.nd.array(values[k]) for k in symbol.list_inputs()],
    )
    expected, out = compiled(*arrays), mx.nd.zeros(last(IMAGES).shape)
    assert compiled(*arrays, out=out) is out
    assert_near(out, expected)


@pytest.fixture
def net():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(32, 3), nn.BatchNorm(), nn.Conv2D(32, 3), nn.GlobalAvgPool2D(), nn.Dense(3))
    converted = mxpool.to_channels_last(
        randomize(net, mx.nd.array(IMAGES)), input_layout="unchanged"
    )
    converted.hybridize()
    return converted


def test_each_call_sees_the_writes_before_it_and_none_after(net):
    x, bias = mx.nd.array(IMAGES), net[-1].bias.data()
    first, results = net(x).asnumpy(), []
    for _ in range(30):
        bias += 1
        results.append(net(x))
    x[:] = 0
    assert_near(mx.nd.stack(*results), first + np.arange(1, 31)[:, None, None])


def test_an_array_that_takes_a_parameters_place_is_used(net):
    x, bias = mx.nd.array(IMAGES), net[-1].bias
    first = net(x).asnumpy()
    bias._data[0] = bias.data() + 1
    assert_near(net(x), first + 1)
    net.collect_params().reset_ctx([mx.cpu(0), mx.cpu(1)])
    bias.data(mx.cpu(1))[:] += 1
    y = net(x.as_in_context(mx.cpu(1)))
    assert y.context == mx.cpu(1)
    assert_near(y, first + 2)


def test_a_parameter_with_a_data_method_of_its_own_is_asked():
    class Masked(mx.gluon.Parameter):
        def data(self, ctx=None):
            return super().data(ctx) * 0

    net = nn.Dense(2, in_units=3)
    net.initialize()
    net.weight.__class__ = Masked
    net.hybridize()
    assert not any(net(mx.nd.ones((1, 3))).asnumpy().any() for _ in range(3))


def test_other_arguments_are_refused(net):
    net(x := mx.nd.array(IMAGES))
    with pytest.raises(ValueError, match="argument structure"):
        net(x, x)


def test_threads_share_a_block(net):
    expected, found = [net(mx.nd.array(IMAGES * n)).asnumpy() for n in range(4)], {}

    def predict(n):
        found[n] = [net(mx.nd.array(IMAGES * n)) for _ in range(20)]

    threads = [threading.Thread(target=predict, args=(n,)) for n in range(4)]
    [each.start() for each in threads], [each.join() for each in threads]
    for n, right in enumerate(expected):
        assert all((y.asnumpy() == right).all() for y in found[n])


@pytest.mark.parametrize(
    "values",
    [
        IMAGES,
        IMAGES[:, ::2],
        IMAGES.T,
        IMAGES.astype(">f4"),
        IMAGES.astype(int),
        IMAGES[0, 0, 0, :1],
    ],
)
def test_an_array_is_a_copy_in_float32(values):
    values = values.copy(order="K") if values.flags.c_contiguous else values
    with mx.cpu(2):
        array, expected = mx.nd.array(values), values.copy()
    if values.flags.owndata:
        values[:] = 0
    assert (array.context, array.dtype, array.writable) == (mx.cpu(2), np.float32, True)
    np.testing.assert_array_equal(array.asnumpy(), expected)


def test_an_arrays_dtype_and_device_are_as_asked():
    assert mx.nd.array(IMAGES, mx.cpu(np.int64(1))).context == mx.cpu(1)
    assert mx.nd.array(IMAGES, dtype="float64").dtype == np.float64
    assert mx.nd.array(IMAGES, mx.Context("cpu_shared")).context.device_type == "cpu_shared"
