"""A graph that mxpool 0.2 exported, with every new parameter. No release may change its meaning."""

import json
from pathlib import Path

import mxnet as mx
import numpy as np
from arrays import assert_close, sample
from reference import Reference

import mxpool  # noqa: F401

FILE = Path(__file__).parents[1] / "common/stored/pooling-symbol.json"
_WINDOW = {"kernel": (3, 2), "stride": (2, 2)}

#: What each output of the graph is the pooling of `data` by. The unpooled maxima come after them.
POOLINGS = [
    {"output_size": (None, 3), "pool_type": "avg"},
    {"output_size": 2, "pool_type": "lp", "p_value": 4, "layout": "NHWC"},
    {**_WINDOW, "dilate": (2, 3), "pad": (1, 0), "pad_end": (0, 2), "pool_type": "sum"},
    {**_WINDOW, "pooling_convention": "ceil", "pool_type": "avg", "divisor": 5},
    {**_WINDOW, "pooling_convention": "same_upper"},
    {**_WINDOW, "pooling_convention": "same_lower", "layout": "NHWC"},
    {**_WINDOW, "return_indices": True},
]


def test_it_loads_and_gives_the_defined_values():
    values = sample((2, 5, 8, 9))
    block = mx.gluon.SymbolBlock.imports(str(FILE), "data")
    *pooled, indices, unpooled = block(mx.nd.array(values))
    for y, params in zip(pooled, POOLINGS, strict=True):
        assert_close(y, Reference(values, params).y)
    last = Reference(values, POOLINGS[-1])
    assert_close(indices, last.indices)
    assert_close(unpooled, np.where(last.gradient(np.ones_like(last.y)) > 0, values, 0))


def test_it_is_saved_again_as_it_was():
    assert (
        json.loads(mx.sym.load(str(FILE)).tojson())["nodes"]
        == json.loads(FILE.read_text())["nodes"]
    )
