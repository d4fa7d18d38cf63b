"""Passes over whole graphs, and what makes MXNet's own tools understand mxpool's operators."""

from . import executors, onnx_export, plotting, runtime
from .errors import GraphError

__all__ = ["GraphError"]


def install() -> None:
    runtime.install()
    executors.install()
    onnx_export.install()
    plotting.install()
