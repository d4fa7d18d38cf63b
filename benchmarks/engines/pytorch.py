"""PyTorch. A pooling runs eagerly, in the case's memory layout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from case import Case, Timed, Unsupported

from . import pytorch_networks

VERSION = f"PyTorch {torch.__version__}"


def function_for(case: Case) -> Callable[..., Any]:
    params, kind = case.params, case.params.get("pool_type", "max")

    def named(name: str, **settings: Any) -> Callable[..., Any]:
        return partial(getattr(F, f"{name}{case.rank}d"), **settings)

    indices = {"return_indices": True} if params.get("return_indices") else {}
    if params.get("global_pool") or "output_size" in params:
        if kind not in ("max", "avg"):
            raise Unsupported
        return named(f"adaptive_{kind}_pool", output_size=case.output_size, **indices)
    convention = params.get("pooling_convention", "valid")
    pad, dilate = case.get("pad", 0), case.get("dilate", 1)
    if convention.startswith("same") or case.get("pad_end", 0) not in (pad, (0,) * case.rank):
        raise Unsupported
    window = {
        "kernel_size": params["kernel"],
        "stride": case.get("stride", 1),
        "ceil_mode": convention != "valid",
    }
    if kind == "max":
        return named("max_pool", padding=pad, dilation=dilate, **window, **indices)
    if max(dilate) > 1 or (kind == "lp" and any(pad)):
        raise Unsupported
    if kind == "lp":
        return named("lp_pool", norm_type=params["p_value"], **window)
    if divisor := 1 if kind == "sum" else params.get("divisor"):
        window["divisor_override"] = divisor
    include = params.get("count_include_pad", True)
    return named("avg_pool", padding=pad, count_include_pad=include, **window)


def tensor_of(case: Case, device: str = "cpu") -> torch.Tensor:
    x = torch.from_numpy(case.data()).to(device, getattr(torch, case.dtype), copy=True)
    return x.movedim(-1, 1) if case.channels_last else x


def _prepare(case: Case) -> Timed:
    x, function = tensor_of(case), function_for(case)
    if case.interface == "unpool":
        x, indices = function(x, return_indices=True)
        window = {"kernel_size": case.params["kernel"], "stride": case.get("stride", 1)}
        window.update(padding=case.get("pad", 0), output_size=case.shape[2:])
        function = partial(getattr(F, f"max_unpool{case.rank}d"), indices=indices, **window)
    y = function(x)
    if not case.train:
        return Timed(lambda: function(x))
    x.requires_grad_()
    dy = y[0] if isinstance(y, tuple) else y

    def step() -> None:
        y = function(x)
        torch.autograd.grad(y[0] if isinstance(y, tuple) else y, x, dy)

    step()
    return Timed(step)


def prepare(case: Case, **settings: Any) -> Timed:
    if case.is_network:
        return pytorch_networks.prepare(case, **settings)
    try:
        return _prepare(case)
    except (RuntimeError, TypeError) as error:  # a dtype, a padding or a divisor that it lacks
        raise Unsupported from error
