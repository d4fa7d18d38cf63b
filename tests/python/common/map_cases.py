"""Seeded calls of region pooling and resizing. As a script, it saves what stock makes of them.

python map_cases.py RESULTS.pickle COUNT DTYPE...
"""

import pickle
import sys
from typing import NamedTuple

import numpy as np
from arrays import sample

#: Below, at and above a vector, a register block and a slab.
CHANNELS = (1, 2, 3, 8, 15, 16, 21, 64, 70, 130)
MODES = (
    "size",
    "scale",
    "odd_scale",
    "like",
    "to_even_down",
    "to_even_up",
    "to_odd_down",
    "to_odd_up",
)


class Case(NamedTuple):
    op: str
    #: Channels-first.
    inputs: list
    params: dict

    def is_map(self, slot):
        return not slot or not (self.inputs[1].ndim == 2 or "num_filter" in self.params)

    def arranged(self, arrays, layout):
        """The inputs, or their gradients."""
        return [in_layout(x, layout) if self.is_map(n) else x for n, x in enumerate(arrays)]


class Result(NamedTuple):
    output: np.ndarray
    gradients: list


def in_layout(array, layout):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)) if layout == "NHWC" else array


def _maps(rng, channels, size=None, batch=None):
    size = rng.integers(2, 38, 2) if size is None else size
    return sample((batch or rng.integers(1, 4), channels, *size), seed=rng.integers(1000))


def _boxes(rng, data, scale, inverted=True):
    """Inside, outside and across the edges, from under a pixel to larger than the maps."""
    count, size = rng.integers(1, 12), np.array(data.shape[:1:-1]) / scale
    corner = rng.uniform(-0.4, 1.2, (count, 2)) * size
    extent = rng.uniform(-0.3 * inverted, 1.2, (count, 2)) ** 3 * size + 0.5 * (not inverted)
    boxes = np.c_[corner, corner + extent]
    boxes[::2] = np.round(boxes[::2] * 4) / 4  # so that some lie on a rounding's edge
    return np.c_[rng.integers(0, len(data), count), boxes]


def _region(rng, kind):
    bins, scale = tuple(map(int, rng.integers(1, 8, 2))), float(rng.choice([1, 0.5, 0.3, 0.0625]))
    channels, params = rng.choice(CHANNELS), {"pooled_size": bins, "spatial_scale": scale}
    if kind == "PSROIPooling":
        group = int(rng.integers(0, 4))
        params |= {"pooled_size": bins[0], "group_size": group, "output_dim": int(channels)}
        channels = channels * (group or bins[0]) ** 2 + rng.choice([0, 0, 5])
    elif kind == "ROIAlign":
        params["sample_ratio"] = int(rng.choice([-1, 0, 1, 2, 3]))
        params["aligned"], params["position_sensitive"] = map(bool, rng.random(2) < 0.35)
        channels *= bins[0] * bins[1] if params["position_sensitive"] else 1
    data = _maps(rng, channels, rng.integers(1, 12 if channels > 200 else 38, 2))
    boxes = _boxes(rng, data, scale, not params.get("aligned"))
    if kind == "ROIPooling":
        boxes[rng.random(len(boxes)) < 0.2, 0] = rng.choice([-1, len(data)])
    return Case(kind if kind == "ROIPooling" else f"_contrib_{kind}", [data, boxes], params)


def _bilinear(rng, mode):
    inputs, params = [_maps(rng, rng.choice(CHANNELS))], {"align_corners": bool(rng.integers(2))}
    size = [int(rng.choice([1, 2, 5, 16, 17, 33, 90])) for _ in range(2)]
    if mode == "size":
        params |= {"height": size[0], "width": size[1]}
    elif "scale" in mode:
        params |= {
            f"scale_{axis}": rng.choice([0.5, 0.7, 1, 2, 3.3]) for axis in ("height", "width")
        }
    elif mode == "like":
        inputs.append(_maps(rng, 2, size, len(inputs[0])))
    return Case(
        "_contrib_BilinearResize2D", inputs, params | {"mode": "size" if mode == "scale" else mode}
    )


def _upsampling(rng, kind):
    scale, channels, size = (
        int(rng.integers(1, 6)),
        int(rng.choice(CHANNELS)),
        rng.integers(1, 7, 2),
    )
    inputs, params = [_maps(rng, channels, size * 2)], {"scale": scale, "sample_type": "nearest"}
    if kind == "bilinear":
        inputs.append(_maps(rng, 1, [2 * scale - scale % 2] * 2, channels))
        params |= {"sample_type": kind, "num_filter": channels}
    elif kind != "nearest":
        for factor in (1, 2 * scale):
            count = channels if kind == "sum" else rng.choice(CHANNELS)
            inputs.append(_maps(rng, count, size * factor, len(inputs[0])))
        params["multi_input_mode"] = kind
    return Case("UpSampling", inputs, params | {"num_args": len(inputs)})


KINDS = {
    **dict.fromkeys(("ROIPooling", "ROIAlign", "PSROIPooling"), _region),
    "BilinearResize2D": _bilinear,
    **dict.fromkeys(("nearest", "concat", "sum", "bilinear"), _upsampling),
}


def case(kind, seed):
    variant = MODES[seed % len(MODES)] if kind == "BilinearResize2D" else kind
    return KINDS[kind](np.random.default_rng([seed, *kind.encode()]), variant)


def function(module, op):
    return getattr(module.contrib if op[0] == "_" else module, op.removeprefix("_contrib_"))


def run(case, dtype="float32", layout="NCHW", ctx=None):
    """In MXNet. The output's gradient is `sample` of its channels-first shape."""
    import mxnet as mx

    inputs = [mx.nd.array(x, ctx, dtype) for x in case.arranged(case.inputs, layout)]
    for array in inputs:
        array.attach_grad()
        array.grad[:] = 7
    with mx.autograd.record():
        params = case.params | ({"layout": layout} if layout == "NHWC" else {})
        y = function(mx.nd, case.op)(*inputs, **params)
    shape = np.take(y.shape, [0, 3, 1, 2]) if layout == "NHWC" else y.shape
    y.backward(mx.nd.array(in_layout(sample(shape), layout), ctx, dtype))
    return Result(y.asnumpy(), [array.grad.asnumpy() for array in inputs])


if __name__ == "__main__":
    path, count, *dtypes = sys.argv[1:]
    results = {
        (kind, seed, dtype): tuple(run(case(kind, seed), dtype))
        for kind in KINDS
        for dtype in dtypes
        for seed in range(int(count))
        if (kind, dtype) != ("bilinear", "float16")  # stock's deconvolution has none on the CPU
    }
    assert "mxpool" not in sys.modules
    with open(path, "wb") as file:
        pickle.dump(results, file)
