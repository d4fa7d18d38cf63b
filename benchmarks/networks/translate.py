"""A network as a PyTorch module, in the layers that a PyTorch user would have written.

Run as a module, it writes the ONNX file of the case on standard input.
"""

from __future__ import annotations

import ast
import contextlib
import json
import operator
import pickle
import sys
from collections import Counter
from typing import Any

import numpy as np
import torch
from case import Case
from torch import fx, nn

from . import store


class _Node:
    """A node of MXNet's graph."""

    def __init__(self, saved: dict[str, Any], earlier: list[_Node], shapes: dict[str, Any]) -> None:
        self.op, self.name, self.shape = saved["op"], saved["name"], shapes.get(saved["name"])
        self.entries = [(earlier[entry[0]], entry[1]) for entry in saved["inputs"]]
        self.inputs = [node for node, _ in self.entries]
        self.attrs = saved.get("attrs", {})

    def get(self, name: str, default: Any = None) -> Any:
        with contextlib.suppress(ValueError):  # a bare word
            return ast.literal_eval(self.attrs.get(name, repr(default)))
        return self.attrs[name]

    def hard_sigmoid_input(self) -> _Node | None:
        """x, if this is clip(x + 3, 0, 6) / 6."""
        node = self
        for op, name, value in (
            ("_div_scalar", "scalar", 6),
            ("clip", "a_max", 6),
            ("_plus_scalar", "scalar", 3),
        ):
            if (node.op, node.get(name)) != (op, value):
                return None
            node = node.inputs[0]
        return node


