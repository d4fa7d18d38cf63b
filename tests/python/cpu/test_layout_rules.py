"""Each operator's layout rule, between two convolutions, against the graph that it came from."""

import mxnet as mx
import numpy as np
import pytest
from models import assert_near, assert_same_symbol, first, last, noise, operators, values_for
from mxnet import sym as F

import mxpool
from mxpool.graph.context import Context
from mxpool.graph.ir import Graph
from mxpool.graph.layout import rules, table
from mxpool.graph.pipeline import fit

#: Unequal lengths show a wrong shape. Equal ones show wrong values that would still fit.
SHAPES = {"unequal": (2, 3, 6, 8, 10), "equal": (4, 4, 4, 4, 4)}


def conv(x, rank=2, name=None, size=3, **params):
    return F.Convolution(
        x, kernel=(size,) * rank, pad=(size // 2,) * rank, num_filter=4, name=name, **params
    )


def parameter(*shape):
    return F.var("some_weight", shape=shape)


def gate(x, rank):
    pooled = F.FullyConnected(F.Pooling(x, global_pool=True, pool_type="avg"), num_hidden=4)
    return F.broadcast_mul(x, F.sigmoid(pooled).reshape((0, -1) + (1,) * rank))


@mx.operator.register("running_total")
class RunningTotal(mx.operator.CustomOpProp):
    class Operator(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.assign(out_data[0], req[0], in_data[0].asnumpy().cumsum(-1))

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], out_grad[0].asnumpy()[..., ::-1].cumsum(-1)[..., ::-1])

    def create_operator(self, ctx, shapes, dtypes):
        return self.Operator()


