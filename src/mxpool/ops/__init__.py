"""What pooling is and how it runs. Nothing here imports MXNet."""

from .arrays import explain, max_unpool, max_unpool_vjp, pool, pool_grad, pool_vjp
from .errors import PoolingError

__all__ = [
    "PoolingError",
    "explain",
    "max_unpool",
    "max_unpool_vjp",
    "pool",
    "pool_grad",
    "pool_vjp",
]
