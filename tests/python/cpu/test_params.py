import mxnet as mx
import numpy as np
import pytest

from mxpool.ops import OperatorError
from mxpool.ops.pooling.params import PoolingParams


@pytest.mark.parametrize(
    "kernel",
    [
        (3, 3),
        [3, 3],
        "(3, 3)",
        "[3,3]",
        "(3L, 3L)",
        " ( 3 , 3 , ) ",
        np.array([3, 3]),
        (np.int8(3), 3),
    ],
    ids=repr,
)
def test_spellings_of_a_tuple(kernel):
    assert PoolingParams.parse({"kernel": kernel}).kernel == (3, 3)
    assert mx.nd.Pooling(mx.nd.ones((1, 1, 4, 5)), kernel=kernel).shape == (1, 1, 2, 3)


@pytest.mark.parametrize("word", [True, 1, "1", "true", "True", np.True_], ids=repr)
def test_spellings_of_true(word):
    assert PoolingParams.parse({"global_pool": word}).global_pool


def test_none_is_the_default():
    nones = dict.fromkeys(
        ["stride", "pad", "layout", "count_include_pad", "p_value", "output_size"]
    )
    assert PoolingParams.parse({"kernel": 2, **nones}) == PoolingParams.parse({"kernel": "2"})


def test_entries_beyond_the_kernel_are_ignored():
    params = PoolingParams.parse({"kernel": (2,), "stride": (2, 9, 9), "pad": (1, 9)})
    assert (params.stride, params.pad) == ((2,), (1,))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"kernel": (2.5, 2)}, "kernel is .*2.5.* integer"),
        ({"kernel": (2, 2, 2, 2)}, "kernel is .* 1, 2 or 3 entries"),
        ({"kernel": (2, 2), "kernal": 1}, "kernal is not a parameter"),
        ({"kernel": (2, 2), "pool_type": "mean"}, "pool_type is 'mean', but must be one of max"),
        ({"kernel": (2, 2), "layout": "CHWN"}, "layout is 'CHWN'"),
        ({"kernel": (2, 2), "global_pool": "maybe"}, "global_pool is 'maybe'"),
        ({"kernel": (2, 2), "stride": (2**31, 1)}, "stride is .* at most 2147483647"),
        ({"kernel": (2, 2), "dilate": (0, 1)}, "dilate is .* at least 1"),
        ({"kernel": (2, 2), "dilate": (9, 1)}, "spans 10 does not fit an axis of length 8"),
        ({"kernel": (2, 2), "pad_end": (-1, 1)}, "pad_end is .* at least 0"),
        ({"kernel": (2, 2), "pad_end": (2**27, 0)}, "pad_end is .* may add at most"),
        (
            {"kernel": (2, 2), "pad": (1, 1), "pooling_convention": "same_upper"},
            "pad is .* must be 0",
        ),
        ({"kernel": (2, 2), "divisor": 2}, "divisor is 2, but only pool_type='avg'"),
        ({"kernel": (2, 2), "divisor": 0, "pool_type": "avg"}, "divisor is 0"),
        ({"kernel": (2, 2), "return_indices": True, "pool_type": "avg"}, "return_indices is True"),
        ({"output_size": 2, "kernel": (2, 2)}, "kernel is .* together with output_size"),
        ({"output_size": 2, "global_pool": True}, "global_pool is True, .* with output_size"),
        ({"output_size": (2, 0)}, "output_size is .* positive"),
        ({"output_size": (2, 2, 2)}, "output_size is .* one per spatial axis"),
        ({"output_size": 10**9}, "output_size is .* may add at most"),
        ({"output_size": 10**5}, "may hold at most 2147483647 elements"),
    ],
)
def test_errors_name_the_parameter(params, message):
    with pytest.raises(OperatorError, match=message):
        PoolingParams.parse(params).output_shape((1, 1, 8, 8))
    with pytest.raises(mx.MXNetError, match=message):
        mx.nd.Pooling(mx.nd.ones((1, 1, 8, 8)), **params)