#: Functions of a feature map with 4 channels, and its spatial rank, that need no transpose.
FLOWS = {
    "grouped": lambda x, r: conv(x, r, num_group=2, stride=(2,) * r, no_bias=True),
    "max pooling": lambda x, r: F.Pooling(x, kernel=(2,) * r, stride=(2,) * r),
    "global pooling": lambda x, r: F.Pooling(x, global_pool=True, pool_type="avg"),
    "adaptive pooling": lambda x, r: F.Pooling(x, output_size=3, pool_type="avg"),
    "unpooling": lambda x, r: mxpool.max_unpool(
        *F.Pooling(x, kernel=(2,) * r, stride=(2,) * r, return_indices=True),
        kernel=(2,) * r,
        stride=(2,) * r,
    ),
    "batch norm": lambda x, r: F.relu(F.BatchNorm(x, fix_gamma=False)),
    "layer norm": lambda x, r: F.LayerNorm(x, axis=1),
    "layer statistics": lambda x, r: F.broadcast_mul(
        (y := F.LayerNorm(x, axis=1, output_mean_var=True))[0], F.BlockGrad(y[2])
    ),
    "sort": lambda x, r: F.sort(x, axis=2) + F.argsort(x) / 9,
    "leaky": lambda x, r: F.LeakyReLU(F.LeakyReLU(x, slope=0.1), act_type="elu"),
    "prelu": lambda x, r: F.LeakyReLU(x, act_type="prelu"),
    "shared prelu": lambda x, r: F.LeakyReLU(x, parameter(1), act_type="prelu"),
    "softmax": lambda x, r: F.softmax(x, axis=1) + F.log_softmax(x),
    "arithmetic": lambda x, r: F.add_n(x * F.tanh(x), 2 / (F.abs(x) + 1), F.clip(x, 0, 1)),
    "where": lambda x, r: F.where(x > 0, x, F.sin(x)),
    "gate": gate,
    "scale": lambda x, r: F.broadcast_mul(parameter(1, 4, *(1,) * r), x),
    "scale of lower rank": lambda x, r: F.broadcast_add(x, parameter(4, *(1,) * r)),
    "constant": lambda x, r: F.broadcast_add(x, F.ones((1,))),
    "multicast": lambda x, r: F.add_n(*F.amp_multicast(x, F.relu(x), num_outputs=2)),
    "concat": lambda x, r: F.concat(x, F.concat(x, x * 2).slice_axis(1, 2, 6), dim=-1),
    "split": lambda x, r: F.concat(*list(F.split(x, 2))[::-1], dim=2),
    "split at": lambda x, r: F.split_v2(x, (1,), axis=2)[1],
    "slice": lambda x, r: F.slice(x, begin=(None, 1, 1), end=(None, 3, None)),
    "strided slice": lambda x, r: F.slice(x, (0, 0, None), (2, 4, None), (1, 2, -1)),
    "slice like": lambda x, r: F.slice_like(x, F.slice_axis(x, 2, 0, 3), axes=(2,)),
    "repeat": lambda x, r: F.flip(F.repeat(x, 2, axis=-1), axis=(1, 2)),
    "dropout": lambda x, r: F.Dropout(x, p=0, axes=(2,)),
    "channel mean": lambda x, r: F.broadcast_sub(x, F.mean(x, axis=1, keepdims=True)),
    "excluding": lambda x, r: F.broadcast_sub(x, F.max(x, axis=1, exclude=True, keepdims=True)),
    "total": lambda x, r: F.broadcast_sub(x, F.mean(x, keepdims=True)),
    "norm": lambda x, r: F.broadcast_div(x, F.norm(x, axis=1, keepdims=True)),
    "broadcast to": lambda x, r: F.sum(x, 1, keepdims=True).broadcast_to((0, 3) + (0,) * r),
    "broadcast axis": lambda x, r: F.sum(x, 2, keepdims=True).broadcast_axes(2, 3),
    "tile": lambda x, r: F.tile(F.tile(x, (1, 2, *(1,) * r)), (2,)),
    "whole mean": lambda x, r: F.broadcast_div(x, F.mean(F.abs(x))),
    "softmax activation": lambda x, r: F.SoftmaxActivation(x, mode="channel"),
    "sync batch norm": lambda x, r: F.contrib.SyncBatchNorm(x, fix_gamma=False, key=f"layer{r}"),
    "instance norm": lambda x, r: F.InstanceNorm(x),
    "group norm": lambda x, r: F.GroupNorm(x, num_groups=2),
    "L2": lambda x, r: F.L2Normalization(F.L2Normalization(x, mode="channel")) * 9,
    "there and back": lambda x, r: F.relu(x.swapaxes(1, 2)).swapaxes(2, 1),
}


def split_attention(x):
    splits = x.expand_dims(1).reshape((0, 2, 2, 0, 0))
    scores = conv(F.contrib.AdaptiveAvgPooling2D(splits.sum(1), output_size=1), size=1)
    weights = F.softmax(scores.reshape((0, 1, 2, -1)).swapaxes(1, 2), axis=1)
    return F.broadcast_mul(weights.reshape((0, 2, -1, 1, 1)), splits).sum(1)


def anchored(x):
    anchors = F.slice_like(parameter(1, 1, 9, 9, 2), x * 0, axes=(2, 3))
    return F.broadcast_add(x, F.sum(anchors * anchors))


def box():
    return F.BlockGrad(F.arange(5).reshape((1, 5)))


def pad(mode, *widths):
    return lambda x: F.pad(x, mode, (0, 0, 0, 0, *widths))


