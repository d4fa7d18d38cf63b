"""Every row of the layout table, on data that is stored in another order than it was.

A row that runs in any order must give what it gave. A new one is tried on as many images as it
takes, with no attributes, unless `ATTRIBUTES` has some.
"""

import ctypes

import mxnet as mx
import numpy as np
import pytest
from models import last, noise
from mxnet import sym as F

import mxpool
from mxpool.graph.layout import channel_rules, image_rules, shape_rules, table

#: These always get the order that they had, or have tests of their own with parameters.
_ELSEWHERE = (
    image_rules.FixedOrder,
    image_rules.ToTensor,
    channel_rules.Windowed,
    shape_rules.Constant,
)
ROWS = [name for name, rule in table.RULES.items() if not isinstance(rule, _ELSEWHERE)]

_AXIS = [{"axis": axis} for axis in (0, 1, 2, 3)]
_ANY_AXIS = [{}, {"axis": -1}, {"axis": -3}, *_AXIS]
_AXES = [{"axis": (1, 3)}, {"axis": (3, 0), "keepdims": True}, {"keepdims": True}, *_ANY_AXIS]
_EXCLUDING = [{"axis": (2, 1), "exclude": True}, {"axis": (), "exclude": True}, *_AXES]
_CODES = [
    *(
        (0, -1),
        (0, -3, -2),
        (0, 0, -1),
        (0, 0, -3),
        (-3, -2),
        (-1, 0, 0),
        (0, 2, -1, 0),
        (0, 0, 2, -1),
    ),
    *(
        (0, -4, 2, -1, -2),
        (0, 0, -4, -1, 2, -4, 2, -1),
        (-4, 1, -1, -2),
        (0, 0, 0, 1, -1),
        (2, 0, -1, 0),
    ),
]
ATTRIBUTES = {
    "Activation": [{"act_type": "softrelu"}],
    "BatchNorm": [{"fix_gamma": False, **each} for each in _ANY_AXIS],
    "Cast": [{"dtype": "float32"}],
    "Concat": [{"num_args": 2, "dim": dim} for dim in (0, 1, 2, -1)],
    "Dropout": [{"p": 0}, {"p": 0, "axes": (1, 2)}],
    "FullyConnected": [{"num_hidden": 3, "flatten": flatten} for flatten in (True, False)],
    "LayerNorm": _ANY_AXIS,
    "LeakyReLU": [{"act_type": kind} for kind in ("leaky", "elu", "selu", "gelu", "prelu")],
    "MakeLoss": [
        {"normalization": kind, "valid_thresh": 0.5} for kind in ("null", "batch", "valid")
    ],
    "Reshape": [{"shape": (-1, 0), "reverse": True}, *({"shape": codes} for codes in _CODES)],
    "SliceChannel": [{"num_outputs": 2, **each} for each in _ANY_AXIS],
    "SwapAxis": [{"dim1": 1, "dim2": 2}, {"dim1": 0, "dim2": -1}],
    "_contrib_quadratic": [{"a": 1, "b": 2, "c": 3}],
    "_np_cumsum": [{}, *_AXIS],
    "_npi_concatenate": [{"num_args": 2, **each} for each in _ANY_AXIS],
    "_split_v2": [{"indices": (0, 1), **each} for each in _AXIS],
    "add_n": [{"num_args": 3}],
    "amp_cast": [{"dtype": "float32"}],
    "amp_multicast": [{"num_outputs": 2}],
    "broadcast_axis": [{"axis": (3, 1), "size": (2, 5)}, {"axis": 1, "size": 3}],
    "broadcast_to": [{"shape": (0, 5, 0, 2)}],
    "clip": [{"a_min": 0.3, "a_max": 0.6}],
    "expand_dims": _ANY_AXIS[1:],
    "norm": [*_AXES, {"ord": 1, "axis": (2, 1)}],
    "repeat": [{"repeats": 2, **each} for each in _ANY_AXIS],
    "reverse": [{"axis": (3, 1)}, *_AXIS],
    "slice": [{"begin": (1, None, 1), "end": (2, None, 3), "step": (1, -1, 1)}],
    "slice_axis": [{"begin": 1, "end": None, **each} for each in _ANY_AXIS[1:]],
    "slice_like": [{}, {"axes": (-1,)}, {"axes": (1, -2)}],
    "squeeze": [{}, {"axis": 1}, {"axis": (-1, 1)}],
    **{name: [{}, {"axes": (2, 0, 3, 1)}] for name in ("transpose", "_np_transpose")},
    **{name: [{"scalar": 0.5}] for name in ROWS if name.endswith("_scalar") or name == "smooth_l1"},
    **dict.fromkeys(("softmax", "log_softmax", "softmin", "argsort"), _ANY_AXIS),
    "sort": _ANY_AXIS[1:],
    **dict.fromkeys(("argmax", "argmin"), (*_ANY_AXIS, {"axis": 1, "keepdims": True})),
    **dict.fromkeys(("sum", "mean", "prod", "nansum", "nanprod", "max", "min"), _EXCLUDING),
    **dict.fromkeys(("_np_sum", "_np_max", "_np_min", "_np_prod", "_npi_mean"), _AXES),
}
#: Which input these need with only one channel and one column.
NARROW = {"broadcast_axis": 0, "broadcast_to": 0, "squeeze": 0, "slice_like": 1, "broadcast_mul": 0}
#: The names of the inputs that are parameters.
PARAMETERS = ("weight", "bias", "gamma", "beta", "moving_mean", "moving_var")


