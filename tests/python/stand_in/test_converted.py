"""A real CUDA wheel on stand-in CUDA libraries: a converted model reaches cuDNN."""

import mxnet as mx
import pytest
from mxnet import sym as F

import mxpool

SHAPE = (2, 3, 5, 4)


def test_one_block_serves_the_cpu_and_a_gpu():
    net = mxpool.to_channels_last(mx.gluon.nn.Conv2D(6, 1, use_bias=False, in_channels=4))
    net.initialize(mx.init.One(), ctx=[mx.cpu(), mx.gpu()])
    net.hybridize()
    for _ in range(2):
        assert (net(mx.nd.full(SHAPE, 3)).asnumpy() == 12).all()
        y = net(mx.nd.full(SHAPE, 3).as_in_context(mx.gpu()))
        # The stand-in's convolution copies the first element of its data.
        assert y.shape == (2, 3, 5, 6) and y.asnumpy().flat[0] == 3


def test_an_executor_on_a_gpu_has_stocks_operators():
    graph = mx.sym.relu(mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=6))
    executor = mxpool.to_channels_last(graph).simple_bind(mx.gpu(), data=SHAPE)
    assert executor.arg_arrays[1].shape == (6, 4, 1, 1)
    assert "Op:transpose" in executor.debug_str() and "_contrib_" not in executor.debug_str()


def layer(op, rank, **params):
    return lambda x, layout: getattr(F, op)(
        x, kernel=(3,) * rank, num_filter=6, layout=layout, no_bias=False, **params
    )


def norm(**params):
    return lambda x, layout: F.Group(
        list(F.BatchNorm(x, axis=-1 if layout.endswith("C") else 1, **params))
    )


#: What MXNet's cuDNN code, or cuDNN, refuses channels-last, and the shape and dtype of the data.
REFUSED = {
    "1-D": (layer("Convolution", 1), (2, 5, 4), "float32"),
    "3-D": (layer("Convolution", 3), (2, 5, 6, 7, 4), "float32"),
    "3-D deconvolution": (layer("Deconvolution", 3), (2, 5, 6, 7, 4), "float32"),
    "target shape": (
        layer("Deconvolution", 2, stride=(2, 2), target_shape=(6, 8)),
        (2, 3, 4, 8),
        "float32",
    ),
    "grouped deconvolution": (layer("Deconvolution", 2, num_group=2), SHAPE, "float32"),
    "float64": (layer("Convolution", 2), SHAPE, "float64"),
    "many positions": (norm(), (6, 112, 112, 2), "float32"),
    "statistics": (norm(output_mean_var=True), (6, 112, 112, 2), "float32"),
}


@pytest.mark.parametrize("route", ["bind", "CachedOp"])
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("case", REFUSED)
def test_what_cudnn_refuses_reaches_it_channels_first(case, by_hand, route):
    build, shape, dtype = REFUSED[case]
    spatial = "DHW"[2 - len(shape) :]
    data = F.var("data", shape=(0,) * len(shape))
    if by_hand:
        graph = build(data, f"N{spatial}C")
    else:
        graph = mxpool.to_channels_last(build(data, f"NC{spatial}"))
    executor = graph.simple_bind(mx.gpu(), type_dict={"data": dtype}, data=shape)
    if route == "bind":
        executor.forward(is_train=True)
        executor.backward(executor.outputs)
        outputs = executor.forward()
    else:
        arrays = executor.arg_dict | executor.aux_dict
        outputs = mx.nd.CachedOp(graph)(*map(arrays.get, graph.list_inputs()))
        outputs = outputs if isinstance(outputs, list) else [outputs]
    mx.nd.waitall()
    assert [each.asnumpy().shape for each in outputs] == graph.infer_shape(data=shape)[1]


def test_the_stand_in_refuses_a_long_batch():
    x, ones = mx.nd.empty((65536, 2), mx.gpu()), mx.nd.empty(2, mx.gpu())
    with pytest.raises(mx.MXNetError, match="CUDNN_STATUS_NOT_SUPPORTED"):
        mx.nd.BatchNorm(x, *(ones.copy() for _ in range(4))).wait_to_read()
