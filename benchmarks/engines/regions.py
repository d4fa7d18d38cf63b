"""Region pooling and resizing, in whichever library the settings name."""

from __future__ import annotations

import importlib.metadata
from functools import partial
from typing import Any

import numpy as np
from case import Case, Timed, Unsupported

VERSION = ", ".join(
    f"{each.name} {each.version}"
    for name in ("mxpool", "mxnet", "torch", "torchvision")
    for each in importlib.metadata.distributions(name=name)
)


class MapCase(Case):
    """Its `params` are the operator's, with its name as ``op`` and the number of ``boxes``."""

    def __str__(self) -> str:
        hidden = ("op", "spatial_scale", "num_filter")
        words = (f"{key}={value}" for key, value in self.params.items() if key not in hidden)
        return " ".join([self.params["op"], "x".join(map(str, self.shape)), *words])


def _boxes(case: Case) -> np.ndarray:
    """Proposals inside the image, whose sides are log-uniform from 2 pixels of the maps up."""
    count, rng = case.params["boxes"], np.random.default_rng(0)
    size = np.array(case.shape[:1:-1], float)
    extent = np.exp(rng.uniform(np.log(2), np.log(np.minimum(size, 64)), (count, 2)))
    corner = rng.uniform(0, size - extent)
    corners = np.c_[corner, corner + extent] / case.params["spatial_scale"]
    return np.c_[np.sort(rng.integers(0, case.shape[0], count)), corners].astype(np.float32)


def _others(case: Case) -> list[np.ndarray]:
    """The inputs after the data."""
    if case.params.get("sample_type") == "bilinear":
        side = 2 * case.params["scale"] - case.params["scale"] % 2
        return [np.ones((case.shape[1], 1, side, side), np.float32)]
    return [_boxes(case)] if "boxes" in case.params else []


def _mxnet(case: Case, plugin: bool) -> Timed:
    """Stock has only NCHW, and is not charged for the transposes that NHWC would need."""
    import mxnet as mx

    from .stock import differentiated

    params = {key: value for key, value in case.params.items() if key not in ("op", "boxes")}
    data = case.data()
    if plugin:
        import mxpool  # noqa: F401

        params["layout"] = case.layout
    else:
        data = data.reshape(case.shape)
    name = case.params["op"]
    operator = getattr(mx.nd, name, None) or getattr(mx.nd.contrib, name)
    x, *others = map(mx.nd.array, [data, *_others(case)])
    return differentiated(case, x, lambda: operator(x, *others, **params))


def _pytorch_function(case: Case) -> Any:
    import torch
    import torch.nn.functional as F
    from torchvision import ops

    params, name = case.params, case.params["op"]
    others = [torch.from_numpy(each) for each in _others(case)]
    if name == "BilinearResize2D":
        size = params["height"], params["width"]
        return partial(F.interpolate, size=size, mode="bilinear", align_corners=True)
    if name == "UpSampling":
        scale = params["scale"]
        if not others:
            return partial(F.interpolate, scale_factor=scale)
        window = {"stride": scale, "padding": scale // 2, "groups": case.shape[1]}
        return partial(F.conv_transpose2d, weight=others[0], **window)
    if params.get("position_sensitive"):
        raise Unsupported  # ps_roi_align is always aligned
    function = {"ROIPooling": ops.roi_pool, "PSROIPooling": ops.ps_roi_pool}.get(name)
    function = function or partial(ops.roi_align, sampling_ratio=params.get("sample_ratio", -1))
    return lambda x: function(x, others[0], params["pooled_size"], params["spatial_scale"])


def _pytorch(case: Case) -> Timed:
    import torch

    x, function = torch.from_numpy(case.data()), _pytorch_function(case)
    x = x.movedim(-1, 1) if case.channels_last else x
    if not case.train:
        return Timed(lambda: function(x))
    dy = function(x)
    x.requires_grad_()
    return Timed(lambda: torch.autograd.grad(function(x), x, dy))


def prepare(case: Case, library: str) -> Timed:
    return _pytorch(case) if library == "PyTorch" else _mxnet(case, plugin=library == "mxpool")
