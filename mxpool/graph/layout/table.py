"""Every operator's rule, by its name in a graph's JSON. One that is not here gets transposes."""

from __future__ import annotations

import re

from ..ir import Node
from . import channel_rules, image_rules, loss_rules, rules, shape_rules, size_rules
from .rules import Rule

_words = str.split

_UNARY = _words("""
    abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh degrees exp expm1 fix floor
    log log10 log1p log2 negative radians reciprocal rint sign sin sinh sqrt square tan tanh trunc
""")
_BINARY = _words("""
    div equal greater greater_equal hypot lesser lesser_equal logical_and logical_or logical_xor
    maximum minimum mod mul not_equal power
""")
_NUMPY_BINARY = _words("add mod multiply power subtract true_divide")

_ELEMENTWISE = [
    *_UNARY,
    *(f"_npi_{name}" for name in ("absolute", *_UNARY)),
    *(f"_{name}" for name in _BINARY),
    *(
        f"_{name}_scalar"
        for name in (*_BINARY, "plus", "minus", "rdiv", "rminus", "rmod", "rpower")
    ),
    *(f"_npi_{name}_scalar" for name in (*_NUMPY_BINARY, "rsubtract", "rtrue_divide")),
    *_words("""
    Activation BlockGrad Cast _contrib_gradientmultiplier _contrib_quadratic
    _contrib_round_ste _contrib_sign_ste _copy _grad_add _np_copy _npx_relu _npx_sigmoid add_n
    amp_cast clip elemwise_add elemwise_div elemwise_mul elemwise_sub erf erfinv gamma gammaln
    hard_sigmoid logical_not make_loss ones_like rcbrt relu round rsqrt sigmoid smooth_l1 softsign
    zeros_like
"""),
]
_BROADCAST = [
    *(f"broadcast_{name}" for name in (*_BINARY, "add", "sub")),
    *(f"_npi_{name}" for name in _NUMPY_BINARY),
]

_TABLE: list[tuple[str | list[str], Rule]] = [
    # Layers
    ("Convolution", channel_rules.ConvolutionRule()),
    ("Deconvolution", channel_rules.ConvolutionRule(transposed=True)),
    (["Pooling", channel_rules.ADAPTIVE], channel_rules.PoolingRule()),
    ("_contrib_MaxUnpool", channel_rules.Windowed(count=2)),
    ("BatchNorm", channel_rules.BatchNormRule()),
    ("LeakyReLU", channel_rules.LeakyReLU()),
    ("FullyConnected", shape_rules.Dense()),
    ("Dropout", rules.Along("axes", ())),
    ("softmax log_softmax softmin", rules.Softmax("axis", -1, count=1)),
    ("LayerNorm", rules.Along("axis", -1, count=1)),
    # Losses
    (loss_rules.REGRESSIONS, loss_rules.Regression()),
    ("MakeLoss", loss_rules.MakeLoss()),
    # Arithmetic
    (_ELEMENTWISE, rules.Elementwise()),
    (_BROADCAST, rules.Broadcast()),
    ("where", rules.SameRank()),
    ("amp_multicast", rules.EachAlone()),
    (rules.REDUCTIONS, rules.Reduce()),
    ("argmax argmin _np_sum _np_max _np_min _np_prod _npi_mean", rules.Reduce(default=None)),
    # Joining and cutting
    ("Concat", rules.Along("dim", 1)),
    ("_npi_concatenate", rules.Along("axis", 0)),
    ("SliceChannel _split_v2", rules.Split("axis", 1)),
    ("slice_axis", rules.SliceAxis("axis", None)),
    ("repeat reverse _np_cumsum", rules.Along("axis", None)),
    ("sort argsort", rules.Along("axis", -1)),
    ("broadcast_axis", rules.Along("axis", ())),
    ("slice", rules.PerAxis(begin=None, end=None, step=None)),
    ("broadcast_to", rules.PerAxis(shape=0)),
    ("slice_like", size_rules.SliceLike("axes", ())),
    ("tile", image_rules.TileRule()),
    ("squeeze", rules.Squeeze("axis", None)),
    # Shapes
    ("transpose _np_transpose", shape_rules.Transpose()),
    ("SwapAxis", shape_rules.SwapAxes()),
    ("Flatten", shape_rules.Flatten()),
    ("Reshape", shape_rules.Reshape()),
    ("reshape_like", shape_rules.ReshapeLike()),
    ("expand_dims", shape_rules.ExpandDims()),
    ("shape_array", size_rules.ShapeArray()),
    ("_zeros _ones _full", shape_rules.Constant()),
    # Stock has these for channels-first data only.
    ("Pad L2Normalization", image_rules.EitherLayout()),
    ("InstanceNorm GroupNorm", image_rules.EitherLayout(channels_first=True)),
    ("LRN", image_rules.LocalResponse(channels_first=True, spatial=2)),
    ("_image_normalize", image_rules.EitherLayout(spatial=2)),
    (
        "ROIPooling _contrib_PSROIPooling _contrib_ROIAlign depth_to_space space_to_depth",
        image_rules.EitherLayout(channels_first=True, spatial=2),
    ),
    (
        "Crop _contrib_BilinearResize2D",
        image_rules.EitherLayout(channels_first=True, spatial=2, count=2),
    ),
    ("UpSampling", image_rules.UpSampling(channels_first=True, spatial=2)),
    ("SoftmaxActivation", image_rules.SoftmaxActivation()),
    ("_contrib_SyncBatchNorm", image_rules.SyncBatchNorm(channels_first=True)),
    ("_image_to_tensor", image_rules.ToTensor()),
    # These get transposes too, but an image goes in and an image comes out.
    (
        """
        BilinearSampler Convolution_v1 SpatialTransformer _contrib_DeformableConvolution
        _contrib_DeformablePSROIPooling _contrib_ModulatedDeformableConvolution _contrib_RROIAlign
        """,
        image_rules.FixedOrder(channels_first=True, spatial=2),
    ),
    ("Correlation", image_rules.FixedOrder(channels_first=True, spatial=2, count=2)),
    (
        "BatchNorm_v1 Pooling_v1 _contrib_BatchNormWithReLU _sg_mkldnn_conv",
        image_rules.FixedOrder(channels_first=True),
    ),
    (
        "SoftmaxOutput _contrib_dequantize _contrib_quantize_v2 _npi_pad broadcast_like",
        image_rules.FixedOrder(),
    ),
    ("Custom", image_rules.Custom()),
]

#: The convolutions and poolings that `layout_report` counts, whether or not they can be rewritten.
LAYERS = re.compile(
    r"\w*(Convolution|Deconvolution)(_v1)?|Pooling(_v1)?"
    r"|_contrib_(AdaptiveAvgPooling2D|quantized_conv|quantized_pooling)"
)

RULES = {
    name: rule
    for names, rule in _TABLE
    for name in (_words(names) if isinstance(names, str) else names)
}


#: On a node that must get its data in the order that it had, whatever its row says.
KEEPS_ORDER = "__keeps_order__"


def rule_for(node: Node) -> Rule:
    if KEEPS_ORDER in node.attrs:
        return image_rules.FixedOrder()
    return RULES.get(node.op) or Rule()
