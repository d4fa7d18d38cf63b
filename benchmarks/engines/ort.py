"""ONNX Runtime. It has inference only, and channels-first only."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from case import Case, Timed, Unsupported
from networks import store
from onnx import TensorProto, helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

VERSION = f"ONNX Runtime {onnxruntime.__version__}"


def _node(case: Case) -> Any:
    params = case.params
    name = {"max": "MaxPool", "avg": "AveragePool", "lp": "LpPool"}.get(
        params.get("pool_type", "max")
    )
    if name is None or "divisor" in params:
        raise Unsupported
    outputs = ["y", "indices"] if params.get("return_indices") else ["y"]
    settings: dict[str, Any] = {"p": params["p_value"]} if name == "LpPool" else {}
    if params.get("global_pool") or "output_size" in params:
        size = np.array(case.output_size)
        if (size == 1).all() and len(outputs) == 1:
            return helper.make_node(f"Global{name}", ["x"], outputs, **settings)
        if (case.shape[2:] % size).any():
            raise Unsupported
        window = (case.shape[2:] // size).tolist()
        return helper.make_node(
            name, ["x"], outputs, kernel_shape=window, strides=window, **settings
        )
    convention = params.get("pooling_convention", "valid")
    if convention == "same":
        raise Unsupported
    if convention.startswith("same"):
        settings["auto_pad"] = convention.upper()
    else:
        pad = case.get("pad", 0)
        settings.update(
            pads=[*pad, *params.get("pad_end", pad)], ceil_mode=int(convention != "valid")
        )
    if "dilate" in params:
        settings["dilations"] = params["dilate"]
    if name == "AveragePool":
        settings["count_include_pad"] = int(params.get("count_include_pad", True))
    return helper.make_node(
        name,
        ["x"],
        outputs,
        kernel_shape=params["kernel"],
        strides=case.get("stride", 1),
        **settings,
    )


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    options.log_severity_level = 4
    return options


def _network(case: Case) -> Timed:
    path = store.make(store.onnx_file(case), sys.executable, "translate", case)
    step = partial(
        onnxruntime.InferenceSession(path, _options()).run, None, {"x": store.images(case)}
    )
    return Timed(step, results=step)


def prepare(case: Case) -> Timed:
    if case.train or case.channels_last or case.dtype == "bfloat16" or case.interface == "unpool":
        raise Unsupported
    if case.is_network:
        return _network(case)
    x, node = case.data(), _node(case)
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    types = zip(node.output, (element, TensorProto.INT64), strict=False)
    graph = helper.make_graph(
        [node],
        "pooling",
        [helper.make_tensor_value_info("x", element, x.shape)],
        [helper.make_tensor_value_info(name, type_, None) for name, type_ in types],
    )
    # Opset 19 added dilations to AveragePool, with a slower kernel. Use it only where it is needed.
    opset = 19 if "dilate" in case.params else 18
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    options = _options()
    # Its fastest setting for a lone node. The last level adds reorders to a blocked format.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        session.run(None, {"x": x})
    except (
        errors.Fail,
        errors.NotImplemented,
        errors.InvalidGraph,
        errors.RuntimeException,
    ) as error:
        raise Unsupported from error
    return Timed(lambda: session.run(None, {"x": x}))
