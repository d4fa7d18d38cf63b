"""Region pooling and resizing in `mx.onnx.export_model`. ONNX's operators are channels-first."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mxpool.core.layout import UNKNOWN
from mxpool.core.parameters import visible
from mxpool.ops.regions import operators as regions
from mxpool.ops.registry import OPERATORS
from mxpool.ops.resize import operators as resize

from .onnx_nodes import Writer


def _integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def _sliced(writer: Writer, x: str, start: int, end: int, axis: int = 0) -> Any:
    return writer.add("Slice", x, *map(_integers, (start, end, axis)))


def _size_of(writer: Writer, x: str) -> Any:
    return _sliced(writer, writer.add("Shape", x), 2, 4)


def _resized(writer: Writer, x: str, size: Any, **attributes: Any) -> Any:
    sizes = writer.add("Concat", _sliced(writer, writer.add("Shape", x), 0, 2), size, axis=0)
    unused = "" if writer.opset >= 13 else np.zeros(0, np.float32)
    return writer.add("Resize", x, unused, unused, sizes, **attributes)


def _bilinear_size(writer: Writer, params: resize.BilinearParams, x: str) -> Any:
    """`BilinearParams.resized`, for lengths that are known when the model runs."""
    if params.mode == "size" and not params.is_scaled:
        return _integers(params.height, params.width)
    add, size = writer.add, _size_of(writer, x)
    if not params.is_scaled:
        parity, change = resize.PARITY_MODES[params.mode]
        changes = add("Mod", add("Add", size, _integers(1 - parity)), _integers(2))
        return add("Add", size, add("Mul", changes, _integers(change)))
    odd = add("Mod", size, _integers(2 if params.mode == "odd_scale" else 1))
    scales = np.array([params.scale_height, params.scale_width], np.float32)
    scaled = add("Mul", writer.cast(add("Sub", size, odd), np.float32), scales)
    return add("Add", writer.cast(scaled, np.int64), odd)


def _bilinear(writer: Writer, params: resize.BilinearParams, x: str, like: str = "") -> Any:
    size = _size_of(writer, like) if like else _bilinear_size(writer, params, x)
    corners = "align_corners" if params.align_corners else "pytorch_half_pixel"
    return _resized(writer, x, size, mode="linear", coordinate_transformation_mode=corners)


def _upsampling(writer: Writer, params: resize.UpSamplingParams, *inputs: str) -> Any:
    if params.sample_type == "bilinear":
        shape = {"data": writer.input_shape() or (UNKNOWN,) * 4}
        if (channels := params.num_filter or params.maps(shape, "data").channels) == UNKNOWN:
            raise writer.refuse("the number of channels is dynamic; give the node num_filter")
        window: dict[str, Any] = {"strides": [params.scale] * 2, "pads": [params.scale // 2] * 4}
        return writer.add("ConvTranspose", *inputs, group=channels, **window)
    size = writer.add("Mul", _size_of(writer, inputs[0]), _integers(params.scale))
    parts = [_resized(writer, x, size, mode="nearest") for x in inputs]
    if len(parts) == 1:
        return parts[0]
    if params.multi_input_mode == "sum":
        return writer.add("Sum", *parts)
    return writer.add("Concat", *parts, axis=1)


def _zero_unless(writer: Writer, kept: str, y: str) -> Any:
    """`kept` has a row for each box."""
    kept = writer.add("Reshape", kept, _integers(0, 1, 1, 1))
    return writer.add("Where", kept, y, writer.dtype.type(0))


def _roi_pooling(writer: Writer, params: regions.PoolingParams, x: str, rois: str) -> Any:
    add, number, index = writer.add, writer.dtype.type, _sliced(writer, rois, 0, 1, axis=1)
    images = writer.cast(_sliced(writer, add("Shape", x), 0, 1), writer.dtype)
    kept = add("And", add("Greater", index, number(-1)), add("Less", index, images))
    window: dict[str, Any] = {"pooled_shape": params.bins, "spatial_scale": params.scale}
    y = add("MaxRoiPool", x, add("Where", kept, rois, number(0)), **window)
    return _zero_unless(writer, kept, y)


def _roi_align(writer: Writer, params: regions.AlignParams, x: str, rois: str) -> Any:
    add, number, (height, width) = writer.add, writer.dtype.type, params.bins
    window: dict[str, Any] = {"output_height": height, "output_width": width}
    window |= {"sampling_ratio": max(params.sample_ratio, 0), "spatial_scale": params.scale}
    if writer.opset >= 16:
        shift = "half_pixel" if params.aligned else "output_half_pixel"
        window["coordinate_transformation_mode"] = shift
    elif params.aligned:
        raise writer.refuse("aligned=True needs opset 16")
    kept = add("Greater", _sliced(writer, rois, 0, 1, axis=1), number(-1))
    rois = add("Where", kept, rois, number(0))
    index = writer.cast(add("Gather", rois, np.int64(0), axis=1), np.int64)
    y = add("RoiAlign", x, _sliced(writer, rois, 1, 5, axis=1), index, **window)
    if (groups := math.prod(params.groups)) > 1:  # of every group in every bin, keep the diagonal
        y = add("Reshape", y, _integers(0, -1, groups**2))
        y = add("Gather", y, np.arange(groups).reshape(params.bins) * (groups + 1), axis=2)
    return _zero_unless(writer, kept, y)


def _position_sensitive(writer: Writer, *_: Any) -> Any:
    raise writer.refuse("it has no operator that averages the whole pixels of a box")


_WRITERS: dict[str, Callable[..., str]] = {
    regions.ROIPooling.name: _roi_pooling,
    regions.ROIAlign.name: _roi_align,
    regions.PSROIPooling.name: _position_sensitive,
    resize.BilinearResize2D.name: _bilinear,
    resize.UpSampling.name: _upsampling,
}


def _convert(node: dict[str, Any], **context: Any) -> tuple[list[Any], list[np.dtype]]:
    writer, operator = Writer(node, context), OPERATORS[node["op"]]
    params = operator.params.parse(visible(node.get("attrs", {})))

    def moved(x: str, *order: int) -> Any:
        return writer.add("Transpose", x, perm=order) if params.channels_last else x

    names = operator.signature(params).inputs
    inputs = (
        moved(x, 0, 3, 1, 2) if operator.layout_attribute(name) else x
        for name, x in zip(names, writer.inputs, strict=True)
    )
    writer.publish(moved(_WRITERS[operator.name](writer, params, *inputs), 0, 2, 3, 1))
    return writer.nodes, [writer.dtype]


CONVERTERS = dict.fromkeys(_WRITERS, _convert)


def export_model(stock: Callable[..., str]) -> Callable[..., str]:
    """Stock declares the newest opset. ONNX Runtime has the region operators only up to 21, and
    later ones only add dtypes."""

    def export(*args: Any, **kwargs: Any) -> str:
        import onnx

        model = onnx.load(path := stock(*args, **kwargs), "protobuf")
        if any(node.op_type in ("MaxRoiPool", "RoiAlign") for node in model.graph.node):
            model.opset_import[0].version = min(model.opset_import[0].version, 21)
            onnx.save(model, path, "protobuf")
        return path

    return export
