"""Seeded random models, and what stock's operators compute for them one by one in float64."""

import random
from typing import NamedTuple

import mxnet as mx
import numpy as np
from corners import NearCorner
from random_layers import ENDINGS, LAYERS, activation, batch_norm, convolution, residual


class Mode(NamedTuple):
    records: bool
    trains: bool


MODES = {
    "train": Mode(records=True, trains=True),
    "predict": Mode(records=False, trains=False),
    "frozen": Mode(records=True, trains=False),
    "dry run": Mode(records=False, trains=True),
}


def run_pass(forward, mode, heads):
    """The outputs of `forward` under autograd, after a backward pass if the mode records."""
    records, trains = MODES[mode]
    # MXNet refuses a head that no gradient flows from, so each is tied to this.
    anchor = mx.nd.zeros(1, dtype=heads[0].dtype)
    anchor.attach_grad()
    with (mx.autograd.record if records else mx.autograd.pause)(train_mode=trains):
        outputs = forward()
        outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        tied = [mx.nd.broadcast_add(output, anchor) for output in outputs if records]
    if records:
        mx.autograd.backward(tied, heads, train_mode=trains)
    return outputs


class Step(NamedTuple):
    """One pass, and its results. A gradient is that of this pass alone."""

    mode: str
    #: Of the inputs and the learnt parameters.
    values: dict
    heads: list
    outputs: list
    gradients: dict
    statistics: dict


