"""The operator, through each of MXNet's ways to run one."""

import ctypes
import inspect
import json

import mxnet as mx
import numpy as np
import pytest
from arrays import LAYOUTS, assert_close, sample, shape_in
from common import with_seed
from driving import Layer, check_pooling, ndarray
from hypothesis import given
from mxnet.test_utils import check_numeric_gradient
from nose.tools import assert_raises, raises
from reference import Reference
from strategies import problems, seeded

from mxpool.backends import nvrtc
from mxpool.native.abi import builds

POOLINGS = pytest.mark.parametrize(
    "params",
    [
        {"kernel": (3, 3), "stride": (2, 2), "pool_type": "max", "layout": "NHWC"},
        {"kernel": (3, 2), "pad": (1, 1), "pool_type": "max"},
        {"pool_type": "avg", "output_size": (7, 4), "layout": "NHWC"},
        {"kernel": (2, 2), "pool_type": "lp", "p_value": 2},
    ],
    ids=lambda params: f"{params['pool_type']}-{params.get('layout', 'NCHW')}",
)
SHAPE = (2, 9, 10, 11)


@seeded(600)
@given(problems())
def test_matches_the_reference(problem):
    check_pooling(problem.data(), problem.params, problem.dtype, ("write", "add")[problem.seed % 2])


@POOLINGS
@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize(
    "flags",
    [{}, {"inline_limit": 0}, {"static_alloc": True}, {"static_alloc": True, "static_shape": True}],
    ids=str,
)
def test_hybridized(params, flags, grad_req, backend):
    layer = Layer(lambda F, x: F.Pooling(x * 1, **params) * 1)
    layer.hybridize(**flags)
    for shape in (SHAPE, SHAPE, (1, 40, 50, 60)):
        check_pooling(sample(shape), params, grad_req=grad_req, pool=layer)


@POOLINGS
@pytest.mark.parametrize("grad_req", ["write", "add", "null"])
@pytest.mark.parametrize("is_train", [False, True])
def test_executor_of_a_graph_loaded_from_json(params, grad_req, is_train):
    graph = mx.sym.load_json(mx.sym.Pooling(mx.sym.var("x"), lr_mult=2, **params).tojson())
    reference, dx = Reference(sample(SHAPE), params), mx.nd.ones(SHAPE)
    executor = graph.bind(mx.cpu(), [ndarray(sample(SHAPE))], [dx], grad_req)
    (y,) = executor.forward(is_train)
    assert_close(y, reference.y)
    expected, dy = np.ones(SHAPE), sample(y.shape)
    if grad_req != "null":
        executor.backward(ndarray(dy))
        expected = reference.gradient(dy) + (grad_req == "add")
    assert_close(dx, expected)


def test_a_graph_whose_nodes_have_no_names():
    graph = json.loads(mx.sym.Pooling(mx.sym.var("x"), kernel=(2,)).tojson())
    graph["nodes"][1]["name"] = ""
    executor = mx.sym.load_json(json.dumps(graph)).simple_bind(mx.cpu(), x=(1, 1, 3))
    executor.forward(True, x=mx.nd.array([[[1, 3, 2]]]))
    executor.backward(mx.nd.ones((1, 1, 2)))
    assert executor.grad_dict["x"].asnumpy().tolist() == [[[0, 2, 0]]]


@POOLINGS
def test_module(params):
    module = mx.mod.Module(mx.sym.Pooling(mx.sym.var("data"), **params), label_names=None)
    module.bind([("data", SHAPE)], inputs_need_grad=True)
    module.init_params()
    for shape in (SHAPE, (3, 12, 10, 11)):
        reference = Reference(sample(shape), params)
        module.forward(mx.io.DataBatch([ndarray(sample(shape))]))
        module.backward([ndarray(reference.y)])
        assert_close(module.get_outputs()[0], reference.y)
        assert_close(module.get_input_grads()[0], reference.gradient(reference.y))


@POOLINGS
def test_npx(params):
    def pool(x):
        y = mx.npx.pooling(x.as_np_ndarray(), **params)
        assert type(y) is mx.np.ndarray
        return y.as_nd_ndarray()

    mx.util.use_np(check_pooling)(sample(SHAPE), params, pool=pool)


@POOLINGS
@pytest.mark.parametrize("flags", [{}, {"static_alloc": True, "static_shape": True}], ids=str)
def test_inside_foreach(params, flags):
    def each_image(F, x):
        def body(image, states):
            return F.Pooling(image.expand_dims(0), **params).squeeze(axis=0), states

        return F.contrib.foreach(body, x, [])[0]

    layer = Layer(each_image)
    layer.hybridize(**flags)
    assert_close(layer(ndarray(sample(SHAPE))), Reference(sample(SHAPE), params).y)


@POOLINGS
def test_inputs_that_are_not_ready_yet(params):
    def pool(x):
        slow = mx.nd.dot(mx.nd.ones((300, 300)), mx.nd.ones((300, 300))).sum() * 0
        return mx.nd.Pooling(mx.nd.broadcast_add(x, slow), **params)

    check_pooling(sample(SHAPE), params, pool=pool)


