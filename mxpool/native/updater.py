"""Runs a step of SGD, NAG or Adam as one `contrib.UpdateWeights`, with stock's very results.

Gluon's Trainer, Module and the key-value stores all update through `mx.optimizer.Updater`, which
calls a scalar operator for every few weights. Whatever is not the usual step is left to it.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import c_handle_array
from mxnet.optimizer import optimizer as stock

from mxpool.ops.optimizer.operators import UpdateWeights
from mxpool.ops.optimizer.params import STATES, Settings

from . import loader
from .invoke import handle_of
from .numpy_input import copied

#: Over gradients, weights and states. Fewer take stock 0.1 ms, which is not worth loading Numba.
_LEAST_ELEMENTS = 2**17
#: Those in which a program may have put its own rule.
_METHODS = ("update", "update_multi_precision", "_update_impl")


@cache
def _bridge() -> ctypes.CDLL:
    bridge = loader.bridge()
    bridge.mxpool_count_floats.restype = ctypes.c_size_t
    bridge.mxpool_parse_float.restype = ctypes.c_float
    return bridge


def _rule(optimizer: Any, has_state: bool) -> str | None:
    """The operator that stock would call."""
    methods = (getattr(optimizer, name) for name in _METHODS if hasattr(optimizer, name))
    if any(getattr(method, "__globals__", None) is not vars(stock) for method in methods):
        return None
    if type(optimizer) is stock.SGD:
        return "multi_sgd_mom_update" if optimizer.momentum > 0 else "multi_sgd_update"
    if type(optimizer) is stock.NAG:
        return "nag_mom_update" if has_state else "sgd_update"
    return "adam_update" if type(optimizer) is stock.Adam else None


@lru_cache(maxsize=256, typed=True)
def _as_parameter(number: Any) -> float:
    """What one of stock's operators makes of a number, which reaches it as text."""
    float(str(number))  # raises for anything else
    return float(_bridge().mxpool_parse_float(str(number).encode()))


def _settings(optimizer: Any, indices: Sequence[Any], group: int) -> np.ndarray:
    """Counts the step and asks the scheduler as stock does: once for each `group` of weights."""
    is_adam = type(optimizer) is stock.Adam
    lrs, wds = [], []
    for start in range(0, len(indices), group):
        some = indices[start : start + group]
        optimizer._update_count(some)
        lrs += optimizer._get_lrs(some)
        wds += optimizer._get_wds(some)
        if is_adam:
            t = optimizer._index_update_count[some[0]]
            lrs[-1] *= math.sqrt(1.0 - optimizer.beta2**t) / (1.0 - optimizer.beta1**t)
    # SGD's operators take these two as lists, whose items are read to the nearest float.
    read = float if type(optimizer) is stock.SGD else _as_parameter
    table = np.empty((len(indices), len(Settings._fields)), np.float32)
    table[:, 0], table[:, 1] = list(map(read, lrs)), list(map(read, wds))
    shared = [optimizer.rescale_grad, optimizer.clip_gradient or -1]
    if is_adam:
        shared += optimizer.beta1, optimizer.beta2, optimizer.epsilon
    else:
        shared += max(optimizer.momentum, 0), 0, 0
    table[:, 2:] = list(map(_as_parameter, shared))
    return table


def _invoke(rule: str, settings: np.ndarray, arrays: Sequence[Any]) -> None:
    """Without MXNet's generated function, which checks each array and refuses those of `mx.np`."""
    inputs = [copied(settings, arrays[0].context.device_id), *arrays]
    operator = handle_of(UpdateWeights.name)
    keys, given = ("rule", "num_weights"), (rule, len(settings))
    mx._ctypes.ndarray._imperative_invoke(operator.value, inputs, keys, given, None, False, False)


def _updated(updater: Any, indices: Sequence[Any], grads: Any, weights: Any) -> bool:
    """Takes the step, or changes nothing. Stock takes the first, in which it makes the states."""
    optimizer = updater.optimizer
    if not indices or not all(map(updater.states_synced.get, indices)):
        return False
    states = list(map(updater.states.get, indices))
    rule = _rule(optimizer, has_state=states[0] is not None)
    if rule is None or mx.autograd.is_recording():
        return False
    arrays = [*grads, *weights]
    if len(STATES[rule]) == 1:
        arrays += states
    elif STATES[rule] and set(map(type, states)) == {tuple}:
        arrays += [state for kind in zip(*states, strict=False) for state in kind]
    if (
        len(arrays) != len(indices) * (2 + len(STATES[rule]))
        or not set(map(type, arrays)) <= {mx.nd.NDArray, mx.np.ndarray}
        or _bridge().mxpool_count_floats(c_handle_array(arrays), len(arrays)) < _LEAST_ELEMENTS
    ):
        return False
    optimizer._set_current_context(weights[0].context.device_id)
    aggregated = updater.aggregate_updates and type(optimizer) is stock.SGD
    _invoke(
        rule, _settings(optimizer, indices, optimizer.aggregate_num if aggregated else 1), arrays
    )
    return True


def update(stock_call: Callable[..., None]) -> Callable[..., None]:
    """Wraps `Updater.__call__`."""

    def call(self: Any, index: Any, grad: Any, weight: Any) -> None:
        if isinstance(index, list | tuple):
            lists = index, grad, weight
        else:  # from a key-value store, which gives a name as bytes
            lists = [index.decode() if isinstance(index, bytes) else index], [grad], [weight]
        if not _updated(self, *lists):
            stock_call(self, index, grad, weight)

    return call
