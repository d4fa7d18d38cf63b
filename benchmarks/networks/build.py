"""Writes the symbol, the weights and the reference of the case on standard input. Needs MXNet."""

from __future__ import annotations

import json
import math
import os
import pickle
import sys
from typing import Any

import mxnet as mx
import numpy as np
from case import Case

from . import catalog, store


def loss_of(outputs: Any) -> Any:
    """The sum of the outputs' mean squares, which suits every task and every layout."""
    first, *others = (mx.sym.mean(mx.sym.square(each)) for each in outputs)
    return sum(others, first)


def _without_dropout(symbol: Any) -> Any:
    """No two engines would draw the same masks."""
    graph = json.loads(symbol.tojson())
    nodes = graph["nodes"]
    for node in nodes:
        node["inputs"] = [
            nodes[entry[0]]["inputs"][0] if nodes[entry[0]]["op"] == "Dropout" else entry
            for entry in node["inputs"]
        ]
    return mx.sym.load_json(json.dumps(graph))


def _bound(symbol: Any, case: Case, weights: dict[str, np.ndarray]) -> Any:
    executor = symbol.simple_bind(mx.cpu(), data=case.shape)
    arrays = executor.arg_dict | executor.aux_dict
    for name, value in {**weights, "data": store.images(case)}.items():
        arrays[name][:] = value
    return executor


def _drawn_weights(symbol: Any, case: Case) -> dict[str, np.ndarray]:
    """Random weights, with statistics that keep the activations of order 1."""
    random = np.random.RandomState(0)
    graph = json.loads(symbol.tojson())
    norms = [node for node in graph["nodes"] if node["op"] == "BatchNorm"]
    arguments, _, states = symbol.infer_shape(data=case.shape)
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    weights = {}
    for name, shape in zip(names, arguments + states, strict=True):
        if name != "data":
            scale = math.sqrt(2 / math.prod(shape[1:])) if len(shape) > 1 else 0.1
            weights[name] = random.normal(0, scale, shape)

    def names_of(norm: dict[str, Any]) -> list[str]:
        return [graph["nodes"][entry[0]]["name"] for entry in norm["inputs"][1:]]

    for norm in norms:
        gamma, settings = names_of(norm)[0], norm.setdefault("attrs", {})
        weights[gamma] = 1 + weights[gamma] * (settings.get("fix_gamma") == "False")
        settings["momentum"] = "0"
    executor = _bound(mx.sym.load_json(json.dumps(graph)), case, weights)
    executor.backward([mx.nd.zeros_like(each) for each in executor.forward(is_train=True)])
    mx.nd.waitall()  # reading a statistic does not wait for the backward pass that writes it
    # One scale for a whole layer: centring each channel would make a deep random network chaotic.
    for _, _, mean, variance in map(names_of, norms):
        power = (executor.aux_dict[variance] + executor.aux_dict[mean] ** 2).mean().asscalar()
        weights[mean] *= math.sqrt(power)
        weights[variance] = power * np.exp(weights[variance])
    return {name: value.astype(np.float32) for name, value in weights.items()}


def _reference(case: Case) -> store.Reference:
    symbol, weights = mx.sym.load(str(store.symbol_file(case))), np.load(store.weights_file(case))
    layers = symbol.get_internals()
    sizes = zip(layers, layers.infer_shape(data=case.shape)[1], strict=True)
    shapes = {layer.name: tuple(map(int, shape)) for layer, shape in reversed(list(sizes))}
    first = next(name for name in symbol.list_arguments() if name.endswith("weight"))
    executor = _bound(mx.sym.make_loss(loss_of(symbol)) if case.train else symbol, case, weights)
    results = list(executor.forward(is_train=case.train))
    if case.train:
        executor.backward()
        results.append(executor.grad_dict[first])
    return store.Reference(shapes, first, store.sampled([each.asnumpy() for each in results]))


def main() -> None:
    os.environ["MXNET_SUBGRAPH_BACKEND"] = "NONE"  # no fusion
    case = pickle.load(sys.stdin.buffer)
    if not store.symbol_file(case).exists():
        symbol = _without_dropout(catalog.symbol_of(case.params["model"], case.shape[2:]))
        with store.writing(store.weights_file(case)) as path:
            np.savez(path, **_drawn_weights(symbol, Case((2, *case.shape[1:]), case.params)))
        with store.writing(store.symbol_file(case)) as path:
            symbol.save(str(path))
    with store.writing(store.reference_file(case)) as path:
        path.write_bytes(pickle.dumps(_reference(case)))


if __name__ == "__main__":
    main()
