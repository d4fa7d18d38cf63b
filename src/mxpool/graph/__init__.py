"""Passes over whole graphs, and what makes MXNet's own tools understand mxpool's operators."""

from . import onnx_export, plotting, runtime
from .ir import GraphError

__all__ = ["GraphError"]


def install() -> None:
    runtime.install()
    onnx_export.install()
    plotting.install()
