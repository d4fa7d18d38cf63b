"""The sets of cases."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from case import Case

BOTH = (False, True)


def _variants(shape: tuple[int, ...], params: dict[str, Any], **more: Any) -> Iterator[Case]:
    for channels_last, train in itertools.product(BOTH, BOTH):
        if not (train and "int" in more.get("dtype", "")):
            yield Case(shape, params, channels_last, train, **more)


def zoo(_: int) -> Iterator[Case]:
    """The pooling layers of the Gluon and GluonCV model zoos, at batch 1 and 16."""
    for layer in json.loads((Path(__file__).parent / "zoo_layers.json").read_text()):
        # Tuples, as the zoos' blocks pass them.
        params = {k: tuple(x) if isinstance(x, list) else x for k, x in layer["params"].items()}
        for batch in (1, 16):
            yield from _variants((batch, *layer["shape"]), params)


def kinds(_: int) -> Iterator[Case]:
    """What stock does not have, on inputs of 1 MB or more."""
    max32 = {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}
    avg22 = {"kernel": (2, 2), "stride": (2, 2), "pool_type": "avg"}
    floats: list[dict[str, Any]] = [
        {**max32, "dilate": (2, 2)},
        {**max32, "dilate": (2, 2), "pool_type": "avg"},
        {**max32, "pad": (0, 0), "pad_end": (1, 1)},
        {**max32, "pad": (0, 0), "pooling_convention": "ceil"},
        {**max32, "pad": (0, 0), "pooling_convention": "same_upper"},
        {**max32, "return_indices": True},
        {**avg22, "divisor": 3},
        {**avg22, "pool_type": "lp", "p_value": 2},
        {**avg22, "pool_type": "lp", "p_value": 5},
        {"output_size": (7, 7), "pool_type": "max"},
        {"output_size": (None, 5), "pool_type": "avg"},
    ]
    for shape in ((1, 96, 54, 54), (8, 64, 112, 112)):
        for params in floats:
            yield from _variants(shape, params)
        yield from _variants(shape, {**avg22, "pool_type": "max"}, interface="unpool")
        for dtype, params in itertools.product(("int8", "uint8", "int32"), (max32, avg22)):
            batch = shape[0] * (1 if dtype == "int32" else 4)
            yield from _variants((batch, *shape[1:]), params, dtype=dtype)


def large(_: int) -> Iterator[Case]:
    """One layer of each character, most of them beyond the last-level cache."""

    def window(pool_type: str, rank: int, kernel: int, stride: int, pad: int = 0) -> dict[str, Any]:
        sizes = {"kernel": kernel, "stride": stride, "pad": pad}
        return {"pool_type": pool_type, **{name: (size,) * rank for name, size in sizes.items()}}

    for shape, params in [
        ((32, 64, 112, 112), window("max", 2, 3, 2, 1)),
        ((8, 288, 35, 35), window("avg", 2, 3, 1, 1)),
        ((4, 512, 20, 20), window("max", 2, 13, 1, 6)),
        ((2, 2048, 60, 60), {"pool_type": "avg", "output_size": 6}),
        ((8, 3, 512, 512), window("avg", 2, 2, 2)),
        ((2, 64, 16, 56, 56), window("max", 3, 2, 2)),
        ((16, 128, 4096), window("max", 1, 4, 4)),
        ((32, 2048, 7, 7), {"pool_type": "avg", "global_pool": True}),
        ((32, 64, 150, 150), window("avg", 2, 2, 2)),
        ((64, 192, 35, 35), window("avg", 2, 3, 1, 1)),
        ((16, 1024, 50, 50), {"pool_type": "avg", "global_pool": True}),
    ]:
        yield from _variants(shape, params)


def _random_layer(draw: random.Random) -> tuple[tuple[int, ...], dict[str, Any]]:
    """From 0.25 to 64 MB, with few enough taps in all for the slowest peer to finish."""
    while True:
        rank = draw.choice([1, 2, 2, 2, 3])
        channels = draw.choice(
            [1, 3, draw.randrange(5, 99, 2), 32, 64, 256, draw.randint(1000, 3000)]
        )
        batch = draw.choice([1, 1, 2, 8, 32])
        positions = 2 ** draw.uniform(16, 24) / batch / channels
        shares = [draw.uniform(0.5, 1.5) for _ in range(rank)]
        spatial = [round(positions ** (share / sum(shares))) for share in shares]
        params: dict[str, Any] = {
            "pool_type": draw.choice(["max"] * 4 + ["avg"] * 4 + ["sum", "lp"])
        }
        if params["pool_type"] == "lp":
            params["p_value"] = 2
        kind, kernel, stride = draw.random(), 1, 1
        if kind < 0.1:
            params["global_pool"] = True
        elif kind < 0.25:
            params["output_size"] = tuple(draw.randint(1, max(1, min(n // 2, 14))) for n in spatial)
        else:
            kernel = draw.choice([2, 2, 3, 3, 3, 4, 5, 7, draw.randint(8, 31)])
            stride, pad = draw.randint(1, min(kernel, 4)), draw.choice([0, kernel // 2])
            params.update(kernel=(kernel,) * rank, stride=(stride,) * rank, pad=(pad,) * rank)
        taps = batch * channels * positions * (kernel / stride) ** rank
        if min(spatial) >= max(kernel, 4) and taps < 1e8:
            return (batch, channels, *spatial), params


def sweep(seed: int) -> Iterator[Case]:
    """Random float32 layers. A new seed finds what has not been tuned."""
    draw = random.Random(seed)
    for _ in range(50):
        yield from _variants(*_random_layer(draw))


def variants(seed: int) -> Iterator[Case]:
    """Random layers in the other dtypes, and through the other interfaces."""
    draw = random.Random(seed)
    settings = [{"dtype": each} for each in ("float16", "bfloat16", "float64", "int8")]
    settings += [{"interface": each} for each in ("hybrid", "executor", "npx", "numpy", "onednn")]
    for setting in settings * 4:
        shape, params = _random_layer(draw)
        if setting.get("dtype") == "int8" and params["pool_type"] in ("sum", "lp"):
            params = {**params, "pool_type": "max"}
        formatted = setting.get("interface") == "onednn"
        if formatted:
            shape = (shape[0], min(shape[1], 512), *shape[2:])  # the convolution is only set-up
        yield from (
            c for c in _variants(shape, params, **setting) if not (formatted and c.channels_last)
        )


def _networks(sizes: dict[str, tuple[int, int]]) -> Iterator[Case]:
    for train, (name, size), batch in itertools.product(BOTH, sizes.items(), (1, 8)):
        if train and name.startswith("psp"):  # or a step would take several seconds
            size = (96, 96)
        if train and name.startswith(("psp", "resnest", "ssd")):  # they normalize 1x1 maps
            batch = max(batch, 4)
        yield Case((batch, 3, *size), {"model": name}, train=train, interface="model")


def networks(_: int) -> Iterator[Case]:
    """Whole networks of 14 families: a prediction, and a training step."""
    return _networks(
        {
            "resnet50_v1": (224, 224),
            "se_resnext50_32x4d": (160, 160),
            "resnest26": (160, 160),
            "densenet121": (224, 224),
            "inceptionv3": (299, 299),
            "mobilenet1.0": (224, 224),
            "mobilenetv2_0.75": (192, 192),
            "mobilenetv3_large": (224, 224),
            "shufflenetv2_1.0": (224, 224),
            "mobilefacenet": (112, 112),
            "ssd_512_mobilenet1.0_voc": (256, 256),
            "yolo3_darknet53_voc": (160, 160),
            "psp_resnet50": (144, 144),
            "simple_pose_resnet18_v1b": (256, 192),
        }
    )


def held_out(_: int) -> Iterator[Case]:
    """The same families in other depths, widths and sizes. Tune nothing to these."""
    return _networks(
        {
            "resnet34_v2": (192, 256),
            "se_resnext101_32x4d": (96, 128),
            "resnest14": (192, 192),
            "densenet169": (224, 224),
            "googlenet": (224, 224),
            "mobilenet0.5": (160, 160),
            "mobilenetv2_1.0": (256, 256),
            "mobilenetv3_small": (192, 192),
            "shufflenetv2_1.5": (176, 176),
            "face_resnet18": (112, 96),
            "ssd_512_resnet18_v1_voc": (300, 300),
            "yolo3_mobilenet1.0_voc": (224, 288),
            "psp_resnet101": (96, 96),
            "simple_pose_resnet50_v1b": (128, 96),
        }
    )


def classics(_: int) -> Iterator[Case]:
    """The families of MXNet's own zoo that the two suites above leave out."""
    return _networks(
        dict.fromkeys(("alexnet", "resnet50_v2", "squeezenet1.1", "vgg16"), (224, 224))
    )


def tiny(_: int) -> Iterator[Case]:
    """The cost of a call."""
    for interface in ("nd", "hybrid", "executor", "npx"):
        yield from _variants(
            (1, 4, 4, 4), {"kernel": (2, 2), "stride": (2, 2)}, interface=interface
        )


SUITES = {
    each.__name__: each
    for each in (zoo, kinds, large, sweep, variants, tiny, networks, held_out, classics)
}
