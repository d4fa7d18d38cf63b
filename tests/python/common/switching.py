"""Running the same code with `accelerate()` and without."""

import random

import mxnet as mx
import numpy as np

import mxpool
from mxpool.graph import acceleration


def on_both(run):
    """What `run` gives on stock, and then under the switch, which is left off."""
    results = []
    acceleration.outcomes.clear()
    for enable in (False, True):
        mxpool.accelerate(enable)
        mx.random.seed(0), np.random.seed(0), random.seed(0)
        try:
            with mx.name.NameManager():
                results.append(run())
        finally:
            mxpool.accelerate(False)
    return results
