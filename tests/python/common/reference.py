"""The float64 definition of pooling. It is in the package, because `mxpool check` needs it."""

from mxpool.ops.pooling.reference import Reference, windows

__all__ = ["Reference", "windows"]
