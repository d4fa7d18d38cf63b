"""Everything that importing mxpool changes in MXNet and NumPy, and why. `mxpool info` prints it."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mxnet as mx

from .core.operator import Operator
from .gluon import calls, hand_written
from .graph import cached_op, executors, onnx_export, onnx_maps, plotting, quantization
from .native import loader, numpy_input, planner, registration, updater, workarounds
from .ops.registry import OPERATORS


class Patch(NamedTuple):
    target: str
    reason: str
    apply: Callable[[], object]


def _wrap(target: str, wrapper: Callable[[Any], Any], reason: str) -> Patch:
    """Replace a Python attribute by what `wrapper` makes of it."""

    def apply() -> None:
        path, _, name = target.rpartition(".")
        owner = pkgutil.resolve_name(path)
        stock = getattr(owner, name)
        own = wrapper(stock)
        setattr(owner, name, functools.wraps(stock)(own) if inspect.isfunction(own) else own)

    return Patch(target, reason, apply)


def _in_bridge(target: str, workaround: str, reason: str) -> Patch:
    """One of `native/workarounds`, which replaces an operator's hook or a C++ virtual method."""
    return Patch(target, reason, partial(workarounds.apply, workaround))


def _operator(operator: Operator[Any]) -> Patch:
    if operator.only_where:
        key, *values = operator.only_where
        reason = f"mxpool's kernels run it where {key} is one of {', '.join(values)}"
    else:
        reason = operator.doc.partition("\n")[0].replace(" (mxpool).", "").replace("`", "")
    return Patch(f"operator {operator.name}", reason, partial(registration.register, operator))


_WEIGHT_LAYOUT = "a Parameter does not know that its convolution is channels-last"
_FANS = "initializers take every weight for channels-first"
_FITTED = "a channels-last graph is fused and fitted to its device when it is compiled"
_SECOND_TEAM = "a second OpenMP team would stop the engine's from spinning between operators"
_INT8 = "stock's int8 convolutions are channels-first"
_PARTITION = f"{_INT8}, and can take uint8 for int8 or the reverse"
_NWC = "it refuses NWC, which the operator takes"

