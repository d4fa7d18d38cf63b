"""Seeded random models, and what stock's operators compute for them one by one in float64."""

import math
import random
from typing import NamedTuple

import mxnet as mx
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

#: How near a corner, as a share of a tensor's largest value, float32 could take the other side.
MARGIN = 2e-5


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


class NearCorner(Exception):
    """A gradient depends on rounding, so these values cannot tell right from wrong."""


def _avoid(x, gaps):
    """A gap of exactly 0, as a ReLU leaves, is the same in any precision."""
    if ((gaps > 0) & (gaps < MARGIN * max(np.abs(x).max(), 1))).any():
        raise NearCorner


def _is_reference(x):
    return isinstance(x, mx.nd.NDArray) and x.dtype == np.float64


def cornered(x, *corners):
    if _is_reference(x):
        values = x.asnumpy()
        for corner in corners:
            _avoid(values, np.abs(values - corner))
    return x


def contested(x, windows):
    """For a maximum over the last axis of `windows(values)`. Only zeros may tie."""
    if _is_reference(x):
        values = x.asnumpy()
        ranked = np.sort(windows(values))
        if ranked.shape[-1] > 1:
            gaps = ranked[..., -1] - ranked[..., -2]
            _avoid(values, gaps + 1e-30 * (ranked[..., -1] != 0))
    return x


def shielded(x, tensors):
    """For those of stock's operators that get ``grad_req="add"`` wrong on a variable."""
    return x * 1 if any(x is tensors.get(name) for name in ("data", "data0", "data1")) else x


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


