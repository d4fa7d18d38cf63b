"""Region pooling and resizing as Gluon blocks, and with ONNX, AMP and quantization."""

import logging
import tempfile
from pathlib import Path

import mxnet as mx
import numpy as np
import onnx
import onnxruntime
import pytest
from arrays import assert_close, numbers, sample
from driving import Layer
from map_cases import KINDS, MODES, case, function, in_layout, run
from mxnet.contrib import amp
from mxnet.contrib.quantization import quantize_net
from processes import ROOT

import mxpool
from mxpool.gluon import nn

EACH_LAYOUT = pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
X, ROIS = sample((2, 8, 9, 10)), np.array([[1, 2, 1, 15, 13], [0, 0, 4, 9.5, 30]])
#: A block's arguments, its second input, and the call that it makes.
BLOCKS = {
    "ROIPooling": ((3, 0.5), ROIS, lambda F, *x: F.ROIPooling(*x, (3, 3), 0.5)),
    "ROIAlign": (
        ((2, 1), 0.5, 2, True, True),
        ROIS,
        lambda F, *x: F.contrib.ROIAlign(*x, (2, 1), 0.5, 2, True, True),
    ),
    "PSROIPooling": ((3, 0.5, 2, 2), ROIS, lambda F, *x: F.contrib.PSROIPooling(*x, 0.5, 2, 3, 2)),
    "BilinearResize2D size": (
        ((4, 7),),
        None,
        lambda F, x: F.contrib.BilinearResize2D(x, None, 4, 7),
    ),
    "BilinearResize2D scale": (
        (None, 1.5, "odd_scale", False),
        None,
        lambda F, x: F.contrib.BilinearResize2D(x, None, 1, 1, 1.5, 1.5, "odd_scale", False),
    ),
    "BilinearResize2D like": (
        (None, None, "like"),
        X[..., :4],
        lambda F, *x: F.contrib.BilinearResize2D(*x, mode="like"),
    ),
    "UpSampling2D sum": (
        (2, "nearest", "sum"),
        X[..., :5],
        lambda F, *x: F.UpSampling(*x, scale=2, sample_type="nearest", multi_input_mode="sum"),
    ),
}


@EACH_LAYOUT
@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("is_numpy", [False, True])
def test_a_block_is_its_operator(name, layout, is_numpy):
    arguments, other, call = BLOCKS[name]
    inputs = [X] if other is None else [X, other]
    expected = in_layout(call(mx.nd, *map(mx.nd.array, inputs)).asnumpy(), layout)
    array = mx.np.array if is_numpy else mx.nd.array
    inputs = [array(np.float32(in_layout(x, layout) if x.ndim == 4 else x)) for x in inputs]
    with mx.np_shape(is_numpy), mx.util.np_array(is_numpy):
        block = getattr(nn, name.split()[0])(*arguments, layout=layout)
        for hybridized in (False, True):
            block.hybridize(hybridized)
            y = block(*inputs)
            assert type(y) is type(inputs[0])
            assert_close(y, expected)
    assert ("layout" in block._cached_graph[1].tojson()) == (layout == "NHWC")


@EACH_LAYOUT
def test_bilinear_upsampling_starts_as_interpolation_and_learns(layout):
    block = nn.UpSampling2D(2, "bilinear", channels=8, layout=layout)
    block.initialize()
    block.hybridize()
    with mx.autograd.record():
        y = block(mx.nd.array(in_layout(X, layout)))
    y.backward()
    expected = mxpool.ops.bilinear_resize(X, height=18, width=20, align_corners=False)
    inside = y[:, 1:-1, 1:-1] if layout == "NHWC" else y[:, :, 1:-1, 1:-1]
    assert_close(inside, in_layout(expected[..., 1:-1, 1:-1], layout))
    assert_close(block.weight.grad()[:, 0, 1, 1], X.sum((0, 2, 3)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.ROIAlign((1, 2, 3), 1), "pooled_size is"),
        (lambda: nn.ROIPooling(2, 1, layout="NCW"), "layout is"),
        (lambda: nn.BilinearResize2D(), "takes size or scale"),
        (lambda: nn.BilinearResize2D(4, 2), "takes size or scale"),
        (lambda: nn.BilinearResize2D(4, mode="like"), "takes no size or scale"),
        (lambda: nn.UpSampling2D(2, "bilinear"), "channels is None"),
    ],
)
def test_a_bad_block_is_refused_when_it_is_made(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def through_onnx(given, layout, **options):
    inputs = {f"x{n}": np.float32(x) for n, x in enumerate(given.arranged(given.inputs, layout))}
    graph = function(mx.sym, given.op)(*map(mx.sym.var, inputs), **given.params, layout=layout)
    shapes, settings = [x.shape for x in inputs.values()], onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    with tempfile.NamedTemporaryFile() as file:
        mx.onnx.export_model(graph, {}, shapes, ["float32"] * len(shapes), file.name, **options)
        return onnxruntime.InferenceSession(file.name, settings).run(None, inputs)[0]


@EACH_LAYOUT
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "PSROIPooling"])
def test_onnx_export(kind, layout):
    for seed in range(len(MODES)):
        given = case(kind, seed)
        if kind == "ROIAlign":
            given.inputs[1][0, 0] = -1
        actual = through_onnx(given, layout, dynamic=(seed % 2 > 0) == (layout == "NHWC"))
        assert_close(actual, run(given, layout=layout).output)


