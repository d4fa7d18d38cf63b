"""Trains a small network on scikit-learn's handwritten digits, pooling channels-last.

This is plain MXNet, but for `output_size`. Run it with:  mxpool run examples/train_digits.py
"""

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.gluon import nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

EPOCHS = 12


def pool_to_2x2(F, x):
    return F.Pooling(x, pool_type="avg", output_size=(2, 2), layout="NHWC")


def network() -> gluon.HybridBlock:
    net = nn.HybridSequential()
    net.add(
        nn.Conv2D(32, 3, padding=1, activation="relu"),  # stock convolves channels-first only
        nn.HybridLambda(lambda F, x: x.transpose((0, 2, 3, 1))),
        nn.MaxPool2D(3, strides=1, layout="NHWC"),
        nn.Dense(64, activation="relu", flatten=False),  # a 1x1 convolution, channels-last
        nn.HybridLambda(pool_to_2x2),
        nn.Dense(10),
    )
    return net


def main() -> None:
    mx.random.seed(0)
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    x_train, x_test, y_train, y_test = train_test_split(images, digits.target, random_state=0)
    batches = gluon.data.DataLoader(gluon.data.ArrayDataset(x_train, y_train), batch_size=32)

    net = network()
    net.initialize(mx.init.Xavier())
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.005})
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    for epoch in range(1, EPOCHS + 1):
        for x, label in batches:
            with autograd.record():
                loss = cross_entropy(net(x), label)
            loss.backward()
            trainer.step(len(x))
        predicted = net(mx.nd.array(x_test)).argmax(axis=1).asnumpy()
        print(f"epoch {epoch:2}: test accuracy {(predicted == y_test).mean():.3f}")


if __name__ == "__main__":
    main()