#: Functions of an NCHW feature map that need no transpose but their own, and how many that is.
PLANAR = {
    **{f"{mode} pad": (pad(mode, 1, 2, 0, 3), 0) for mode in ("constant", "edge", "reflect")},
    "even pad": (pad("constant", 1, 1, 2, 2), 0),
    "crop": (lambda x: F.Crop(x * 1, F.Pooling(x, kernel=(2, 3)), center_crop=True), 0),
    "depth to space": (lambda x: F.depth_to_space(x, 2), 0),
    "space to depth": (lambda x: F.space_to_depth(x, 2), 0),
    "split attention": (split_attention, 0),
    "groups": (lambda x: x.reshape((0, -4, 2, -1, -2)).softmax(axis=1).reshape((0, -3, -2)), 0),
    "nearest": (lambda x: F.UpSampling(x, x * 2, scale=2, sample_type="nearest"), 0),
    "bilinear": (
        lambda x: F.UpSampling(
            x, parameter(4, 1, 4, 4), scale=2, sample_type="bilinear", num_filter=4
        ),
        0,
    ),
    "resize": (lambda x: F.contrib.BilinearResize2D(x, height=5, width=7), 0),
    "resize like": (
        lambda x: F.contrib.BilinearResize2D(F.Pooling(x, kernel=(3, 2)), x, mode="like"),
        0,
    ),
    "region maximum": (lambda x: F.ROIPooling(x, box(), (2, 3), 1), 0),
    "region align": (lambda x: F.contrib.ROIAlign(x, box(), (2, 3), 0.75), 0),
    "position-sensitive": (lambda x: F.contrib.PSROIPooling(x, box(), 1, 1, 2), 0),
    "LRN": (lambda x: F.LRN(x, nsize=3, alpha=0.1), 0),
    "colours": (lambda x: F.image.normalize(x.slice_axis(1, 0, 3), (1, 2, 3), (2, 1, 4)), 0),
    "anchors": (anchored, 0),
    "channel shuffle": (
        lambda x: x.reshape((0, -4, 2, -1, -2)).swapaxes(1, 2).reshape((0, -3, -2)),
        1,
    ),
    "pixel shuffle": (mx.gluon.contrib.nn.PixelShuffle2D(2), 1),
}
#: Functions of an NCHW feature map that get a transpose on each side.
WRAPPED = {
    "Pooling_v1": lambda x: F.Pooling_v1(x, kernel=(3, 3), pad=(1, 1)),
    "BatchNorm_v1": F.BatchNorm_v1,
    "GroupNorm": lambda x: F.GroupNorm(x, output_mean_var=True)[0],
    "tile": lambda x: F.tile(x, (2, 2)),
    "Custom": lambda x: F.Custom(x, op_type="running_total"),
    "BatchNorm": lambda x: F.BatchNorm(x, axis=2),
    "FullyConnected": lambda x: F.FullyConnected(x, num_hidden=5, flatten=False),
    "Reshape": lambda x: x.reshape((0, 2, -1, 0)).reshape((0, 4, -1, 0)),
}
#: Functions of an NCHW feature map, and whether their result is an image.
ENDINGS = {
    "dense": (lambda x: F.FullyConnected(x, num_hidden=3), False),
    "flatten": (F.flatten, False),
    "spatial mean": (lambda x: F.mean(x, axis=(2, 3)), False),
    "channel sum": (lambda x: F.sum(x, axis=1), False),
    "row sum": (lambda x: F.sum(x, axis=2), True),
    "batch sum": (lambda x: F.sum(x, axis=0), False),
    "sum": (F.sum, False),
    "argmax": (lambda x: F.broadcast_add(F.argmax(x, axis=1), F.sum(x)), False),
    "flat argmax": (lambda x: F.argmax(x) + F.sum(x), False),
    "squeeze": (lambda x: F.max(x, axis=(2, 3), keepdims=True).squeeze((2, 3)), False),
    "squeezing split": (lambda x: F.split(x, 4, squeeze_axis=True)[2], False),
    "own transpose": (lambda x: x.transpose((0, 2, 3, 1)), False),
    "reversed": (F.transpose, False),
    "rows and columns swapped": (lambda x: x.swapaxes(2, 3), True),
    "sorted": (lambda x: x.reshape((0, 0, -1)).sort(axis=2), False),
    "scrambled": (lambda x: x.reshape((0, -1, 0)), False),
    "sorted flat": (
        lambda x: F.BlockGrad(F.sort(x, axis="None")) * F.sum(x).broadcast_like(x.reshape(-1)),
        False,
    ),
    "masked softmax": (
        lambda x: F.softmax(
            x, ((x > 0).sum(axis=2) + 1).clip(0, 4).astype("int32"), axis=2, use_length=True
        ),
        True,
    ),
    "pixel shuffle": (mx.gluon.contrib.nn.PixelShuffle2D(2), True),
    "unknown rank": (lambda x: F.broadcast_mul(x, F.take(x, F.zeros(1))), True),
}