def test_onnx_has_no_position_sensitive_pooling():
    with pytest.raises(NotImplementedError, match=r"PSROIPooling node .* has no operator"):
        through_onnx(case("PSROIPooling", 0), "NCHW")


ONNX_CASES = {
    "roialign_aligned_false": {"aligned": False},
    "roialign_aligned_true": {"aligned": True},
    "resize_downsample_sizes_linear_pytorch_half_pixel": {"align_corners": False},
    "resize_upsample_scales_linear": {"align_corners": False},
    "resize_upsample_scales_linear_align_corners": {"align_corners": True},
    "resize_upsample_scales_nearest": None,
}


@pytest.mark.parametrize(("name", "params"), ONNX_CASES.items())
def test_onnxs_own_cases(name, params):
    folder = Path(onnx.__file__).parent / f"backend/test/data/node/test_{name}/test_data_set_0"
    files = sorted(folder.iterdir())
    x, *others, expected = (onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files)
    if "roialign" in name:
        window = {"pooled_size": expected.shape[2:], "spatial_scale": 1, "sample_ratio": 2}
        y = mxpool.ops.roi_align(x, np.c_[others[1], others[0]], **window, **params)
    elif params:
        y = mxpool.ops.bilinear_resize(
            x, height=expected.shape[2], width=expected.shape[3], **params
        )
    else:  # the second input takes the size that the first one's scale gives
        y = mxpool.ops.upsample(expected, x, scale=1, sample_type="nearest")[:, 1:]
    np.testing.assert_allclose(y, expected, atol=1e-4)  # its RoiAlign values have four decimals


def _boxes(F):
    return F.arange(0, 5).reshape((1, 5)) * 2


LAYERS = {
    "ROIPooling": lambda F, x: F.ROIPooling(x, _boxes(F), (2, 2), 1),
    "ROIAlign": lambda F, x: F.contrib.ROIAlign(x, _boxes(F), (2, 2), 1),
    "PSROIPooling": lambda F, x: F.contrib.PSROIPooling(x, _boxes(F), 1, 4, 2),
    "BilinearResize2D": lambda F, x: F.contrib.BilinearResize2D(x, height=5, width=13),
    "UpSampling": lambda F, x: F.UpSampling(x, scale=2, sample_type="nearest"),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("tool", ["quantize", "amp"])
def test_lower_precision_around_the_operator(name, tool):
    if tool == "amp" and "avx512" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("stock needs AVX-512 for a bfloat16 convolution")
    mx.random.seed(0)
    net, conv = mx.gluon.nn.HybridSequential(), mx.gluon.nn.Conv2D
    net.add(conv(16, 3, padding=1, activation="relu"), Layer(LAYERS[name]), conv(8, 1))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    expected = numbers(net(x := mx.nd.random.uniform(shape=(2, 3, 12, 12))))
    if tool == "amp":
        lower = amp.convert_hybrid_block(net, target_dtype="bfloat16", ctx=mx.cpu())
    else:
        data = mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(x, x), 2)
        lower = quantize_net(net, calib_data=data, calib_mode="naive", logger=logging.getLogger())
    assert 0 < np.abs(numbers(lower(x)) - expected).max() <= 0.05 * np.abs(expected).max()


def test_the_manuals_example():
    page = (ROOT / "docs/regions.md").read_text()
    exec(page.split("```python\n")[1].split("```")[0], {})
