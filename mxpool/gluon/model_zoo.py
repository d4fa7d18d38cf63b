"""Gluon's vision models, in either layout."""

from __future__ import annotations

from typing import Any

from mxnet.gluon.model_zoo import vision

from .models import to_channels_last


def get_model(name: str, *, channels_last: bool = False, **kwargs: Any) -> Any:
    """Stock's model of this name, given stock's arguments: `pretrained`, `ctx`, `root`, `classes`.

    With `channels_last` it takes NHWC images, and loads and saves the same parameter files.
    """
    model = vision.get_model(name, **kwargs)
    return to_channels_last(model) if channels_last else model
