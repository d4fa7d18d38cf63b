"""Right and fast pooling for Apache MXNet 1.9.1. Importing this package takes over `Pooling`."""

import importlib.util
import sys

from . import ops
from .ops import explain

__version__ = "0.5.0"
__all__ = ["explain", "ops"]

_mxnet_was_in_use = sys.modules.get("mxnet") is not None
if _mxnet_was_in_use or importlib.util.find_spec("mxnet"):
    import _mxpool_numpy_aliases  # noqa: F401

    from .native import loader

    loader.bridge()  # refuses an unsupported MXNet before anything else can trip over it

    from . import gluon, graph, patches
    from .acceleration import accelerate, acceleration_report
    from .gluon.models import layout_report, to_channels_first, to_channels_last
    from .native.functions import max_unpool

    patches.install(_mxnet_was_in_use)
    __all__ += [
        "accelerate",
        "acceleration_report",
        "gluon",
        "graph",
        "layout_report",
        "max_unpool",
        "to_channels_first",
        "to_channels_last",
    ]
