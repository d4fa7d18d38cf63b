"""Passes over whole graphs, and what makes MXNet's own tools understand mxpool's operators."""

from .errors import GraphError

__all__ = ["GraphError"]
