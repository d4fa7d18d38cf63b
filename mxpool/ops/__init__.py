"""The operators, one folder to a family, and their NumPy interface. Nothing here imports MXNet.

Numba is slow to import, so a family's `operators` imports its kernels only when it plans.
"""

from mxpool.core.errors import OperatorError

from .arrays import explain, max_unpool, max_unpool_vjp, pool, pool_grad, pool_vjp

__all__ = [
    "OperatorError",
    "explain",
    "max_unpool",
    "max_unpool_vjp",
    "pool",
    "pool_grad",
    "pool_vjp",
]
