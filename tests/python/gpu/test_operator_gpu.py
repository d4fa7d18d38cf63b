"""On a GPU, whatever stock can do goes to stock's code."""

import numpy as np
import pytest
from arrays import LAYOUTS, shape_in
from common import with_seed

import mxpool  # noqa: F401

mx = pytest.importorskip("mxnet")
pytestmark = pytest.mark.skipif(mx.context.num_gpus() == 0, reason="MXNet sees no GPU")


@with_seed()
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pool_type", ["max", "avg", "sum", "lp"])
@pytest.mark.parametrize("global_pool", [False, True])
def test_cpu_and_gpu_agree(layout, pool_type, global_pool):
    rank, shape = len(layout) - 2, shape_in(layout, 2, 5, (7, 8, 9))
    graph = mx.sym.Pooling(
        mx.sym.var("data"),
        (3,) * rank,
        pool_type,
        global_pool,
        stride=(2,) * rank,
        p_value=2,
        layout=layout,
    )
    contexts = [
        {"ctx": ctx, "data": shape, "type_dict": {"data": dtype}}
        for ctx in (mx.cpu(), mx.gpu())
        for dtype in (np.float64, np.float32)
    ]
    mx.test_utils.check_consistency(graph, contexts)
