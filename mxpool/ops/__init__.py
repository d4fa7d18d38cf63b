"""The operators, one folder to a family, and their NumPy interface. Nothing here imports MXNet.

Numba is slow to import, so a family's `operators` imports its kernels only when it plans.
"""

from mxpool.core.errors import OperatorError

from .arrays import (
    bilinear_resize,
    bilinear_resize_vjp,
    explain,
    max_unpool,
    max_unpool_vjp,
    pool,
    pool_grad,
    pool_vjp,
    ps_roi_pool,
    ps_roi_pool_vjp,
    roi_align,
    roi_align_vjp,
    roi_pool,
    roi_pool_vjp,
    upsample,
    upsample_vjp,
)

__all__ = [
    "OperatorError",
    "bilinear_resize",
    "bilinear_resize_vjp",
    "explain",
    "max_unpool",
    "max_unpool_vjp",
    "pool",
    "pool_grad",
    "pool_vjp",
    "ps_roi_pool",
    "ps_roi_pool_vjp",
    "roi_align",
    "roi_align_vjp",
    "roi_pool",
    "roi_pool_vjp",
    "upsample",
    "upsample_vjp",
]
