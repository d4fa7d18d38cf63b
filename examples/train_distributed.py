"""Trains a channels-last network on scikit-learn's digits, in one process or across machines.

    python examples/train_distributed.py digits.params

With DMLC_ROLE set it uses MXNet's dist_sync kvstore, as docs/channels-last.md shows. Each worker
takes its share of every batch, so any number of them reach the weights that one process does.
"""

import os
import sys

import mxnet as mx  # a scheduler or a server does all of its work in this import
from mxnet import autograd, gluon
from mxnet.gluon import nn
from sklearn.datasets import load_digits

import mxpool

BATCH, EPOCHS = 64, 2


def network() -> gluon.HybridBlock:
    net = nn.HybridSequential()
    net.add(
        nn.Conv2D(16, 3, padding=1, activation="relu"),
        nn.MaxPool2D(),
        nn.Conv2D(32, 3, padding=1, activation="relu"),
        nn.Dense(10),
    )
    return net


def main(path: str) -> None:
    store = mx.kv.create("dist_sync" if "DMLC_ROLE" in os.environ else "local")
    digits = load_digits()
    images, labels = mx.nd.array(digits.images[..., None] / 16), mx.nd.array(digits.target)

    mx.random.seed(0)
    net = mxpool.to_channels_last(network())
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True, static_shape=True)
    settings = {"learning_rate": 0.05, "momentum": 0.9}
    trainer = gluon.Trainer(net.collect_params(), "sgd", settings, kvstore=store)
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    for epoch in range(1, EPOCHS + 1):
        for start in range(0, len(images) - BATCH, BATCH):
            share = slice(start + store.rank, start + BATCH, store.num_workers)
            x, label = images[share], labels[share]
            with autograd.record():
                loss = cross_entropy(net(x), label)
            loss.backward()
            trainer.step(BATCH)  # the kvstore adds up the workers' gradients
        accuracy = (net(images).argmax(axis=1) == labels).mean().asscalar()
        print(f"worker {store.rank} of {store.num_workers}, epoch {epoch}: accuracy {accuracy:.3f}")
    if store.rank == 0:
        net.save_parameters(path)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "digits.params")
