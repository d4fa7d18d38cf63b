"""`Pooling` on `mx.gpu()`, against the CPU and from one layout to the other."""

import numpy as np
import pytest
from arrays import LAYOUTS, shape_in
from common import with_seed

mx = pytest.importorskip("mxnet")
import mxpool  # noqa: E402, F401

pytestmark = [
    pytest.mark.skipif(mx.context.num_gpus() == 0, reason="MXNet sees no GPU"),
    pytest.mark.parametrize("pool_type", ["max", "avg", "sum", "lp"]),
    pytest.mark.parametrize("window", ["fixed", "full", "global", "adaptive"]),
]


def pooling(data, pool_type, window, layout):
    rank = len(layout) - 2
    fixed = {"kernel": (3,) * rank, "stride": (2,) * rank, "pad": (1,) * rank}
    windows = {
        "fixed": fixed,
        "full": {**fixed, "pooling_convention": "full", "count_include_pad": False},
        "global": {"global_pool": True},
        "adaptive": {"output_size": 3},
    }
    return mx.sym.Pooling(
        data, pool_type=pool_type, p_value=2, layout=layout, name="pool", **windows[window]
    )


def context(ctx, shape, dtype):
    return {"ctx": ctx, "data": shape, "type_dict": {"data": dtype}}


def data_of(shape):
    """Exact in float32, so that every context finds the same maxima."""
    return {"data": np.random.uniform(0.5, 2, shape).astype(np.float32)}


@with_seed()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cpu_and_gpu_agree(layout, pool_type, window):
    shape = shape_in(layout, 2, 8, (7, 8, 10))
    contexts = [
        context(ctx, shape, dtype)
        for ctx in (mx.cpu(), mx.gpu())
        for dtype in (np.float64, np.float32)
    ]
    graph = pooling(mx.sym.var("data"), pool_type, window, layout)
    mx.test_utils.check_consistency(graph, contexts, arg_params=data_of(shape))


@with_seed()
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_layouts_agree(rank, pool_type, window):
    first, last = LAYOUTS[2 * rank - 2 : 2 * rank]
    shape, data = shape_in(first, 2, 8, (7, 8, 10)), mx.sym.var("data")
    to_last = (0, *range(2, rank + 2), 1)
    pooled_last = pooling(data.transpose(to_last), pool_type, window, last)
    graphs = [
        mx.sym.identity(each, name="result")
        for each in (
            pooling(data, pool_type, window, first),
            pooled_last.transpose(np.argsort(to_last).tolist()),
        )
    ]
    contexts = [context(mx.gpu(), shape, np.float32)] * 2
    mx.test_utils.check_consistency(graphs, contexts, arg_params=data_of(shape))
