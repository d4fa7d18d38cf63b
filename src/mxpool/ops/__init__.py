"""What pooling is and how it runs. Nothing here imports MXNet."""

from .arrays import explain, pool, pool_grad, pool_vjp
from .errors import PoolingError

__all__ = ["PoolingError", "explain", "pool", "pool_grad", "pool_vjp"]
