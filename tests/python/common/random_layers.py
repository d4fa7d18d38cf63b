"""The layers that random models are drawn from."""

import math
import uuid

import mxnet as mx
import numpy as np
from corners import contested, cornered, is_reference, shielded
from numpy.lib.stride_tricks import sliding_window_view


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
        operator = _as_convolution if is_reference(x) else F.Deconvolution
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
    if axis == 1 and draw.random() < 0.15:
        return synchronized(names, params), shape
    return (lambda F, x, t: F.BatchNorm(x, *map(t.get, names), **params)), shape


def synchronized(names, params):
    """Stock's is float32 only, overwrites a fixed gamma, and remembers a shape for each key."""
    params = {name: params[name] for name in params if name != "axis"} | {"fix_gamma": False}
    key = uuid.uuid4().hex

    def layer(F, x, t):
        if is_reference(x):
            return F.BatchNorm(x, *map(t.get, names), **params)
        return F.contrib.SyncBatchNorm(x, *map(t.get, names), key=key, **params)

    return layer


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


def shrinking(model, shape):
    """A 1x1 layer before an average, or one with a stride after another layer."""
    if min(shape[2:]) < 2:
        return None
    size, ones, twos = model.draw.choice([1, 3]), (1,) * model.rank, (2,) * model.rank
    plain = {"kernel": ones, "num_filter": shape[1], "num_group": 1, "no_bias": False}
    wide = plain | {"kernel": (size,) * model.rank, "pad": (size // 2,) * model.rank}
    names = [_filtering(model, each, (shape[1],) * 2, shape[1]) for each in (wide, plain)]

    def averaged(F, x, t):
        y = F.Convolution(x, *map(t.get, names[0]), **wide)
        y = F.Convolution(y, *map(t.get, names[1]), **plain)
        return F.Pooling(y, kernel=twos, stride=twos, pool_type="avg")

    def strided(F, x, t):
        y = F.elemwise_add(F.Convolution(x, *map(t.get, names[0]), **wide), shielded(x, t))
        return F.Convolution(y, *map(t.get, names[1]), stride=twos, **plain)

    layer, extra = model.draw.choice([(averaged, 0), (strided, 1)])
    return layer, (*shape[:2], *((n + extra) // 2 for n in shape[2:]))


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


def single(function):
    """For those of stock's operators that are float32 only."""

    def layer(x, *others):
        if not is_reference(x):
            return function(x, *others)
        return function(*(each.astype("float32") for each in (x, *others))).astype("float64")

    return layer


def border(model, shape):
    draw, mode = model.draw, model.draw.choice(["constant", "constant", "edge", "reflect"])
    if model.rank == 1:
        return None
    widths = [[draw.randrange(min(n, 3))] * 2 for n in shape[2:]]
    widths[-1][1] *= draw.randrange(2)
    params = {
        "mode": mode,
        "pad_width": sum(widths, [0] * 4),
        "constant_value": draw.choice([0, 0, 2]),
    }
    result = (*shape[:2], *(n + sum(pair) for n, pair in zip(shape[2:], widths, strict=True)))
    return (lambda F, x, t: F.pad(x, **params)), result


def crop(model, shape):
    if model.rank != 2:
        return None
    other = model.other(lambda each: len(each) == 4 and each[2] <= shape[2] and each[3] <= shape[3])
    params = {"num_args": 2, "center_crop": model.draw.random() < 0.5}

    def layer(F, x, t):
        return single(lambda *maps: F.Crop(*maps, **params))(shielded(x, t), shielded(t[other], t))

    return layer, (*shape[:2], *model.shapes[other][2:])


def pixel_blocks(model, shape):
    if model.rank != 2:
        return None
    batch, channels, height, width = shape
    wide, deep = (
        (batch, channels // 4, 2 * height, 2 * width),
        (batch, 4 * channels, height // 2, width // 2),
    )

    def pixel_shuffle(F, x, t):
        blocks = x.reshape((0, -4, -1, 4, 0, 0)).reshape((0, 0, -4, 2, 2, 0, 0))
        return blocks.transpose((0, 1, 4, 2, 5, 3)).reshape((0, 0, -3, -3))

    choices = [(pixel_shuffle, wide), (lambda F, x, t: F.depth_to_space(shielded(x, t), 2), wide)]
    choices *= channels % 4 == 0
    choices += [(lambda F, x, t: F.space_to_depth(shielded(x, t), 2), deep)] * (
        height % 2 + width % 2 == 0
    )
    return model.draw.choice(choices) if choices else None


def enlarge(model, shape):
    if model.rank != 2 or max(shape[2:]) > 6:
        return None
    height, width = (2 * n for n in shape[2:])

    def bilinear(F, x, t):
        return single(lambda data: F.contrib.BilinearResize2D(data, height=height, width=width))(x)

    def nearest(F, x, t):
        return F.UpSampling(x, scale=2, sample_type="nearest")

    return model.draw.choice([bilinear, nearest]), (*shape[:2], height, width)


def regions(model, shape):
    if model.rank != 2:
        return None

    def layer(F, x, t):
        boxes = F.BlockGrad(F.arange(5).reshape((1, 5)).tile((shape[0], 1)) * 0.7)
        return single(lambda data: F.contrib.ROIAlign(data, boxes, (2, 3), 1))(x)

    return layer, (*shape[:2], 2, 3)


def split_attention(model, shape):
    if shape[1] % 2 or model.rank == 3:
        return None
    half, spatial = shape[1] // 2, tuple(range(3, len(shape) + 1))

    def layer(F, x, t):
        splits = shielded(x, t).expand_dims(1).reshape((0, 2, half, *[0] * model.rank))
        weights = F.softmax(F.mean(splits, axis=spatial, keepdims=True), axis=1)
        return F.sum(F.broadcast_mul(weights, splits), axis=1)

    return layer, _with(shape, 1, half)


def sized(model, shape):
    """By a map's lengths alone."""
    grid = model.parameter("weight", (1, 1, *(n + 1 for n in shape[2:])), mean=1)
    spatial = tuple(range(2, len(shape)))

    def lengths(F, x, t):
        height = F.slice_axis(F.shape_array(x), 0, 2, 3).astype("float32")
        return F.broadcast_div(x, height.astype("float64") if is_reference(x) else height)

    def anchors(F, x, t):
        return F.broadcast_mul(x, F.slice_like(t[grid] * 1, x * 0, axes=spatial))

    return (lambda F, x, t: lengths(F, anchors(F, x, t), t)), shape


def tile(model, shape):
    axis = model.draw.randrange(1, len(shape))
    reps = _with((1,) * len(shape), axis, 2)
    return (lambda F, x, t: F.tile(shielded(x, t), reps)), _with(shape, axis, 2 * shape[axis])


def normalization(model, shape):
    """With a large eps, so that float32 is enough for the variance of a few values."""
    draw, channels = model.draw, shape[1]
    kinds = ["InstanceNorm", "GroupNorm", "L2Normalization", *["LRN"] * (model.rank == 2)]
    kind, params, names = draw.choice(kinds), {"eps": 0.25}, []
    if kind == "LRN":
        params = {"nsize": draw.choice([1, 3, 5]), "alpha": 0.5, "beta": draw.choice([0.75, 0.6])}
    elif kind == "L2Normalization":
        params["mode"] = draw.choice(["instance", "channel", "spatial"])
    else:
        if kind == "GroupNorm":
            channels = draw.choice([n for n in range(1, channels + 1) if channels % n == 0])
            params["num_groups"] = channels
        names = [model.parameter("gamma", channels, mean=1), model.parameter("beta", channels)]

    def layer(F, x, t):
        operator = single(lambda *arrays: getattr(F, kind)(*arrays, **params))
        return operator(shielded(x, t), *(t[name] * 1 for name in names))

    return layer, shape


def colours(model, shape):
    if model.rank != 2 or shape[1] not in (1, 3):
        return None
    mean, std = (0.5, -1, 0.25)[: shape[1]], (2, 1, 0.5)[: shape[1]]
    return (lambda F, x, t: F.image.normalize(shielded(x, t), mean, std)), shape


def channel_softmax(model, shape):
    def layer(F, x, t):
        return single(lambda data: F.SoftmaxActivation(data, mode="channel"))(shielded(x, t))

    return layer, shape


def dense(model, shape):
    features = math.prod(shape[1:])
    weight = model.weight((3, features), features)
    ending = model.draw.choice([lambda F, y: y, lambda F, y: F.tanh(y), lambda F, y: F.softmax(y)])

    def layer(F, x, t):
        return ending(F, F.FullyConnected(x, t[weight], num_hidden=3, no_bias=True))

    return layer, (shape[0], 3)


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
    *[convolution] * 8,
    *(deconvolution, deconvolution, batch_norm, batch_norm, activation, prelu, residual),
    *(broadcast, gate, pooling, concat, cut, along, rearrange),
    *(border, crop, pixel_blocks, enlarge, regions, split_attention, sized, tile, channel_softmax),
    *(normalization, normalization, colours, shrinking),
]
ENDINGS = [dense, summary, summary]
