"""Convolution and Deconvolution on channels-last data."""

import itertools
import json

import mxnet as mx
import numpy as np
import pytest
from arrays import assert_close, sample
from convolving import FIRST_WEIGHTS, HAS_BFLOAT16, check_convolution
from driving import ndarray
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet.gluon import nn
from processes import NARROWER_VECTORS, python, script

import mxpool  # noqa: F401

OPERATORS = ("Convolution", "Deconvolution")
DTYPES = ("float32", *["bfloat16"] * HAS_BFLOAT16)


@st.composite
def layers(draw):
    op, rank = draw(st.sampled_from(OPERATORS)), draw(st.integers(1, 3))

    def per_axis(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * rank))

    params = {"kernel": per_axis(1, 3), "stride": per_axis(1, 3), "dilate": per_axis(1, 2)}
    params |= {"pad": per_axis(0, 3), "no_bias": draw(st.booleans())}
    groups = params["num_group"] = draw(st.sampled_from([1, 1, 2, 3, 16, 19]))
    widths = st.sampled_from([1, 2] if groups > 3 else [1, 3, 16, 17])
    params["num_filter"] = groups * draw(widths)
    if draw(st.booleans()):
        params["weight_layout"] = FIRST_WEIGHTS[rank]
    if op == "Deconvolution":
        params["adj"] = tuple(draw(st.integers(0, step - 1)) for step in params["stride"])
    lengths = []
    for k, s, d, p in zip(*map(params.get, ("kernel", "stride", "dilate", "pad")), strict=True):
        excess = d * (k - 1) + 1 - 2 * p
        least = max(1, excess if op == "Convolution" else 1 - (excess - 1) // s)
        lengths.append(least + draw(st.integers(0, 12 // rank)))
    return op, (draw(st.integers(1, 2)), *lengths, groups * draw(widths)), params


@settings(max_examples=100, deadline=None, derandomize=True)
@given(layers(), st.sampled_from(DTYPES))
def test_any_layer(layer, dtype):
    check_convolution(*layer, dtype)


@pytest.mark.parametrize(
    "shape, filters, pad",
    [
        ((1, 12, 12, 64), 64, (1, 1)),  # whole tiles, one chunk of channels
        ((2, 27, 30, 48), 80, (0, 2)),  # ragged tiles, half a block of filters, several tasks
        ((1, 15, 14, 144), 160, (1, 0)),  # several chunks, and several tasks of the weights
        ((2, 17, 16, 96), 84, (1, 1)),  # a partial vector of filters
        ((9, 7, 7, 80), 48, (3, 1)),  # more padding than the gradient's windows reach
    ],
)
@pytest.mark.parametrize("weights", [{}, {"weight_layout": "OIHW"}])
def test_3x3_layers_by_either_method(shape, filters, pad, weights, backend):
    params = {"kernel": (3, 3), "pad": pad, "num_filter": filters, **weights}
    check_convolution("Convolution", shape, params)


@pytest.mark.parametrize(
    ("shape", "more"),
    [
        ((2, 23, 30, 64), {"dilate": (2, 2), "pad": (2, 2)}),
        ((3, 25, 22, 64), {"dilate": (3, 3), "pad": (0, 4)}),  # some tiles have no output
        ((2, 19, 20, 96), {"num_group": 2, "pad": (1, 1), "weight_layout": "OIHW"}),
    ],
)
def test_dilated_and_grouped_3x3_layers(shape, more):
    check_convolution("Convolution", shape, {"kernel": (3, 3), "num_filter": 96, **more})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("groups", "size"), [(72, 1), (3, 1), (13, 4), (7, 8), (5, 2)])
def test_groups_that_share_a_vector(groups, size, dtype):
    params = {"kernel": (5, 3), "stride": (1, 2), "pad": (2, 1), "num_group": groups}
    params["num_filter"] = groups * size
    check_convolution("Convolution", (2, 9, 31, groups * size), params, dtype)


@pytest.mark.parametrize(
    ("op", "window"),
    [
        ("Convolution", {"kernel": (3, 3), "pad": (1, 1)}),
        ("Convolution", {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}),
        ("Convolution", {"kernel": (2, 3), "dilate": (3, 2), "pad": (2, 5)}),
        ("Deconvolution", {"kernel": (1, 2), "stride": (2, 3), "adj": (1, 2)}),
    ],
)
def test_depthwise_rows_of_any_length(op, window):
    for width in (*range(1, 18), 31, 45):
        check_convolution(op, (2, 9, width, 20), {"num_filter": 20, "num_group": 20, **window})


@pytest.mark.parametrize("shape", [(3, 70, 71, 40), (1, 3, 3, 300)])
def test_depthwise_tasks_of_rows_and_of_channels(shape):
    params = {"kernel": (3, 3), "pad": (1, 1), "num_filter": shape[-1], "num_group": shape[-1]}
    check_convolution("Convolution", shape, params)


@pytest.mark.parametrize("tiles", [2, 4, 5, 8, 9, 10, 14, 17, 22, 26])
def test_each_register_block_of_tiles(tiles):
    params = {"kernel": (3, 3), "num_filter": 96, "weight_layout": "OIHW"}
    check_convolution("Deconvolution", (1, 2, 4 * tiles - 2, 112), params)
    check_convolution("Convolution", (1, 4, 4 * tiles, 112), {**params, "pad": (1, 1)})


@pytest.mark.parametrize(
    ("op", "shape", "more"),
    [
        ("Deconvolution", (2, 15, 12, 80), {"weight_layout": "OIHW"}),
        ("Deconvolution", (1, 8, 16, 256), {"num_filter": 256}),  # few tiles
        ("Deconvolution", (3, 12, 12, 160), {"num_group": 2, "num_filter": 140}),
        ("Deconvolution", (2, 15, 12, 80), {"adj": (1, 0)}),  # which is no doubling
        ("Convolution", (2, 30, 32, 96), {}),  # whose data's gradient is one
    ],
)
def test_deconvolutions_that_double_in_register_blocks(op, shape, more):
    window = {"kernel": (4, 4), "stride": (2, 2), "pad": (1, 1)}
    check_convolution(op, shape, {**window, "num_filter": 96, **more})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((3, 33, 31, 10), {"kernel": (1, 1), "num_filter": 54}),  # chunks and parts of positions
        ((1, 3, 3, 530), {"kernel": (1, 1), "num_filter": 540}),  # shares, written in place
        ((2, 1, 9, 20), {"kernel": (3, 2), "pad": (1, 0), "num_filter": 18}),  # a tap with no terms
        ((2, 29, 30, 2), {"kernel": (5, 7), "stride": (2, 2), "pad": (2, 3), "num_filter": 22}),
    ],
)
def test_tasks_of_the_weights_gradient(shape, params, dtype):
    check_convolution("Convolution", shape, params, dtype)
    check_convolution("Convolution", shape, {**params, "weight_layout": "OIHW"}, dtype)


@pytest.mark.parametrize("shape", [(1, 70, 70, 6), (1, 3, 3, 600)])
def test_tasks_of_positions_and_of_filters(shape):
    params = {"kernel": (2, 3), "stride": (2, 1), "pad": (1, 1), "num_filter": 200}
    check_convolution("Convolution", shape, params)


@pytest.mark.parametrize("isa", NARROWER_VECTORS)
def test_narrower_vectors(isa):
    chosen = "(share_a_vector or tasks_of or register_block) and not bfloat16"
    settings = NARROWER_VECTORS[isa]
    assert "28 passed" in python("-m", "pytest", "-q", __file__, "-k", chosen, **settings)


@pytest.mark.parametrize("stride", [(1, 1), (2, 3), (4, 2)])
@pytest.mark.parametrize("no_bias", [False, True])
def test_deep_1x1_layers(stride, no_bias):
    params = {"kernel": (1, 1), "stride": stride, "num_filter": 70, "no_bias": no_bias}
    check_convolution("Convolution", (2, 6, 9, 33), params)


def test_strided_1x1_layers_with_few_channels_on_avx2():
    source = """
        import mxpool
        from convolving import check_convolution
        for few in (1, 3, 4):
            params = {"kernel": (1, 1), "stride": (2, 2)}
            check_convolution("Convolution", (3, 16, 14, few), params | {"num_filter": 24})
            params |= {"num_filter": few, "adj": (1, 1)}
            check_convolution("Deconvolution", (3, 8, 7, 24), params)
    """
    script(source, DNNL_MAX_CPU_ISA="AVX2")


def test_the_backend_chooses_between_tiles_and_exact_sums(backend):
    x, weight = mx.nd.ones((1, 14, 14, 64)), mx.nd.ones((64, 3, 3, 64))
    y = mx.nd.Convolution(x, weight, kernel=(3, 3), num_filter=64, no_bias=True, layout="NHWC")
    assert (y.asnumpy() == 576).all() == (backend == "onednn")


@pytest.mark.parametrize("op", OPERATORS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_grad_req(op, dtype):
    for requests in itertools.product(("write", "add", "null"), repeat=3):
        if set(requests) != {"null"}:
            check_convolution(
                op, (2, 5, 4, 3), {"kernel": (3, 2), "num_filter": 6}, dtype, requests
            )


@pytest.mark.parametrize("op", OPERATORS)
@pytest.mark.parametrize("weights", [{}, {"weight_layout": "OIHW"}])
def test_dimensions_that_coincide(op, weights):
    check_convolution(op, (3,) * 4, {"kernel": (3, 3), "pad": (1, 1), "num_filter": 3, **weights})


def test_target_shape_decides_the_padding():
    x, weight = ndarray(sample((1, 2, 4, 5))), ndarray(sample((2, 3, 3, 3)))
    params = {"kernel": (3, 3), "stride": (2, 2), "num_filter": 3}
    last = {"layout": "NHWC", "weight_layout": "OIHW", "target_shape": (8, 9)}
    y = mx.nd.Deconvolution(x.transpose((0, 2, 3, 1)), weight, **params, **last)
    assert_close(
        y.transpose((0, 3, 1, 2)), mx.nd.Deconvolution(x, weight, pad=(1, 1), adj=(1, 0), **params)
    )


@pytest.mark.parametrize("block", [nn.Conv2D, nn.Conv2DTranspose, nn.Conv3D, nn.Conv3DTranspose])
@pytest.mark.parametrize("flags", [None, {}, {"static_alloc": True, "static_shape": True}])
def test_gluon_blocks_match_their_channels_first_twins(block, flags):
    rank = 2 if "2D" in block.__name__ else 3
    first = block(6, 3, strides=2, groups=2, activation="relu", in_channels=4)
    last = block(6, 3, strides=2, groups=2, activation="relu", layout=f"N{'DHW'[-rank:]}C")
    x = sample((2, 4, 5, 6, 7)[: rank + 2])
    results = []
    for net, data in ((first, x), (last, np.moveaxis(x, 1, -1))):
        net.initialize()
        net(data := ndarray(data))  # infers the weight's shape
        if net is last:
            net.weight.set_data(mx.nd.moveaxis(first.weight.data(), 1, -1))
        if flags is not None:
            net.hybridize(**flags)
        data.attach_grad()
        with mx.autograd.record():
            y = net(data)
        y.backward(y)
        results.append([y, data.grad, net.weight.grad()])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, mx.nd.moveaxis(expected, 1, -1))


ONE_BY_ONE = {"kernel": (1, 1), "num_filter": 4, "no_bias": True, "layout": "NHWC"}


def product(x, weight):
    return x.asnumpy() @ weight.asnumpy().reshape(4, 4).T


@pytest.mark.parametrize("flags", [{}, {"static_alloc": True, "static_shape": True}])
def test_packed_weights_follow_training_and_loading(flags, tmp_path):
    net = nn.Conv2D(4, 1, use_bias=False, layout="NHWC", in_channels=4)
    net.initialize()
    net.hybridize(**flags)
    net.save_parameters(saved := str(tmp_path / "net.params"))
    trainer, x = mx.gluon.Trainer(net.collect_params(), "sgd"), ndarray(sample((1, 3, 3, 4)))

    def train():
        with mx.autograd.record():
            y = net(x)
        y.backward()
        trainer.step(1)

    def assign():
        net.weight.data()[1:3] = np.full((2, 1, 1, 4), 7)

    seen = [net(x).asnumpy()]
    for change in (train, train, lambda: net.load_parameters(saved), assign):
        change()
        seen.append(net(x).asnumpy())
        assert not np.allclose(seen[-1], seen[-2])
        assert_close(seen[-1], product(x, net.weight.data()))


def test_packed_weights_follow_writes_that_the_engine_does_not_count():
    x, values = ndarray(sample((1, 3, 3, 4))), sample((4, 1, 1, 4)).astype(np.float32)
    weight = ndarray(values)
    before = mx.nd.Convolution(x, weight, **ONE_BY_ONE).asnumpy()
    with mx.engine.bulk(16):
        results = [mx.nd.Convolution(x, weight.__imul__(2), **ONE_BY_ONE) for _ in range(2)]
    assert_close(mx.nd.stack(*results), [2 * before, 4 * before])

    alias = values[:]  # from_numpy makes its own argument read-only
    shared = mx.nd.from_numpy(values, zero_copy=True)
    assert_close(mx.nd.Convolution(x, shared, **ONE_BY_ONE), before)
    alias *= 3
    assert_close(mx.nd.Convolution(x, shared, **ONE_BY_ONE), 3 * before)


@pytest.mark.parametrize("engine", ["ThreadedEnginePerDevice", "NaiveEngine"])
def test_weights_that_a_graph_computes_share_memory_but_not_a_packed_form(engine):
    source = f"""
        import mxnet as mx, mxpool
        y, weight = mx.sym.var("x"), mx.sym.var("w")
        for factor in (1, 2, 3, 4):
            y = mx.sym.Convolution(y, weight * factor, **{ONE_BY_ONE})
        arrays = {{"x": mx.nd.ones((1, 1, 1, 4)), "w": mx.nd.eye(4).reshape(4, 1, 1, 4)}}
        print(y.bind(mx.cpu(), arrays).forward()[0].asnumpy().mean())
    """
    assert float(script(source, MXNET_ENGINE_TYPE=engine)) == 24


def test_slices_of_one_array_are_different_weights():
    x, both = ndarray(sample((1, 3, 3, 4))), ndarray(sample((2, 4, 1, 1, 4), seed=1))
    for index in (0, 1, 0):
        assert_close(mx.nd.Convolution(x, both[index], **ONE_BY_ONE), product(x, both[index]))
    weight = both[1].copy()
    for filters in (3, 4):  # which oneDNN pads to the same size
        y = mx.nd.Convolution(x, weight[:filters], **ONE_BY_ONE | {"num_filter": filters})
        assert_close(y, product(x, weight)[..., :filters])


def test_packed_weights_go_when_their_weights_do():
    source = """
        import mxnet as mx, mxpool, resource
        x, peaks = mx.nd.ones((1, 1, 1, 2048)), []
        params = dict(kernel=(1, 1), num_filter=2048, no_bias=True, layout="NHWC")
        for _ in range(24):
            weight = mx.nd.ones((2048, 1, 1, 2048))  # 16 MB
            mx.nd.Convolution(x, weight, **params)
            mx.nd.waitall()
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        print((peaks[-1] - peaks[3]) // 1024)
    """
    assert int(script(source)) < 100


def test_threads_and_forked_children_share_a_layer():
    source = """
        import multiprocessing, threading, mxnet as mx, mxpool
        weight, seen = mx.nd.ones((64, 3, 3, 64)), []
        params = dict(kernel=(3, 3), num_filter=64, no_bias=True, layout="NHWC")

        def convolve(side):
            x = mx.nd.ones((1, side, side, 64))
            y = mx.nd.Convolution(x, weight, **params)
            return round(float(y.asnumpy().mean()))

        sides = [3, 4, 18, 30] * 2
        seen += map(convolve, sides)
        threads = [threading.Thread(target=lambda: seen.extend(map(convolve, sides))) for _ in "ab"]
        [each.start() for each in threads], [each.join() for each in threads]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            seen += pool.map(convolve, sides)
        print(len(seen), set(seen))
    """
    assert script(source, MXNET_CPU_WORKER_NTHREADS=3).strip() == "32 {576}"


def test_numpy_mode():
    x, weight = ndarray(sample((1, 3, 3, 4))), ndarray(sample((4, 1, 1, 4), seed=1))
    with mx.np_shape():
        y = mx.npx.convolution(x.as_np_ndarray(), weight.as_np_ndarray(), **ONE_BY_ONE)
    assert isinstance(y, mx.np.ndarray)
    assert_close(y, product(x, weight))


def test_a_sparse_weight_is_made_dense():
    x, weight = ndarray(sample((1, 3, 3, 4))), ndarray(sample((4, 1, 1, 4), seed=1))
    y = mx.nd.Convolution(x, weight.tostype("row_sparse"), **ONE_BY_ONE)
    assert_close(y, product(x, weight))


def test_arrays_in_onednn_formats_and_out_in_place():
    identity = mx.nd.eye(16).reshape(16, 16, 1, 1)
    plain = ndarray(sample((1, 16, 5, 4)))
    blocked = mx.nd.Convolution(plain, identity, kernel=(1, 1), num_filter=16, no_bias=True)
    weight = ndarray(sample((4, 1, 1, 4), seed=1))
    mx.nd.Convolution(blocked, weight, out=blocked, **ONE_BY_ONE)
    assert_close(blocked, product(plain, weight))


def test_no_channels_are_refused():
    with mx.np_shape(), pytest.raises(mx.MXNetError, match="must have some channels"):
        mx.nd.Convolution(mx.nd.ones((2, 3, 3, 0)), mx.nd.ones((4, 1, 1, 0)), **ONE_BY_ONE)


def test_an_empty_batch_has_zero_gradients():
    with mx.np_shape():
        x, weight = mx.nd.zeros((0, 3, 3, 4)), mx.nd.ones((4, 1, 1, 4))
        mx.autograd.mark_variables([weight], [mx.nd.ones_like(weight)])
        with mx.autograd.record():
            y = mx.nd.Convolution(x, weight, **ONE_BY_ONE)
        y.backward()
        assert y.shape == (0, 3, 3, 4)
        assert not weight.grad.asnumpy().any()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"layout": "NWC"}, "layout is NWC, but must be NHWC"),
        ({"weight_layout": "HWIO"}, "weight_layout is 'HWIO', but must be one of"),
        (
            {"weight_layout": "OIHW"},
            r"weight has shape \(4, 1, 1, 4\), but must have \(4, 4, 1, 1\)",
        ),
        ({"stride": (0, 1)}, "stride is .* each at least 1"),
        ({"pad": (1,)}, "pad is .* must have 2 entries"),
        ({"num_group": 3}, "num_filter is 4, but must be a multiple of num_group=3"),
        ({"num_group": 3, "num_filter": 3}, "num_group is 3, but must divide the 4 channels"),
        ({"kernel": (4, 1)}, "kernel is .* leaves no output"),
        ({"strides": (1, 1)}, "strides is not a parameter"),
        ({"dtype": "float64"}, "float64, but on the CPU .* float32 or bfloat16"),
    ],
)
def test_errors_name_their_cause(change, message):
    params = ONE_BY_ONE | change
    dtype = params.pop("dtype", "float32")
    x, weight = (mx.nd.ones(shape, dtype=dtype) for shape in ((1, 3, 3, 4), (4, 1, 1, 4)))
    with pytest.raises(mx.MXNetError, match=message):
        mx.nd.Convolution(x, weight, **params)


def test_saved_graphs_keep_stocks_names_and_stock_refuses_what_it_cannot_run():
    plain = mx.sym.Convolution(mx.sym.var("x"), **ONE_BY_ONE)
    new = mx.sym.Convolution(mx.sym.var("x"), weight_layout="OIHW", **ONE_BY_ONE)
    assert json.loads(plain.tojson())["nodes"][-1]["op"] == "Convolution"
    assert mx.sym.load_json(new.tojson()).infer_shape(x=(1, 5, 6, 7))[0][1] == (4, 7, 1, 1)
    source = """
        import sys, mxnet as mx, pytest
        early = mx.sym.load_json(sys.argv[1])
        with pytest.raises(mx.MXNetError, match="weight_layout"):
            mx.sym.load_json(sys.argv[2])
        import mxpool
        with pytest.raises(RuntimeError, match="built before `import mxpool`"):
            early.simple_bind(mx.cpu(), x=(4, 4, 4, 4))
    """
    script(source, plain.tojson(), new.tojson(), MXPOOL_FUSION=0)
