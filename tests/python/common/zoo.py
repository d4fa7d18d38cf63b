"""Checking a model of the zoo against stock's."""

import mxnet as mx
from models import assert_near, last, noise, randomize
from mxnet.gluon.model_zoo import model_store, vision

import mxpool

NAMES = sorted(model_store._model_sha1)
FAMILIES = [
    *("alexnet", "densenet121", "inceptionv3", "mobilenet0.25", "mobilenetv2_0.25"),
    *("resnet18_v1", "resnet18_v2", "squeezenet1.1", "vgg11_bn"),
]
#: The least that the fixed poolings of a family allow, or else small.
_SIZES = {"densenet": (224, 232), "inception": (299, 307), "squeezenet": (224, 244)}


def images_for(name, batch):
    size = next((size for family, size in _SIZES.items() if name.startswith(family)), (64, 96))
    return noise((batch, 3, *size))


def both_models(name, x, folder):
    """Stock's with random parameters, and a channels-last one that has loaded stock's file."""
    stock = randomize(vision.get_model(name, classes=10), mx.nd.array(x))
    stock.save_parameters(str(folder / "stock.params"))
    net = mxpool.gluon.model_zoo.get_model(name, classes=10, channels_last=True)
    net.load_parameters(str(folder / "stock.params"))
    (folder / "stock.params").unlink()
    for model in (stock, net):
        model.apply(_without_dropout)  # a seed gives another mask in another layout
        model.hybridize()
    return stock, net


def _without_dropout(block):
    if isinstance(block, mx.gluon.nn.Dropout):
        block._rate = 0


def assert_same_predictions(stock, net, x):
    expected = stock(mx.nd.array(x))
    assert_near(net(mx.nd.array(last(x))), expected)
    return expected.asnumpy()