PATCHES = (
    Patch(
        "numpy.bool, numpy.int",
        "MXNet uses these aliases, which NumPy 1.24 removed",
        partial(importlib.import_module, "_mxpool_numpy_aliases"),
    ),
    *map(_operator, OPERATORS.values()),
    # Stock's faults
    _in_bridge(
        "_backward_LeakyReLU: FInplaceOption",
        "guard_prelu",
        "PReLU's gradient overwrites dy before it has read it for the slopes",
    ),
    _in_bridge(
        "BatchNorm, its gradient, BatchNormWithReLU: FComputeEx, FQuantizedOp",
        "guard_batch_norm",
        "it can crash on data that it reshapes, and is quantized as if its axis were 1",
    ),
    _in_bridge(
        "Reshape, Flatten, expand_dims: FComputeEx",
        "guard_reshape",
        "in place, they leave a 3-D convolution's output in a format that its readers refuse",
    ),
    _in_bridge(
        "SgMKLDNNConvSelector, SgMKLDNNFCSelector: vtables",
        "guard_fusion",
        "the MKLDNN pass takes all data for channels-first, and drops values that are read twice",
    ),
    _in_bridge(
        "_sg_mkldnn_conv, _sg_mkldnn_fully_connected: FCreateOpState, FStatefulComputeEx",
        "refresh_fused_weights",
        "they keep using the parameters that they first ran with",
    ),
    _wrap(
        "mxnet.module.executor_group.DataParallelExecutorGroup.get_params",
        executors.get_params,
        "it can read the moving statistics before the last backward pass has moved them",
    ),
    Patch(
        "fork and exit, under MXNET_ENGINE_TYPE=ThreadedEngine",
        "that engine drops its queues while its threads still use them",
        workarounds.drain_before_stops,
    ),
    # What the operators need
    _in_bridge(
        "ThreadedEngine::PushSync: vtables",
        "push_eagerly",
        "a brief call runs on the caller's thread, since waking the engine's takes longer",
    ),
    _in_bridge(
        "NaiveStorageManager<CPU>::Free, ReleaseAll: vtable",
        "reuse_pages",
        "a large result reuses an earlier one's memory, since faulting in fresh pages is slow",
    ),
    _wrap(
        "mxnet.base._LIB.MXNDArrayToDLPack",
        lambda _: loader.bridge().mxpool_to_dlpack,
        "an exported weight can change unseen, so its packed form must not be cached",
    ),
    _wrap(
        "mxnet.base._LIB.MXNDArraySyncCopyFromCPU",
        lambda _: loader.bridge().mxpool_copy_from_numpy,
        _SECOND_TEAM,
    ),
    _wrap(
        "mxnet.base._LIB.MXNDArraySyncCopyToCPU",
        lambda _: loader.bridge().mxpool_copy_to_numpy,
        _SECOND_TEAM,
    ),
    _wrap(
        "mxnet.ndarray.utils._array",
        numpy_input.array,
        "`mx.nd.array` takes several times as long as copying an image does",
    ),
    Patch(
        "mxnet.base.error_types",
        "Ctrl-C during planning must reach the caller through MXNet",
        partial(mx.base.register_error, "InterruptedError", planner.interruption),
    ),
    _wrap(
        "mxnet.optimizer.Updater.__call__",
        updater.update,
        "SGD, NAG and Adam take several times as long as their memory traffic needs",
    ),
    # Channels-last graphs
    _wrap("mxnet.ndarray.CachedOp", lambda _: cached_op.CachedOp, _FITTED),
    _wrap(
        "mxnet.gluon.HybridBlock._call_cached_op",
        calls.call_cached_op,
        "it takes a tenth of a small network's time to collect the parameters",
    ),
    _wrap("mxnet.symbol.Symbol.bind", executors.bind, _FITTED),
    _wrap("mxnet.symbol.Symbol.simple_bind", executors.simple_bind, _FITTED),
    _wrap(
        "mxnet.executor.Executor.set_monitor_callback",
        executors.set_monitor_callback,
        "a monitor is promised every layer's output, so its graph is bound again unfused",
    ),
    _wrap(
        "mxnet.executor.Executor.reshape",
        executors.reshape,
        "it keeps the fused graph, which may be right for the old sizes only",
    ),
    _wrap(
        "mxnet.executor.Executor.get_optimized_symbol",
        executors.get_optimized_symbol,
        "an accelerated graph must never reach a file",
    ),
    # Hand-written channels-last layers
    _wrap(
        "mxnet.gluon.nn.conv_layers._Conv.__init__", hand_written.mark_layer_weight, _WEIGHT_LAYOUT
    ),
    _wrap(
        "mxnet.gluon.contrib.rnn.conv_rnn_cell._BaseConvRNNCell.__init__",
        hand_written.mark_cell_weights,
        _WEIGHT_LAYOUT,
    ),
    _wrap("mxnet.gluon.SymbolBlock.__init__", hand_written.mark_graph_weights, _WEIGHT_LAYOUT),
    _wrap("mxnet.gluon.Parameter._finish_deferred_init", hand_written.initialize_parameter, _FANS),
    _wrap("mxnet.module.Module.init_params", hand_written.initialize_module, _FANS),
    _wrap("mxnet.model.FeedForward._init_params", hand_written.initialize_feed_forward, _FANS),
    _wrap("mxnet.gluon.nn.Conv1D.__init__", hand_written.accept_nwc, _NWC),
    _wrap("mxnet.gluon.nn.Conv1DTranspose.__init__", hand_written.accept_nwc, _NWC),
    # Tools
    Patch(
        "mxnet.onnx.mx2onnx: converters",
        "stock's misread or refuse mxpool's pooling",
        onnx_export.register_converters,
    ),
    _wrap(
        "mxnet.onnx.mx2onnx._export_onnx.MXNetGraph.create_onnx_graph_proto",
        onnx_export.create_onnx_graph_proto,
        "ONNX has no channels-last convolution",
    ),
    *(
        _wrap(name, onnx_maps.export_model, "ONNX Runtime has no region pooling in its opset")
        for name in ("mxnet.onnx.export_model", "mxnet.contrib.onnx.export_model_")
    ),
    _wrap("mxnet.symbol.Symbol.get_backend_symbol", quantization.partition, _PARTITION),
    _wrap("mxnet.symbol.Symbol.optimize_for", quantization.partition, _PARTITION),
    _wrap(
        "mxnet.contrib.quantization._quantize_symbol",
        quantization.quantize_symbol,
        f"{_INT8}, and an output that a float32 layer reads is dequantized twice",
    ),
    _wrap(
        "mxnet.contrib.quantization._calibrate_quantized_sym",
        quantization.calibrate,
        "the ranges were measured on the channels-last graph, which has other nodes",
    ),
    _wrap(
        "mxnet.contrib.quantization._quantize_params",
        quantization.quantize_params,
        "a channels-last weight is transposed once, and not on each call",
    ),
    _wrap(
        "mxnet.visualization.plot_network",
        plotting.plot_network,
        "its labels describe only a fixed window",
    ),
)


def install(mxnet_was_in_use: bool) -> None:
    """Once for a process: a second time, the first's patches would pass for stock's code."""
    if hasattr(mx.base, "_mxpool_patches"):
        return
    mx.base._mxpool_patches = PATCHES  # which also keeps alive all that the bridge points at
    if mxnet_was_in_use:
        mx.nd.waitall()  # the engine reads the tables that are about to change
        registration.forget_compiled_graphs()
    for patch in PATCHES:
        patch.apply()