@pytest.fixture(params=SHAPES)
def shape(request):
    return SHAPES[request.param]


def check_both_ways(original, shape, spatial=None):
    """The channels-last form, once it and its own channels-first form have been checked."""
    converted = mxpool.to_channels_last(original)
    assert_same_symbol(original, converted, {"data": shape}, spatial=spatial)
    back = mxpool.to_channels_first(converted, output_layout=_as_first(spatial))
    assert_same_symbol(original, back, {"data": shape}, move=lambda x: x)
    assert "weight_layout" not in back.tojson()
    return converted, back


def _as_first(spatial):
    return "unchanged" if spatial == [False] else "channels_first"


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("case", FLOWS)
def test_layout_flows(case, rank, shape):
    original = conv(FLOWS[case](conv(F.var("data"), rank), rank), rank)
    converted, back = check_both_ways(original, shape[: rank + 2])
    assert "transpose" not in operators(converted) + operators(back)


@pytest.mark.parametrize("case", PLANAR)
def test_layout_flows_through_planes(case, shape):
    function, own = PLANAR[case]
    original = conv(function(conv(F.var("data"))))
    converted, back = check_both_ways(original, shape[:4])
    reasons = [each.reason for each in mxpool.layout_report(converted).transposes]
    assert reasons == ["the model itself transposes it"] * own
    assert "NHWC" not in back.tojson() and len(mxpool.layout_report(back).transposes) == own


def test_stock_exports_a_pixel_shuffle_that_was_converted_back():
    """Its ONNX converter knows these very codes."""
    original = PLANAR["pixel shuffle"][0](conv(F.var("data")))
    back = mxpool.to_channels_first(mxpool.to_channels_last(original))
    codes = [[n.attrs.get("shape") for n in Graph.of(s).nodes] for s in (original, back)]
    assert codes[0] == codes[1]


def test_predictions_for_each_position_need_no_transpose(shape):
    original = conv(F.var("data")).reshape((0, 4, -1)).transpose((0, 2, 1)).reshape((0, -1, 2, 2))
    converted, back = check_both_ways(original, shape[:4], [False])
    assert "transpose" not in operators(converted) and operators(back) == operators(original)


def test_decoded_images_need_no_transpose():
    original = conv(
        F.image.normalize(F.image.to_tensor(F.var("data", shape=(2, 5, 7, 3))), 0.5, 0.25)
    )
    with pytest.warns(UserWarning, match="no layer takes 'data' as an image"):
        converted = mxpool.to_channels_last(original)
    with pytest.warns(UserWarning, match="no layer takes 'data' as an image"):
        back = mxpool.to_channels_first(converted)
    arrays = {name: mx.nd.array(x) for name, x in values_for(original).items()}
    arrays["data"] = (arrays["data"].abs() * 60).astype("uint8")
    (expected,) = original.eval(**arrays)
    assert_near(converted.eval(**arrays)[0], last(expected.asnumpy()))
    assert_near(back.eval(**arrays)[0], expected)
    assert "transpose" not in operators(converted)


