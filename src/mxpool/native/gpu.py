"""Whether mxpool's kernels run MXNet's pooling on a GPU, and the check that they must pass."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec

from ..ops.errors import PoolingError
from . import loader


@cache
def uses_stock() -> bool:
    """Without CuPy there is no compiler for the kernels."""
    return loader.has_cuda() and find_spec("cupy") is None


@cache
def check(number: int) -> None:
    """Once this has passed for a device, it costs nothing."""
    from ..ops.cuda import self_check

    try:
        self_check.run(number)
    except Exception as error:  # CuPy, NVRTC and the driver each have their own
        raise PoolingError(
            f"mxpool's kernels failed their check on gpu({number}): {error}. Mend CuPy's "
            "installation, or uninstall CuPy to run stock's pooling"
        ) from error
