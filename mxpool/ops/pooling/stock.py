"""Which poolings stock MXNet's GPU and int8 code get right, and how to describe them to it."""

from __future__ import annotations

from mxpool.backends import nvrtc
from mxpool.core.errors import OperatorError

from .params import PoolingParams


def attributes(params: PoolingParams, kernel_rank: int) -> dict[str, object]:
    """The nearest attributes that stock's parser accepts. Exact, but for a `new_feature`."""
    common: dict[str, object] = {
        name: getattr(params, name)
        for name in ("pool_type", "cudnn_off", "p_value", "count_include_pad", "layout")
    }
    if not params.kernel:
        # Stock ignores a global pooling's kernel, but takes cuDNN only if it has 2 or 3 entries.
        if kernel_rank in (2, 3) and (params.layout is None or params.layout.rank == kernel_rank):
            common["kernel"] = (1,) * kernel_rank
        return {**common, "global_pool": True}
    convention = params.pooling_convention
    return {
        **common,
        "kernel": params.kernel,
        "stride": params.stride,
        "pad": params.pad,
        "pooling_convention": convention if convention in ("full", "same") else "valid",
    }


def new_feature(params: PoolingParams) -> str | None:
    """The first setting of a Pooling node that stock does not have."""
    convention = params.pooling_convention
    used = {
        "output_size": params.output_size,
        "dilate": any(step > 1 for step in params.dilate),
        "pad_end": params.pad_end != params.pad,
        "divisor": params.divisor,
        "return_indices": params.return_indices,
        "p_value": (params.power or 1) > 3,
        "pooling_convention": params.kernel
        and convention not in ("valid", "full")
        and (convention != "same" or len(params.kernel) > 1),
    }
    name = next((name for name, is_used in used.items() if is_used), None)
    return name and f"{name}={getattr(params, name)!r}"


def can_quantize(params: PoolingParams, names: set[str], kernel_rank: int) -> bool:
    """Whether stock's int8 pooling parses a node with these attribute names, and gets it right."""
    if names & {"output_size", "dilate", "pad_end", "divisor", "return_indices"}:
        return False
    if params.pool_type not in ("max", "avg") or kernel_rank not in (2, 3):
        return False
    if params.layout and params.layout.channels_last:
        return False
    if params.pooling_convention not in ("valid", "full"):
        return False
    if any(pad >= kernel for pad, kernel in zip(params.pad, params.kernel, strict=True)):
        return False
    if params.pooling_convention == "valid" or all(stride == 1 for stride in params.stride):
        return True
    # A last window may stick out. oneDNN would count the missing taps, and refuses an empty window.
    axes = zip(params.kernel, params.stride, params.pad, strict=True)
    never_empty = all(stride + pad <= kernel for kernel, stride, pad in axes)
    return never_empty and (params.pool_type == "max" or not params.count_include_pad)


def check_runs_on_gpu(dtype: str, feature: str | None) -> None:
    if dtype not in ("float16", "float32", "float64"):
        feature = f"dtype {dtype}"
    if feature:
        raise OperatorError(f"{feature} needs mxpool's kernels on a GPU, but {nvrtc.obstacle()}")