def function_for(op):
    """It takes and gives plain symbols, even for one of NumPy's operators."""
    handle = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.NNGetOpHandle(op.encode(), ctypes.byref(handle)))

    def create(*inputs, **attrs):
        keys, values = list(attrs), list(attrs.values())
        return F._internal._symbol_creator(
            handle.value, inputs, {}, keys, values, "y", False, False
        )

    return create


def graph_for(op, attrs, source):
    """The operator, on a `source` of an input for each image that it takes."""
    create = function_for(op)
    count = attrs.get("num_args", attrs.get("num_outputs") if op == "amp_multicast" else None)
    count = count or sum(not name.endswith(PARAMETERS) for name in create(**attrs).list_inputs())
    images = [source(F.var(f"data{n}", shape=(0,) * 4)) for n in range(count)]
    if op in NARROW:
        images[NARROW[op]] = F.max(images[NARROW[op]], axis=(1, 3), keepdims=True)
    if op.endswith("RegressionOutput"):  # which leaves its label's gradient unwritten
        images[1] = F.BlockGrad(images[1])
    if op == "_grad_add":  # which has no gradient
        return F.BlockGrad(create(*images)), count
    if op == "shape_array":
        return F.broadcast_mul(create(*images).astype("float32"), F.sum(images[0] * 1)), count
    return create(*images, **attrs), count


def results(graph, values, move):
    """Outputs and gradients, which are added to ones."""
    arrays = {k: mx.nd.array(move(v) if v.ndim == 4 else v) for k, v in values.items()}
    arguments = {name: arrays[name] for name in graph.list_arguments()}
    gradients = {name: mx.nd.ones_like(array) for name, array in arguments.items()}
    states = {name: arrays[name] for name in graph.list_auxiliary_states()}
    executor = graph.bind(mx.cpu(), arguments, gradients, "add", states)
    outputs = [output.asnumpy() for output in executor.forward(is_train=True)]
    executor.backward([mx.nd.array(noise(output.shape), dtype=output.dtype) for output in outputs])
    return outputs, {name: array.asnumpy() for name, array in (gradients | states).items()}


def pooled(x):
    return F.Pooling(x, kernel=(1, 1), pool_type="avg")


#: With each, the shape of the inputs. Equal lengths show wrong values that would still fit.
SOURCES = {
    "channels last": (pooled, (2, 4, 6, 8)),
    "batch moved": (lambda x: pooled(x).transpose((2, 0, 3, 1)), (4, 4, 4, 4)),
    "an input's own transpose": (lambda x: x.transpose((0, 2, 3, 1)), (2, 4, 6, 2)),
}


@pytest.mark.parametrize("op", ROWS)
def test_a_row_keeps_its_meaning(op):
    rng = np.random.default_rng(0)
    for attrs in ATTRIBUTES.get(op, [{}]):
        for case, (source, shape) in SOURCES.items():
            original, count = graph_for(op, attrs, source)
            inputs = {f"data{n}": shape for n in range(count)}
            arguments, _, states = original.infer_shape(**inputs)
            names = original.list_arguments() + original.list_auxiliary_states()
            # Few values, so that there are ties and equal pairs.
            values = {
                name: rng.choice([0.25, 0.5, 0.75, 1.25], each)
                for name, each in zip(names, arguments + states, strict=True)
            }
            converted = mxpool.to_channels_last(
                original, input_layout=["NHWC"] * count, output_layout="unchanged"
            )
            expected, expected_gradients = results(original, values, np.asarray)
            outputs, gradients = results(converted, values, last)
            for name, wanted in expected_gradients.items():
                expected.append(last(wanted) if wanted.ndim == 4 else wanted)
                outputs.append(gradients[name])
            for actual, wanted in zip(outputs, expected, strict=True):
                assert actual.shape == wanted.shape, (case, attrs)
                np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4, err_msg=f"{case}, {attrs}")
