import inspect

import mxnet as mx
import numpy as np
import pytest
from arrays import LAYOUTS, assert_close, sample, shape_in
from driving import check_pooling, ndarray
from reference import Reference

from mxpool.gluon import nn

SPATIAL = (7, 8, 9)
#: The block's arguments, and the same pooling as the operator has it. Sizes are for one axis.
BLOCKS = [
    ("MaxPool", {}, {"kernel": 2, "stride": 2}),
    ("MaxPool", {"pool_size": 3, "strides": 1, "dilation": 2}, {"kernel": 3, "dilate": 2}),
    ("MaxPool", {"return_indices": True}, {"kernel": 2, "stride": 2, "return_indices": True}),
    (
        "MaxPool",
        {"pool_size": 3, "strides": 2, "padding": "same"},
        {"kernel": 3, "stride": 2, "pooling_convention": "same_upper"},
    ),
    (
        "AvgPool",
        {"pool_size": 3, "padding": 1, "ceil_mode": True, "count_include_pad": False},
        {
            "kernel": 3,
            "stride": 3,
            "pad": 1,
            "pooling_convention": "full",
            "count_include_pad": False,
        },
    ),
    ("AvgPool", {"divisor": 3}, {"kernel": 2, "stride": 2, "divisor": 3}),
    ("LpPool", {"p": 4}, {"kernel": 2, "stride": 2, "p_value": 4}),
    ("GlobalMaxPool", {}, {"global_pool": True}),
    ("GlobalAvgPool", {}, {"global_pool": True}),
    ("AdaptiveMaxPool", {"output_size": 3}, {"output_size": 3}),
    ("AdaptiveAvgPool", {"output_size": 5}, {"output_size": 5}),
]


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(params=BLOCKS, ids=lambda block: f"{block[0]}{block[1]}")
def block_and_params(request, layout):
    (name, arguments, params), rank = request.param, len(layout) - 2
    per_axis = ("kernel", "stride", "pad", "dilate")
    params = {k: (v,) * rank if k in per_axis else v for k, v in params.items()}
    params.update(layout=layout, pool_type=name[-7:-4].lower())
    return getattr(nn, f"{name}{rank}D")(layout=layout, **arguments), params


def test_imperative_hybridized_and_exported(block_and_params, layout, tmp_path):
    block, params = block_and_params
    x = sample(shape_in(layout, 2, 3, SPATIAL))
    assert isinstance(block, nn._Pooling)
    assert repr(block).startswith(type(block).__name__) and f"layout={layout}" in repr(block)
    check_pooling(x, params, pool=block)
    block.hybridize()
    check_pooling(x, params, pool=block)
    block.export(str(tmp_path / "block"))
    check_pooling(
        x, params, pool=mx.gluon.SymbolBlock.imports(str(tmp_path / "block-symbol.json"), "data")
    )


@pytest.mark.parametrize("hybridized", [False, True])
def test_numpy_mode(block_and_params, layout, hybridized):
    block, params = block_and_params
    block.hybridize(hybridized)

    def pool(x):
        outputs = block(x.as_np_ndarray())
        outputs = outputs if "return_indices" in params else [outputs]
        assert all(type(each) is mx.np.ndarray for each in outputs)
        return [each.as_nd_ndarray() for each in outputs]

    mx.npx.set_np()
    try:
        check_pooling(sample(shape_in(layout, 2, 3, SPATIAL)), params, pool=pool)
    finally:
        mx.npx.reset_np()


@pytest.mark.parametrize("name", [name for name in nn.__all__ if hasattr(mx.gluon.nn, name)])
def test_signatures_and_graphs_are_stocks(name):
    ours, stock = getattr(nn, name), getattr(mx.gluon.nn, name)

    def arguments(block):
        return [(each.name, each.default) for each in inspect.signature(block).parameters.values()]

    assert arguments(ours) == arguments(stock)
    x = mx.sym.var("x")
    assert ours(prefix="p_")(x).tojson() == stock(prefix="p_")(x).tojson()


def test_stock_blocks_are_taken_over():
    params = {"kernel": (3, 3), "stride": (2, 2), "pool_type": "avg", "pooling_convention": "full"}
    check_pooling(sample((1, 2, 6, 6)), params, pool=mx.gluon.nn.AvgPool2D(3, 2, ceil_mode=True))


def test_padding_per_side_and_none_in_output_size():
    x = sample((1, 2, 6, 7))
    params = {"kernel": (3, 3), "pad": (0, 2), "pad_end": (1, 2)}
    assert_close(nn.MaxPool2D(3, 1, padding=((0, 1), 2))(ndarray(x)), Reference(x, params).y)
    assert nn.AvgPool1D(3, 1, padding=[(0, 2)])(ndarray(x[0])).shape == (2, 6, 7)
    assert nn.AdaptiveAvgPool2D((None, np.int64(2)))(ndarray(x)).shape == (1, 2, 6, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layout": "NWC"}, "layout is 'NWC', but must be NCHW or NHWC"),
        ({"pool_size": (2, 2, 2)}, "pool_size is"),
        ({"padding": "causal"}, "padding is 'causal'"),
        ({"padding": ((1, 1, 1), 0)}, "only two sides"),
        ({"strides": 0}, "stride is"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        nn.MaxPool2D(**arguments)
