"""Workarounds for stock's faults and costs. Each is a function of the bridge, which applies it."""

from __future__ import annotations

import atexit
import os

import mxnet as mx

from .. import loader


def apply(name: str) -> None:
    if not loader.bridge()[f"mxpool_{name}"]():
        raise ImportError(f"mxpool could not apply its workaround {name} to this MXNet")


def drain_before_stops() -> None:
    """See drain.cc."""

    def drain() -> None:
        mx.nd.waitall()
        loader.bridge().mxpool_drain_thread_pool()

    if os.environ.get("MXNET_ENGINE_TYPE") == "ThreadedEngine":
        os.register_at_fork(before=drain)
        atexit.register(drain)
