"""Makes MXNet's tools for whole graphs understand every pooling."""

from . import onnx_export, plotting


def install() -> None:
    onnx_export.install()
    plotting.install()
