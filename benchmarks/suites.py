"""The sets of cases."""

from __future__ import annotations

import itertools
import json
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
        for batch in (1, 16):
            yield from _variants((batch, *layer["shape"]), layer["params"])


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


def models(_: int) -> Iterator[Case]:
    """Whole hybridized networks, with the import and without."""
    sizes = {"resnet50_v1": 224, "inceptionv3": 299, "densenet121": 224}
    for (model, size), batch, train in itertools.product(sizes.items(), (1, 8), BOTH):
        yield Case((batch, 3, size, size), {"model": model}, train=train, interface="model")


SUITES = {suite.__name__: suite for suite in (zoo, kinds, models)}