class Model:
    """Each layer is a function of `F`, one tensor, and a dict of all tensors and parameters."""

    def __init__(self, draw):
        self.draw, self.rng = draw, np.random.default_rng(draw.getrandbits(32))
        self.rank = draw.choice([1, 2, 2, 2, 3])
        self.parameters, self.statistics, self.weights, self.layers = {}, {}, {}, []
        # Equal lengths hide a wrong order from shape inference, so that values must show it.
        lengths = [draw.randint(2, (9, 6, 4)[self.rank - 1]) for _ in range(self.rank)]
        shape = (draw.randint(1, 3), draw.choice([1, 2, 3, 4, 6, 17]), *lengths)
        shape = (3,) * len(shape) if draw.random() < 0.15 else shape
        self.inputs = draw.choice([["data"], ["data"], ["data0", "data1"]])
        self.shapes = dict.fromkeys(self.inputs, shape)
        self.unread = list(self.inputs)
        for name in self.inputs:
            self.grow(name, draw.choice([convolution, *LAYERS]))
        for _ in range(draw.randint(1, 6)):
            recent = draw.random() < 0.75
            self.grow(self.layers[-1][0] if recent else draw.choice(list(self.shapes)))
        made = [name for name, _, _ in self.layers]
        for _ in range(draw.randint(0, 2)):
            self.grow(draw.choice(made), draw.choice(ENDINGS))
        self.outputs = list(dict.fromkeys(self.unread + draw.sample(made, draw.randint(0, 1))))
        draw.shuffle(self.outputs)
        requests = draw.choice([["write"], ["add"], *[["write", "add", "null"]] * 2])
        self.grad_req = {name: draw.choice(requests) for name in (*self.inputs, *self.parameters)}
        if set(self.grad_req.values()) == {"null"}:
            self.grad_req[self.inputs[0]] = "write"

    def __str__(self):
        lines = [f"{name} {self.shapes[name]}" for name in self.inputs]
        for name, source, layer in self.layers:
            cells = zip(layer.__code__.co_freevars, layer.__closure__ or (), strict=True)
            drawn = {key: cell.cell_contents for key, cell in cells}
            kind = f"{layer.__qualname__.split('.')[0]}:{layer.__code__.co_firstlineno}"
            lines.append(f"{name} {self.shapes[name]} = {kind}({source}) {drawn}")
        return "\n".join([*lines, f"outputs {self.outputs}, grad_req {self.grad_req}"])

    def grow(self, source, kind=None):
        """Add a layer, and often those that fuse with it. A kind gives None if it does not fit."""
        while not (made := (kind or self.draw.choice(LAYERS))(self, self.shapes[source])):
            kind = None
        name, (layer, shape) = f"t{len(self.layers)}", made
        self.layers.append((name, source, layer))
        self.shapes[name] = tuple(shape)
        self.unread = [each for each in self.unread if each != source] + [name]
        chain = [convolution, batch_norm, residual, activation]
        starts = [each.__name__ for each in chain[:-1]]
        if (made_by := layer.__qualname__.split(".")[0]) in starts:
            for follower in chain[starts.index(made_by) + 1 :]:
                if self.draw.random() < 0.4:
                    return self.grow(name, follower)

    def other(self, fits):
        """An earlier tensor whose shape `fits`."""
        return self.draw.choice([name for name, shape in self.shapes.items() if fits(shape)])

    def noise(self, shape, scale=1.0, mean=0.0):
        return (self.rng.standard_normal(shape) * scale + mean).astype(np.float32)

    def parameter(self, role, shape, scale=0.3, mean=0.0):
        name = f"p{len(self.parameters)}_{role}"
        self.parameters[name] = self.noise(shape, scale, mean)
        return name

    def weight(self, shape, fan_in, transposed=False):
        """Often another layer's. Stock fails on one that is both convolved and deconvolved."""
        alike = self.weights.setdefault((shape, transposed), [])
        if alike and self.draw.random() < 0.7:
            return self.draw.choice(alike)
        alike.append(self.parameter("weight", shape, fan_in**-0.5))
        return alike[-1]

    def __call__(self, F, variables):
        tensors = dict(variables)
        for name, source, layer in self.layers:
            tensors[name] = layer(F, tensors[source], tensors)
        return [tensors[name] for name in self.outputs]

    def _step(self, mode, parameters, statistics):
        values = {name: self.noise(self.shapes[name]) for name in self.inputs} | parameters
        arrays = {k: mx.nd.array(v, dtype="float64") for k, v in (values | statistics).items()}
        wanted = [name for name, request in self.grad_req.items() if request != "null"]
        for name in wanted:
            arrays[name].attach_grad()
        heads = [self.noise(self.shapes[name]) for name in self.outputs]
        doubles = [mx.nd.array(head, dtype="float64") for head in heads]
        outputs = run_pass(lambda: self(mx.nd, arrays), mode, doubles)
        return Step(
            mode,
            values,
            heads,
            [output.asnumpy() for output in outputs],
            {name: arrays[name].grad.asnumpy() for name in wanted if MODES[mode].records},
            {name: arrays[name].asnumpy() for name in statistics},
        )

    def history(self):
        """Some passes, with the parameters updated after each that gives gradients."""
        modes = ["train", "train", "predict", self.draw.choice(list(MODES))]
        self.draw.shuffle(modes)
        parameters, statistics, steps = self.parameters, self.statistics, []
        for mode in modes:
            for _ in range(5):
                try:
                    steps.append(step := self._step(mode, parameters, statistics))
                    break
                except NearCorner:
                    continue
            else:
                raise NearCorner
            statistics, parameters = step.statistics, dict(parameters)
            for name in parameters.keys() & step.gradients.keys():
                gradient = step.gradients[name]
                change = 0.05 * gradient / max(np.abs(gradient).max(), 1)
                parameters[name] = (parameters[name] - change).astype(np.float32)
        return steps


def draw_model(seed):
    """A model and its history. One that cannot keep away from corners is drawn again."""
    draw = random.Random(seed)
    while True:
        model = Model(draw)
        try:
            return model, model.history()
        except NearCorner:
            continue


def write(value, array):
    """As an optimizer does. Stock cannot copy into a weight that it has put in oneDNN's format."""
    mx.nd.negative(mx.nd.array(-value), out=array)


def run_in_float32(seed):
    """With the operators of this process. Stock's fail or crash on a few models in 1,000."""
    model, history = draw_model(seed)
    arrays = {k: mx.nd.array(v) for k, v in (history[0].values | model.statistics).items()}
    for name, request in model.grad_req.items():
        if request != "null":
            arrays[name].attach_grad(request)
    for step in history:
        for name, value in step.values.items():
            write(value, arrays[name])
        run_pass(lambda: model(mx.nd, arrays), step.mode, list(map(mx.nd.array, step.heads)))
        mx.nd.waitall()
