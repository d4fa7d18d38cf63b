"""Keeps ``MXNET_ENGINE_TYPE=ThreadedEngine`` from crashing when it stops. See bridge/drain.cc."""

from __future__ import annotations

import atexit
import os

import mxnet as mx

from . import loader


def _drain() -> None:
    mx.nd.waitall()
    loader.bridge().mxpool_drain_thread_pool()


def install() -> None:
    if os.environ.get("MXNET_ENGINE_TYPE") == "ThreadedEngine":
        os.register_at_fork(before=_drain)
        atexit.register(_drain)
