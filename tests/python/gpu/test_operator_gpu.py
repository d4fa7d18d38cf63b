"""On a GPU, whatever stock can do goes to stock's code, and the rest is refused."""

import mxnet as mx
import numpy as np
import pytest
from arrays import LAYOUTS, shape_in
from common import with_seed
from mxnet.test_utils import check_consistency

import mxpool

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
    check_consistency(graph, contexts)


def test_new_features_are_refused_at_the_call():
    x = mx.nd.ones((1, 2, 8, 8), mx.gpu())
    with pytest.raises(mx.MXNetError, match=r"output_size=\(3,\) works on the CPU only"):
        mx.nd.Pooling(x, output_size=3)
    with pytest.raises(mx.MXNetError, match="max_unpool works on the CPU only"):
        mxpool.max_unpool(x, x.astype("int32"), 16)
