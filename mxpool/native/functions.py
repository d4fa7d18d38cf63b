"""Operators that MXNet does not have, for whichever kind of array or symbol is given."""

from __future__ import annotations

from typing import Any

import mxnet as mx


def max_unpool(
    data: Any, indices: Any, output_size: Any = None, layout: str | None = None, **params: Any
) -> Any:
    """The inverse of ``Pooling(..., return_indices=True)``, for an NDArray or a Symbol.

    Returns zeros of the spatial shape `output_size`, with each value of `data` at the flat position
    in its plane that `indices` gives. An index of -1 is skipped; any other index outside the plane
    raises MXNetError when the result is read. Instead of `output_size`, give the pooling's
    ``kernel``, ``stride`` and ``pad``.
    """
    module = mx.sym if isinstance(data, mx.sym.Symbol) else mx.nd
    result = module.contrib.MaxUnpool(
        data.as_nd_ndarray(),
        indices.as_nd_ndarray(),
        output_size=output_size,
        layout=layout,
        **params,
    )
    is_numpy = isinstance(data, mx.np.ndarray | mx.sym.np._Symbol)
    return result.as_np_ndarray() if is_numpy else result
