"""A hand-written channels-last layer starts with the filters of the channels-first one."""

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, last, noise
from mxnet.gluon import nn
from mxnet.gluon.contrib import rnn
from numpy.testing import assert_array_equal

import mxpool


class Dirac(mx.init.Initializer):
    def _init_weight(self, name, weight):
        weight[:] = 0
        for channel in range(min(weight.shape[:2])):
            weight[channel, channel, 1] = 1


mx.init.register(Dirac)
INITIALIZERS = [mx.init.Xavier(), mx.init.MSRAPrelu(), mx.init.Orthogonal(), Dirac(), "normal"]
LAYERS = [f"Conv{rank}D{kind}" for rank in (1, 2, 3) for kind in ("", "Transpose")]


def layouts(rank):
    return f"NC{'DHW'[-rank:]}", f"N{'DHW'[-rank:]}C"


@pytest.mark.parametrize("in_channels", [0, 4])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, in_channels):
    rank = int(name[4])
    x = noise((2, 4, 5, 6, 7)[: rank + 2])
    groups = 1 if "Transpose" in name and not in_channels else 2  # stock cannot defer that shape
    for initializer in INITIALIZERS + [mx.init.Bilinear()] * (rank == 2):
        results = []
        for layout, data in zip(layouts(rank), (x, last(x)), strict=True):
            options = {"groups": groups, "layout": layout, "in_channels": in_channels}
            layer = getattr(nn, name)(6, (3, 4, 2)[:rank], strides=2, **options)
            mx.random.seed(0)
            layer.initialize(initializer)
            y, weight = layer(mx.nd.array(data)).asnumpy(), layer.weight.data().asnumpy()
            layer.initialize(initializer, force_reinit=True)
            results.append((y, weight, layer.weight.data().asnumpy()))
        (y, *weights), (y_last, *weights_last) = results
        assert_array_equal(weights_last, list(map(last, weights)))
        assert_near(y_last, last(y))


@pytest.mark.parametrize("channels", [2, 3])
def test_values_of_the_weights_own_shape_are_kept(channels):
    values = noise((5, 3, 3, channels))
    constant = mx.init.Constant(mx.nd.array(values))
    for own, default in (constant, "zeros"), (None, constant):
        layer = nn.Conv2D(5, 3, layout="NHWC", in_channels=channels, weight_initializer=own)
        layer.initialize(default)
        assert_array_equal(layer.weight.data().asnumpy(), values)


def test_values_in_either_shape():
    filters = noise((5, 2, 3, 4))

    class Fixed(mx.init.Initializer):
        def _init_weight(self, name, weight):
            weight[:] = last(filters)

    for initializer in mx.init.Constant(filters), Fixed():
        layer = nn.Conv2D(5, (3, 4), layout="NHWC", in_channels=2)
        layer.initialize(initializer)
        assert_array_equal(layer.weight.data().asnumpy(), last(filters))


def graph(layout):
    data, options = mx.sym.var("data"), {"kernel": (3, 3), "num_filter": 3, "layout": layout}
    down = mx.sym.var("down_weight", shape=(3, 3, 3, 3))
    up = mx.sym.var("up_weight", shape=(3, 3, 3, 3), init=mx.init.Bilinear())
    return mx.sym.Deconvolution(
        mx.sym.Convolution(data, down, no_bias=True, **options), up, **options
    )


def by_module(symbol, initializer):
    module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", (3, 3, 3, 3))])
    module.init_params(initializer)
    return module.get_params()[0]


def by_symbol_block(symbol, initializer):
    block = nn.SymbolBlock(symbol, mx.sym.var("data"))
    block.initialize(initializer)
    block(mx.nd.ones((3, 3, 3, 3)))
    return {name: parameter.data() for name, parameter in block.params.items()}


def by_feed_forward(symbol, initializer):
    with pytest.warns(DeprecationWarning, match="deprecated"):
        model = mx.model.FeedForward(symbol, initializer=initializer)
        model._init_params([("data", (3, 3, 3, 3))])
    return model.arg_params


@pytest.mark.parametrize(
    ("route", "initializer"),
    [
        (by_module, mx.init.Xavier()),
        (by_module, mx.init.Mixed(["down", ".*"], [mx.init.Orthogonal(), mx.init.Zero()])),
        (by_module, mx.init.Load({}, default_init=mx.init.MSRAPrelu())),
        (by_symbol_block, mx.init.Xavier()),
        (by_feed_forward, mx.init.Xavier()),
    ],
)
def test_symbols(route, initializer):
    def weights(symbol):
        mx.random.seed(0)
        found = route(symbol, initializer)
        return [found[name].asnumpy() for name in ("down_weight", "up_weight")]

    expected = weights(graph("NCHW"))
    assert_array_equal(weights(mxpool.to_channels_last(graph("NCHW"))), expected)
    for symbol in graph("NHWC"), mxpool.to_channels_first(graph("NHWC")):
        assert_array_equal(weights(symbol), list(map(last, expected)))


def test_load_restores_a_channels_last_checkpoint():
    saved = by_module(graph("NHWC"), mx.init.Xavier())
    for initializer in mx.init.Load(saved), mx.init.Mixed([".*"], [mx.init.Load(saved)]):
        for name, values in by_module(graph("NHWC"), initializer).items():
            assert_array_equal(values.asnumpy(), saved[name].asnumpy())


@pytest.mark.parametrize("name", ["Conv1DGRUCell", "Conv2DLSTMCell", "Conv3DRNNCell"])
def test_recurrent_cells(name):
    rank, outputs = int(name[4]), []
    x = noise((2, 4, 5, 6, 7)[: rank + 2])
    for layout, data in zip(layouts(rank), (x, last(x)), strict=True):
        cell = getattr(rnn, name)(data.shape[1:], 3, 3, 3, conv_layout=layout)
        mx.random.seed(0)
        cell.initialize(mx.init.Xavier())
        outputs.append(cell.unroll(2, [mx.nd.array(data)] * 2)[0][-1].asnumpy())
    assert_near(outputs[1], last(outputs[0]))


@pytest.mark.parametrize("hybridized", [False, True])
def test_one_dimensional_layers_take_nwc(hybridized):
    conv = nn.Conv1D(4, 3, layout="NWC", activation="relu", prefix="stem_")
    up = nn.Conv1DTranspose(2, (2,), 2, 0, 1, layout="NWC", use_bias=False)
    for layer in conv, up:
        layer.initialize(mx.init.One())
        layer.hybridize(hybridized)
    y = conv(mx.nd.ones((2, 9, 5)))
    assert_array_equal(y.asnumpy(), np.full((2, 7, 4), 15))
    assert_array_equal(up(y).asnumpy(), np.pad(np.full((2, 14, 2), 60), ((0, 0), (0, 1), (0, 0))))
    assert conv.weight.name == "stem_weight"


def test_bad_arguments_of_a_one_dimensional_layer():
    with pytest.raises(ValueError, match="layout is 'NHWC', but must be NCW or NWC"):
        nn.Conv1D(4, 3, layout="NHWC")
    with pytest.raises(ValueError, match=r"kernel_size is \(3, 3\), but must be an int"):
        nn.Conv1DTranspose(4, (3, 3), layout="NWC")