#: Of a large NCHW feature map, and the operator that does not run.
SUBSTITUTED = {
    "even pad": (PLANAR["even pad"][0], "Pad"),
    "split attention": (split_attention, "sum"),
    "spatial mean": (lambda x: F.broadcast_mul(x, x.mean((2, 3)).reshape((0, 0, 1, 1))), "mean"),
    "repeat": (lambda x: x.repeat(2, axis=-1).repeat(2, axis=-2), "repeat"),
    "slice like": (lambda x: F.slice_like(x, F.Pooling(x, kernel=(3, 2)), (2, 3)), "slice_like"),
    "row mean": (lambda x: x.mean(-2, keepdims=True), "mean"),
    "split": (lambda x: F.concat(*list(F.split(x, 2))[::-1]), "SliceChannel"),
}


@pytest.mark.parametrize("case", SUBSTITUTED)
def test_slow_nodes_are_replaced_when_a_graph_is_compiled(case):
    function, slow = SUBSTITUTED[case]
    converted, _ = check_both_ways(conv(function(conv(F.var("data")))), (2, 3, 40, 33))
    fitted = fit(Graph.of(converted), Context(False, {"data": (2, 40, 33, 3)}, {"data": "float32"}))
    assert slow in operators(converted) and slow not in operators(fitted)


@pytest.mark.parametrize("case", ["reflect pad", "crop", "depth to space", "LRN", "colours"])
def test_a_gpu_runs_stocks_operator_between_transposes(case):
    original = PLANAR[case][0](F.Pooling(F.var("data"), kernel=(1, 1)))
    converted = Graph.of(mxpool.to_channels_last(original))
    fitted = fit(converted, Context(True, {"data": (2, 6, 8, 4)}, {"data": "float32"}))
    assert all(node.op == "Pooling" for node in fitted.nodes if node.operator)
    assert_same_symbol(original, fitted.symbol(), {"data": (2, 4, 6, 8)})


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_deconvolution(rank):
    graph = F.Deconvolution(
        F.var("data"), F.var("weight"), kernel=(2,) * rank, stride=(2,) * rank, num_filter=5
    )
    x, w = noise((2, 3, 3, 4, 5)[: rank + 2]), noise((3, 5) + (2,) * rank)
    expected = sum(np.kron(x[:, [c]], w[[c]]) for c in range(3))  # each value stamps the kernel
    converted = mxpool.to_channels_last(graph)
    (y,) = converted.eval(data=mx.nd.array(last(x)), weight=mx.nd.array(w))
    assert_near(first(y.asnumpy()), expected)
    assert operators(converted) == ["Deconvolution"]


@pytest.mark.parametrize("case", WRAPPED)
def test_any_other_operator_gets_transposes(case, shape):
    original = conv(WRAPPED[case](conv(F.var("data"), name="before")), name="after")
    converted, back = check_both_ways(original, shape[:4])
    into, out_of = mxpool.layout_report(converted).transposes
    assert (into.source, into.readers) == ("before", (case,)) and case in into.reason
    assert out_of.reason == "Convolution 'after' runs in NHWC"
    assert operators(back) == operators(original)


_KEEP_AXES = {name: WRAPPED[name] for name in WRAPPED if name != "Reshape"} | {
    name: PLANAR[name][0] for name in ("reflect pad", "depth to space", "nearest", "resize", "LRN")
}


@pytest.mark.parametrize("case", _KEEP_AXES)
def test_an_image_is_known_through_them(case):
    original = _KEEP_AXES[case](conv(_KEEP_AXES[case](F.var("data"))))
    check_both_ways(original, (4, 4, 4, 4))


def test_transposes_between_two_of_them_cancel():
    x = F.relu(WRAPPED["Pooling_v1"](conv(F.var("data"))))
    converted, _ = check_both_ways(conv(F.BatchNorm_v1(x)), (2, 3, 5, 7))
    assert operators(converted).count("transpose") == 2


def test_one_transpose_serves_every_reader():
    x = conv(F.var("data"))
    converted, _ = check_both_ways(WRAPPED["Pooling_v1"](x) + F.BatchNorm_v1(x), (2, 3, 5, 7))
    assert operators(converted).count("transpose") == 2