@pytest.mark.parametrize("pool_type", ["max", "avg"])
def test_out_may_be_the_input_or_a_view(pool_type):
    params = {"kernel": (3, 3), "pad": (1, 1), "pool_type": pool_type}
    expected, x = Reference(sample(SHAPE), params).y, ndarray(sample(SHAPE))
    whole = mx.nd.zeros((4, *SHAPE[1:]))
    mx.nd.Pooling(x, out=whole[1:3], **params)
    assert_close(whole, np.pad(expected, [(1, 1), (0, 0), (0, 0), (0, 0)]))
    assert mx.nd.Pooling(x, out=x, **params) is x
    assert_close(x, expected)


def test_sparse_input_is_made_dense():
    x = sample(SHAPE)
    x[0] = 0
    y = mx.nd.Pooling(ndarray(x).tostype("row_sparse"), kernel=(2, 2))
    assert_close(y, Reference(x, {"kernel": (2, 2)}).y)


def test_shared_memory_input():
    x = ndarray(sample(SHAPE)).as_in_context(mx.Context("cpu_shared"))
    assert_close(mx.nd.Pooling(x, kernel=(2, 2)), Reference(sample(SHAPE), {"kernel": (2, 2)}).y)


@pytest.mark.parametrize("size", [(), 3, (3,), (2, 5)])
def test_adaptive_avg_pooling_2d(size, backend):
    params = {"pool_type": "avg", "output_size": tuple(np.broadcast_to(size or 1, 2))}
    pool = mx.nd.contrib.AdaptiveAvgPooling2D
    check_pooling(sample(SHAPE), params, pool=lambda x: pool(x, output_size=size))


@with_seed()
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "params", [{"pool_type": "max"}, {"pool_type": "lp", "p_value": 3}], ids=str
)
def test_numeric_gradient(layout, params):
    shape = shape_in(layout, 1, 2, (3, 4, 5))
    graph = mx.sym.Pooling(mx.sym.var("x"), output_size=2, layout=layout, **params)
    x = 1 + np.random.permutation(np.prod(shape)).reshape(shape) / 50
    check_numeric_gradient(graph, [x], numeric_eps=1e-4, rtol=1e-5, atol=1e-7, dtype=np.float64)


def test_partial_shapes_and_types():
    x = mx.sym.var("x")
    fixed, adaptive = mx.sym.Pooling(x, kernel=(2, 2)), mx.sym.Pooling(x, output_size=(3, None))
    assert fixed.infer_shape_partial(x=(0, 3, 0, 8))[1] == [(0, 3, 0, 7)]
    assert adaptive.infer_shape_partial(x=(0, 3, 0, 0))[1] == [(0, 3, 3, 0)]
    assert fixed.infer_shape_partial()[1] == [()]
    both = mx.sym.Pooling(x, kernel=(2, 2), return_indices=True, name="p")
    assert both.list_outputs() == ["p_output", "p_indices"]
    assert both.infer_type(x="float16")[1] == [np.float16, np.int32]


def test_help_shows_the_new_parameters():
    for function in (
        mx.nd.Pooling,
        mx.sym.Pooling,
        mx.npx.pooling,
        mx.sym.npx.pooling,
        mx.nd.op.Pooling,
    ):
        for name in ("output_size", "dilate", "pad_end", "divisor", "return_indices"):
            assert name in inspect.signature(function).parameters
            assert f"\n{name} : " in function.__doc__


def test_positional_arguments_keep_their_order():
    x = ndarray(sample(SHAPE))
    y = mx.nd.Pooling(x, (2, 2), "avg", False, False, "full", (2, 2))
    params = {"kernel": (2, 2), "stride": (2, 2), "pool_type": "avg", "pooling_convention": "full"}
    assert_close(y, Reference(sample(SHAPE), params).y)


@raises(TypeError)
def test_the_legacy_function_still_refuses_numpy_arrays():
    mx.nd.Pooling(mx.np.ones(SHAPE), kernel=(2, 2))


def test_unsupported_dtypes_are_refused_at_the_call():
    assert_raises(mx.MXNetError, mx.nd.Pooling, mx.nd.ones(SHAPE, dtype="int64"), kernel=(2, 2))
    with pytest.raises(mx.MXNetError, match="int8 data takes only max and avg"):
        mx.nd.Pooling(mx.nd.ones(SHAPE, dtype="int8"), kernel=(2, 2), pool_type="sum")


def test_training_keeps_one_byte_per_output_and_neither_x_nor_y():
    graph = mx.sym.Pooling(mx.sym.var("x") * 1, kernel=(15, 17), name="p") * 1
    executor, seen = graph.simple_bind(mx.cpu(), x=(1, 2, 20, 20)), {}

    def note(name, handle):
        seen[name.decode()] = mx.nd.NDArray(ctypes.cast(handle, ctypes.c_void_p), writable=False)

    executor.set_monitor_callback(note, monitor_all=True)
    executor.forward(True)
    executor.backward(executor.outputs)
    inputs = [array for name, array in seen.items() if name.startswith("p_backward_input")]
    for_stock = [np.float32] * 2 if builds.has_cuda() and nvrtc.obstacle() else []
    assert [array.dtype for array in inputs] == [np.float32, *for_stock, np.uint8]
    assert inputs[0].shape == inputs[-1].shape == (1, 2, 6, 4)
