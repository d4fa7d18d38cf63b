"""The real mxnet-cu112 on stand-in CUDA libraries: a converted model reaches cuDNN."""

import mxnet as mx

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
