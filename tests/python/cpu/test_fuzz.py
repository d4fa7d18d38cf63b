"""Whatever the parameters, a result or an error that names one, and the process goes on."""

import math
import random
import re
from collections import Counter
from dataclasses import fields

import mxnet as mx
import numpy as np
from arrays import assert_close, sample
from reference import Reference

import mxpool
from mxpool.ops.pooling.params import PoolingParams

NAMES = [each.name for each in fields(PoolingParams)]
_NUMBERS = [1, 1, 1, 2, 2, 2, 3, 3, 0, 7, -1, 2**20, 2**28, 2**31 - 1, 2**31, 2**64, -(2**63)]
_STRANGE = [
    *(None, True, False, 2.0, 2.5, math.nan, math.inf, 1j, b"2", {}, {2}, (), [[2]], object),
    *(
        "",
        " ",
        "(",
        "()",
        "(,)",
        "(2,,2)",
        "2L",
        "0x2",
        "1e3",
        "\u0663",
        "9" * 5000,
        "None",
        "%s{}",
    ),
    *(np.int8(2), np.uint64(2**63), np.float32(2), np.array(2), np.ones((2, 2), int), np.True_),
]
_WORDS = {
    "pool_type": ["max", "avg", "sum", "lp", "MAX"],
    "pooling_convention": ["valid", "full", "ceil", "same", "same_upper", "same_lower"],
    "layout": ["NCHW", "NHWC", "NHWC", "NCW", "nchw"],
    "p_value": [1, 2, 3, 0],
    "divisor": _NUMBERS,
}


def _value(draw, name):
    if draw.random() < 0.1:
        return draw.choice(_STRANGE)
    if name in _WORDS:
        value = draw.choice(_WORDS[name])
    elif isinstance(getattr(PoolingParams, name), bool):
        value = draw.choice([False, False, True, 0, 1, "true", "false"])
    else:
        entries = [
            draw.choice(_NUMBERS[: draw.choice([9, 99])])
            for _ in range(draw.choice([2] * 6 + [0, 1, 3, 4]))
        ]
        value = draw.choice([tuple, list])(entries)
    if draw.random() < 0.1:
        text, at = str(value), draw.randrange(len(str(value)))
        value = (
            text[:at] + draw.choice(["", *"(),[]L -+.9\n\u00e9"]) + text[at + draw.randint(0, 1) :]
        )
    return value


def _parameters(draw):
    names = [draw.choice(["kernel"] * 4 + ["output_size"]), *draw.sample(NAMES, draw.randint(0, 3))]
    return {name: _value(draw, name) for name in names}


def test_the_parameter_parser(rounds):
    draw, values, outcomes = random.Random(0), sample((1, 4, 5, 6)), Counter()
    x, names_a_cause = (
        mx.nd.array(values),
        re.compile(f"({'|'.join(NAMES)}|data)( is |=| has | of )"),
    )
    for _ in range(rounds):
        params = _parameters(draw)
        try:
            shape = mx.sym.Pooling(mx.sym.var("x"), **params).infer_shape(x=x.shape)[1][0]
            if math.prod(shape) < 10**5:
                y = mx.nd.Pooling(x, **params)
                assert (y[0] if isinstance(y, list) else y).asnumpy().shape == shape
            outcomes["result"] += 1
        except mx.MXNetError as error:
            assert names_a_cause.search(str(error)) and "could not plan" not in str(error), params
            outcomes["error"] += 1
        try:
            PoolingParams.parse(params)
        except mxpool.ops.OperatorError as error:
            assert names_a_cause.search(str(error)), params
    assert min(outcomes["result"], outcomes["error"]) > rounds / 10
    assert_close(mx.nd.Pooling(x, kernel=(2, 2)), Reference(values, {"kernel": (2, 2)}).y)