class _Translator:
    """Has a method for each operator, named after it."""

    def __init__(self, case: Case) -> None:
        saved, reference = json.loads(store.symbol_file(case).read_text()), store.reference(case)
        self.weights = np.load(store.weights_file(case))
        self.root, self.graph = nn.Module(), fx.Graph()
        nodes: list[_Node] = []
        for each in saved["nodes"]:
            nodes.append(_Node(each, nodes, reference.shapes))
        self.readers = Counter(source for node in nodes for source in node.inputs)
        self.values = {node: self.graph.placeholder("x") for node in nodes if node.name == "data"}
        self.graph.output(tuple(self.value(nodes[head[0]]) for head in saved["heads"]))

    def value(self, node: _Node, output: int = 0) -> fx.Node:
        if node not in self.values:
            self.values[node] = getattr(self, node.op.lstrip("_").lower())(node)
        if node.op == "SliceChannel":
            return self.graph.call_function(operator.getitem, (self.values[node], output))
        return self.values[node]

    def call(self, function: Any, node: _Node, *arguments: Any) -> fx.Node:
        inputs = (self.value(*entry) for entry in node.entries)
        return self.graph.call_function(function, (*inputs, *arguments))

    def layer(self, module: nn.Module, node: _Node, *parameters: str) -> fx.Node:
        """`parameters` are the module's names for the node's other inputs."""
        for name, variable in zip(parameters, node.inputs[1:], strict=False):
            getattr(module, name).data = torch.from_numpy(self.weights[variable.name])
        return self.apply(module, self.value(*node.entries[0]))

    def apply(self, module: nn.Module, x: fx.Node) -> fx.Node:
        name = f"layer{len(self.root._modules)}"
        self.root.add_module(name, module)
        return self.graph.call_module(name, (x,))

    def may_overwrite(self, node: _Node, readers: int = 1) -> bool:
        return node.op in ("BatchNorm", "Convolution", "elemwise_add") and (
            self.readers[node] == readers
        )

    def convolution(self, node: _Node) -> fx.Node:
        kind = nn.Conv2d if node.op == "Convolution" else nn.ConvTranspose2d
        module = kind(
            node.inputs[0].shape[1],
            node.shape[1],
            node.get("kernel"),
            node.get("stride", 1),
            node.get("pad", 0),
            dilation=node.get("dilate", 1),
            groups=node.get("num_group", 1),
            bias=len(node.inputs) == 3,
        )
        return self.layer(module, node, "weight", "bias")

    deconvolution = convolution

    def fullyconnected(self, node: _Node) -> fx.Node:
        weight, *bias = (torch.from_numpy(self.weights[each.name]) for each in node.inputs[1:])
        module = nn.Linear(*reversed(weight.shape), bias=bool(bias))
        for parameter, value in zip(module.parameters(), (weight, *bias), strict=True):
            parameter.data = value
        return self.apply(module, self.layer(nn.Flatten(), node))

    def batchnorm(self, node: _Node) -> fx.Node:
        module = nn.BatchNorm2d(node.shape[1], node.get("eps", 1e-3))
        module.weight.requires_grad = not node.get("fix_gamma", True)
        return self.layer(module, node, "weight", "bias", "running_mean", "running_var")

    def activation(self, node: _Node) -> fx.Node:
        modules = {"relu": nn.ReLU(self.may_overwrite(node.inputs[0])), "sigmoid": nn.Sigmoid()}
        return self.layer(modules[node.get("act_type")], node)

    def leakyrelu(self, node: _Node) -> fx.Node:
        if node.get("act_type") == "prelu":
            return self.layer(nn.PReLU(node.shape[1]), node, "weight")
        return self.layer(nn.LeakyReLU(node.get("slope"), self.may_overwrite(node.inputs[0])), node)

    def clip(self, node: _Node) -> fx.Node:
        assert (node.get("a_min"), node.get("a_max")) == (0, 6)
        return self.layer(nn.ReLU6(self.may_overwrite(node.inputs[0])), node)

    def div_scalar(self, node: _Node) -> fx.Node:
        return self.apply(nn.Hardsigmoid(), self.value(node.hard_sigmoid_input()))

    def elemwise_mul(self, node: _Node) -> fx.Node:
        x, gate = node.inputs
        if gate.hard_sigmoid_input() is x:
            return self.layer(nn.Hardswish(self.may_overwrite(x, readers=2)), node)
        return self.call(operator.mul, node)

    broadcast_mul = elemwise_mul

    def elemwise_add(self, node: _Node) -> fx.Node:
        return self.call(
            operator.iadd if self.may_overwrite(node.inputs[0]) else operator.add, node
        )

    def pooling(self, node: _Node) -> fx.Node:
        is_max = node.get("pool_type") == "max"
        if node.get("global_pool") or node.get("kernel") == node.inputs[0].shape[2:]:
            return self.layer((nn.AdaptiveMaxPool2d if is_max else nn.AdaptiveAvgPool2d)(1), node)
        window = (node.get("kernel"), node.get("stride", 1), node.get("pad", 0))
        ceil = node.get("pooling_convention") == "full"
        if is_max:
            return self.layer(nn.MaxPool2d(*window, ceil_mode=ceil), node)
        return self.layer(nn.AvgPool2d(*window, ceil, node.get("count_include_pad", True)), node)

    def contrib_adaptiveavgpooling2d(self, node: _Node) -> fx.Node:
        return self.layer(nn.AdaptiveAvgPool2d(node.get("output_size")), node)

    def contrib_bilinearresize2d(self, node: _Node) -> fx.Node:
        return self.layer(nn.UpsamplingBilinear2d(node.shape[2:]), node)

    def repeat(self, node: _Node) -> fx.Node:
        """Repeats along both axes, one after the other, are an upsampling."""
        (x,) = node.inputs[0].inputs
        assert node.inputs[0].op == "repeat"
        return self.apply(nn.Upsample(scale_factor=node.get("repeats")), self.value(x))

    def slice_like(self, node: _Node) -> fx.Node:
        assert node.shape == node.inputs[0].shape
        return self.value(*node.entries[0])

    def concat(self, node: _Node) -> fx.Node:
        inputs = [self.value(*entry) for entry in node.entries]
        return self.graph.call_function(torch.cat, (inputs, node.get("dim")))

    def slicechannel(self, node: _Node) -> fx.Node:
        return self.call(torch.chunk, node, node.get("num_outputs"), node.get("axis"))

    def reshape(self, node: _Node) -> fx.Node:
        while (source := node.inputs[0]).op in ("Reshape", "expand_dims", "Flatten"):
            node.entries, node.inputs = source.entries, source.inputs
        return self.call(torch.reshape, node, node.shape)

    flatten = expand_dims = reshape

    def transpose(self, node: _Node) -> fx.Node:
        return self.call(torch.permute, node, node.get("axes"))

    def swapaxis(self, node: _Node) -> fx.Node:
        return self.call(torch.transpose, node, node.get("dim1"), node.get("dim2"))

    def sum(self, node: _Node) -> fx.Node:
        return self.call(torch.sum, node, node.get("axis"))

    def softmax(self, node: _Node) -> fx.Node:
        return self.call(torch.softmax, node, node.get("axis"))


def module_of(case: Case) -> fx.GraphModule:
    """It gives a tuple of outputs."""
    sys.setrecursionlimit(10_000)  # a few frames for each layer
    translator = _Translator(case)
    return fx.GraphModule(translator.root, translator.graph).train(case.train)


def main() -> None:
    case = pickle.load(sys.stdin.buffer)
    x = torch.from_numpy(store.images(case))
    with store.writing(store.onnx_file(case)) as path:
        torch.onnx.export(module_of(case), (x,), path, input_names=["x"], dynamo=False)


if __name__ == "__main__":
    main()
