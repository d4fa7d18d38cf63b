"""Copies a NumPy array into a whole NDArray, as `mx.nd.array` does, without parsing the index."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def set_item(stock: Callable[..., None]) -> Callable[..., None]:
    """Wraps `NDArray.__setitem__`."""

    def call(self: Any, key: Any, value: Any) -> None:
        is_all = type(key) is slice and key.start is key.stop is key.step is None
        is_plain = type(value) is np.ndarray and value.ndim and value.size
        if is_all and is_plain and value.shape == self.shape:
            self._sync_copyfrom(value)
        else:
            stock(self, key, value)

    return call
