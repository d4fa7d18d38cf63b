"""Makes MXNet's tools for whole graphs understand every pooling."""

from . import control_flow, onnx_export, plotting


def install() -> None:
    control_flow.install()
    onnx_export.install()
    plotting.install()
