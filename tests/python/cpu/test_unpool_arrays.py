import numpy as np
import pytest
from arrays import assert_close, sample, shape_in, stored

from mxpool import ops


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("NCW", "float32"), ("NHWC", "float16"), ("NCHW", "float64"), ("NDHWC", "bfloat16")],
)
def test_the_last_of_equal_indices_wins(layout, dtype):
    size = (3, 4, 9)[-(len(layout) - 2) :]
    x = sample(shape_in(layout, 2, 11, (2, 5, 40)))
    indices = np.random.default_rng(0).integers(-1, np.prod(size), x.shape, np.int32)
    y, pull_back = ops.max_unpool_vjp(stored(x, dtype), indices, output_size=size, layout=layout)
    dy = sample(y.shape, seed=1)

    def planes(array):
        return (np.moveaxis(array, -1, 1) if layout.endswith("C") else array).reshape(22, -1)

    expected = np.zeros((22, np.prod(size) + 1))  # index -1 lands on the spare end
    for where, values in zip(planes(indices).T, planes(x).T, strict=True):
        expected[np.arange(22), where] = values
    assert_close(planes(y), expected[:, :-1], dtype)
    gathered = np.take_along_axis(planes(dy), planes(indices), -1) * (planes(indices) >= 0)
    assert_close(planes(pull_back(stored(dy, dtype))), gathered, dtype)


@pytest.mark.parametrize("index", [4, -2, 2**31 - 1])
def test_an_index_outside_the_plane_is_an_error(index):
    x, indices = np.ones((1, 2, 2), np.float32), np.array([[[0, 1], [2, index]]], np.int32)
    with pytest.raises(RuntimeError, match="indices has an entry"):
        ops.max_unpool(x, indices, output_size=4)
    indices[0, 1, 1] = -1
    assert ops.max_unpool(x, indices, output_size=4).tolist() == [[[1, 1, 0, 0], [0, 0, 1, 0]]]