@pytest.mark.parametrize("case", ENDINGS)
def test_endings(case, shape):
    ending, is_image = ENDINGS[case]
    original = ending(conv(F.var("data")))
    converted, _ = check_both_ways(original, shape[:4], [is_image])
    assert converted.list_outputs() == original.list_outputs()


def test_a_single_pixel_needs_no_transpose_before_dense():
    pooled = F.contrib.AdaptiveAvgPooling2D(conv(F.var("data")), output_size=1)
    original = F.FullyConnected(F.relu(conv(pooled, size=1)), num_hidden=3)
    converted, back = check_both_ways(original, (2, 3, 5, 7))
    assert operators(converted) == ["Convolution", "Pooling", *operators(original)[2:]]
    assert operators(back) == operators(original)


def test_a_channels_first_map_is_pooled_to_a_pixel_where_it_lies():
    pooled = F.Pooling(WRAPPED["Pooling_v1"](conv(F.var("data"))), global_pool=True)
    converted, _ = check_both_ways(conv(pooled, size=1), (2, 3, 5, 7))
    assert operators(converted).count("transpose") == 1


def test_dropout_shares_its_mask_along_the_same_axes():
    x = F.Dropout(F.Pooling(F.var("data"), kernel=(1, 1)), p=0.5, axes=(2, 3), mode="always")
    (y,) = mxpool.to_channels_last(x).eval(data=mx.nd.ones((8, 8, 8, 8)))
    y = y.asnumpy()
    assert (y == y[:, :1, :1]).all() and set(np.unique(y[0:4, 0, 0])) == {0, 2}


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    rng = np.random.default_rng(seed)
    keeping = (
        "batch norm",
        "prelu",
        "softmax",
        "where",
        "gate",
        "channel mean",
        "norm",
        "instance norm",
    )
    steps = [
        *(lambda x, name=name: FLOWS[name](x, 2) for name in keeping),
        *(WRAPPED[name] for name in ("BatchNorm_v1", "Reshape", "BatchNorm")),
        PLANAR["LRN"][0],
        *[lambda x: x.transpose(rng.permutation(4).tolist()), lambda x: conv(x) / 6] * 3,
        lambda x: x + tensors[rng.integers(len(tensors))],
        lambda x: F.broadcast_mul(x, F.mean(tensors[-1], axis=int(rng.integers(4)))),
        lambda x: F.concat(x, tensors[0], dim=(a := int(rng.integers(4)))).slice_axis(a, 2, 6),
        lambda x: F.Pooling(x, kernel=(3, 3), pad=(1, 1), pool_type="avg", layout="NHWC"),
    ]
    tensors = [conv(F.var("data")) / 6]
    for _ in range(10):
        tensors.append(steps[rng.integers(len(steps))](tensors[-rng.integers(1, 3) % len(tensors)]))
    original = F.Group(tensors[-2:])
    for convert, move in ((mxpool.to_channels_last, last), (mxpool.to_channels_first, np.array)):
        converted = convert(original, output_layout="unchanged")
        assert_same_symbol(
            original, converted, {"data": (4, 4, 4, 4)}, spatial=[False, False], move=move
        )


def test_the_table_names_real_operators():
    assert not table.RULES.keys() - set(mx.operator.get_all_registered_operators())


def test_one_rule_makes_an_operator_layout_aware(monkeypatch):
    original = conv(F.cumsum(conv(F.var("data")), axis=2))
    monkeypatch.delitem(table.RULES, "_np_cumsum")
    assert operators(mxpool.to_channels_last(original)).count("transpose") == 2
    monkeypatch.setitem(table.RULES, "_np_cumsum", rules.Along("axis", None))
    converted, _ = check_both_ways(original, (2, 3, 5, 7))
    assert "transpose" not in operators(converted)