def _window(model, shape):
    """Parameters of a convolution, and the span of its kernel along each axis."""
    draw, channels = model.draw, shape[1]
    groups = draw.choice([1, 1, *(n for n in range(1, channels + 1) if channels % n == 0)])
    if draw.random() < 0.5:  # keeps the shape, so that it can be summed and its weight shared
        size, step = draw.choice([1, 3, 3]), draw.choice([1, 1, 2])
        axes, filters = [(size, 1, step, size // 2 * step)] * model.rank, channels
    else:
        limits = ((1, 3), (1, 2), (1, 2), (0, 2))
        axes = [tuple(draw.randint(*each) for each in limits) for _ in range(model.rank)]
        filters = groups * draw.randint(1, 4 if groups < 4 else 1)
    params = dict(zip(("kernel", "stride", "dilate", "pad"), zip(*axes, strict=True), strict=True))
    params |= {"num_filter": filters, "num_group": groups, "no_bias": draw.random() < 0.5}
    return params, [(size - 1) * step + 1 for size, _, step, _ in axes]


def _filtering(model, params, weight_shape, channels):
    fan_in = channels // params["num_group"] * math.prod(params["kernel"])
    names = [model.weight((*weight_shape, *params["kernel"]), fan_in, "adj" in params)]
    return names if params["no_bias"] else [*names, model.parameter("bias", params["num_filter"])]


def convolution(model, shape):
    params, spans = _window(model, shape)
    axes = zip(shape[2:], spans, params["stride"], params["pad"], strict=True)
    lengths = [(n + 2 * pad - span) // stride + 1 for n, span, stride, pad in axes]
    if min(lengths) < 1:
        return None
    filters, groups = params["num_filter"], params["num_group"]
    names = _filtering(model, params, (filters, shape[1] // groups), shape[1])
    result = (shape[0], filters, *lengths)
    return (lambda F, x, t: F.Convolution(x, *map(t.get, names), **params)), result


def deconvolution(model, shape):
    params, spans = _window(model, shape)
    if model.rank == 3 and max(params["dilate"]) > 1:  # which stock refuses
        return None
    params["adj"] = tuple(model.draw.randrange(stride) for stride in params["stride"])
    axes = zip(shape[2:], spans, params["stride"], params["pad"], params["adj"], strict=True)
    lengths = [(n - 1) * stride + span - 2 * pad + adj for n, span, stride, pad, adj in axes]
    if not 1 <= min(lengths) <= max(lengths) <= (16, 10, 6)[model.rank - 1]:
        return None
    filters, groups = params["num_filter"], params["num_group"]
    names = _filtering(model, params, (shape[1], filters // groups), shape[1])

    def layer(F, x, t):
        operator = _as_convolution if _is_reference(x) else F.Deconvolution
        return operator(x, *map(t.get, names), **params)

    return layer, (shape[0], filters, *lengths)


def _as_convolution(x, weight, *bias, stride, pad, adj, **params):
    """Stock's own float64 Deconvolution lacks 3-D, and is wrong with a dilation."""
    kernel, spatial = params["kernel"], tuple(range(2, x.ndim))
    for n, axis in enumerate(spatial):
        length, reach = x.shape[axis], (kernel[n] - 1) * params["dilate"][n] - pad[n]
        places = np.arange((length - 1) * stride[n] + 1 + 2 * reach + adj[n])
        spread = places == reach + stride[n] * np.arange(length)[:, None]
        x = mx.nd.dot(x.swapaxes(axis, -1), mx.nd.array(spread, dtype=x.dtype)).swapaxes(axis, -1)
    weight = weight.reshape((params["num_group"], -1, weight.shape[1], math.prod(kernel)))
    weight = weight.swapaxes(1, 2).flip(3).reshape((params["num_filter"], -1, *kernel))
    return mx.nd.Convolution(x, weight, *bias, **params)


def batch_norm(model, shape):
    draw = model.draw
    axis = draw.choice([1] * 8 + [2, -1])
    if math.prod(shape) < 4 * shape[axis]:  # too few values for float32 to find their variance
        return None
    names = [model.parameter("gamma", shape[axis], mean=1), model.parameter("beta", shape[axis])]
    for role in ("moving_mean", "moving_var"):
        names.append(f"s{len(model.statistics)}_{role}")
        model.statistics[names[-1]] = model.rng.uniform(0.5, 1.5, shape[axis]).astype(np.float32)
    params = {"axis": axis, "eps": 0.05, "momentum": draw.choice([0.5, 0.9])}
    params |= {"fix_gamma": draw.random() < 0.25, "use_global_stats": draw.random() < 0.2}
    return (lambda F, x, t: F.BatchNorm(x, *map(t.get, names), **params)), shape


def activation(model, shape):
    return model.draw.choice(
        [
            lambda F, x, t: F.relu(cornered(x, 0)),
            lambda F, x, t: F.Activation(cornered(x, 0), "relu"),
            lambda F, x, t: F.LeakyReLU(cornered(x, 0), slope=0.125),
            lambda F, x, t: F.clip(cornered(shielded(x, t), 0, 1.5), 0, 1.5),
            lambda F, x, t: F.Activation(x, "tanh"),
            lambda F, x, t: x * F.sigmoid(x),
        ]
    ), shape


def prelu(model, shape):
    slopes = model.parameter("gamma", model.draw.choice([shape[1], shape[1], 1]), 0.1, 0.4)
    return (lambda F, x, t: F.LeakyReLU(cornered(x, 0), t[slopes], act_type="prelu")), shape


def residual(model, shape):
    other = model.other(lambda each: each == shape)
    return model.draw.choice(
        [
            lambda F, x, t: F.elemwise_add(shielded(x, t), shielded(t[other], t)),
            lambda F, x, t: F.elemwise_add(shielded(t[other], t), shielded(x, t)),
            lambda F, x, t: F.broadcast_add(x, t[other]),
            lambda F, x, t: F.add_n(x, t[other], x),
        ]
    ), shape


def broadcast(model, shape):
    if model.draw.random() < 0.5:
        kept = shape[model.draw.randrange(len(shape)) :]
        other = model.parameter("weight", [model.draw.choice([1, n]) for n in kept], 1)
    else:
        other = model.other(lambda each: all(n in (1, m) for n, m in zip(each, shape, strict=True)))
    return model.draw.choice(
        [
            lambda F, x, t: F.broadcast_mul(x, F.tanh(t[other])),
            lambda F, x, t: F.broadcast_sub(F.tanh(t[other]), x),
        ]
    ), shape


def gate(model, shape):
    """Squeeze and excitation."""
    weight, units = model.weight((shape[1], shape[1]), shape[1]), (1,) * model.rank

    def layer(F, x, t):
        means = F.Pooling(x, global_pool=True, pool_type="avg", kernel=units)
        scores = F.FullyConnected(means, t[weight], num_hidden=shape[1], no_bias=True)
        return F.broadcast_mul(x, F.sigmoid(scores).reshape((0, -1, *units)))

    return layer, shape


def pooling(model, shape):
    rank, kind = model.rank, model.draw.choice(["max", "avg"])
    size, stride, pad = model.draw.choice([(2, 2, 0), (3, 1, 1), (3, 2, 1)])
    params = {"kernel": (size,) * rank, "stride": (stride,) * rank, "pad": (pad,) * rank}
    lengths = [(n + 2 * pad - size) // stride + 1 for n in shape[2:]]

    def windows(x):
        x = np.pad(x, [(0, 0)] * 2 + [(pad, pad)] * rank, constant_values=-np.inf)
        x = sliding_window_view(x, params["kernel"], tuple(range(2, rank + 2)))
        x = x[(slice(None),) * 2 + (slice(None, None, stride),) * rank]
        return x.reshape(*x.shape[: rank + 2], -1)

    def layer(F, x, t):
        return F.Pooling(contested(x, windows) if kind == "max" else x, pool_type=kind, **params)

    return (layer, (*shape[:2], *lengths)) if min(lengths) >= 1 else None


def _with(shape, axis, length):
    return (*shape[:axis], length, *shape[axis + 1 :])


def concat(model, shape):
    axis = model.draw.choice([1, 1, model.draw.randrange(1, len(shape))])
    other = model.other(lambda each: _with(each, axis, 0) == _with(shape, axis, 0))
    result = _with(shape, axis, shape[axis] + model.shapes[other][axis])
    return (lambda F, x, t: F.concat(x, t[other], dim=axis)), result


def cut(model, shape):
    axis = model.draw.randrange(1, len(shape))
    half, part = shape[axis] // 2, model.draw.randrange(2)
    whole = (None,) * axis
    layers = [
        lambda F, x, t: F.slice_axis(x, axis - len(shape), part, part + half),
        lambda F, x, t: F.slice(x, (*whole, part), (*whole, part + half)),
        *[lambda F, x, t: F.split(x, 2, axis=axis)[part]] * (1 - shape[axis] % 2),
    ]
    return (model.draw.choice(layers), _with(shape, axis, half)) if half else None


def along(model, shape):
    axis = model.draw.randrange(1, len(shape))

    def windows(x):
        return np.moveaxis(x, axis, -1)

    same = [
        lambda F, x, t: F.softmax(x, axis=axis),
        lambda F, x, t: F.flip(shielded(x, t), axis=axis),
    ]
    reduced = [
        lambda F, x, t: F.mean(shielded(x, t), axis=axis, keepdims=True),
        lambda F, x, t: F.max(contested(x, windows), axis=axis, keepdims=True),
    ]
    layer = model.draw.choice(same + reduced)
    return layer, shape if layer in same else _with(shape, axis, 1)


def rearrange(model, shape):
    order = (0, *model.draw.sample(range(1, len(shape)), len(shape) - 1))
    moved, back = tuple(shape[axis] for axis in order), tuple(np.argsort(order).tolist())
    choices = [
        (lambda F, x, t: F.transpose(x, order), moved),
        (lambda F, x, t: F.transpose(F.transpose(x, order), back), shape),
        (lambda F, x, t: F.reshape(x, (0, *moved[1:])), moved),
        (lambda F, x, t: F.reshape_like(F.flatten(x), x), shape),
    ]

    def shuffle(F, x, t):
        return x.reshape((0, -4, 2, -1, -2)).swapaxes(1, 2).reshape((0, -3, -2))

    return model.draw.choice(choices + [(shuffle, shape)] * (1 - shape[1] % 2))


def dense(model, shape):
    features = math.prod(shape[1:])
    weight = model.weight((3, features), features)
    result = (shape[0], 3)
    return (lambda F, x, t: F.FullyConnected(x, t[weight], num_hidden=3, no_bias=True)), result


def summary(model, shape):
    spatial = tuple(range(2, len(shape)))
    return model.draw.choice(
        [
            (lambda F, x, t: F.mean(x, axis=spatial), shape[:2]),
            (lambda F, x, t: F.flatten(x), (shape[0], math.prod(shape[1:]))),
            (lambda F, x, t: F.transpose(x, (0, *spatial, 1)), (shape[0], *shape[2:], shape[1])),
        ]
    )


LAYERS = [
    *[convolution] * 5,
    *(deconvolution, deconvolution, batch_norm, batch_norm, activation, prelu, residual),
    *(broadcast, gate, pooling, concat, cut, along, rearrange),
]
ENDINGS = [dense, summary, summary]
