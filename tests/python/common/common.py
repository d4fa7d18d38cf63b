"""Seeding, as upstream-style tests ask for it."""

import functools
import os
import random

import numpy as np


def with_seed(seed=None):
    """Seed every generator with `seed`, else MXNET_TEST_SEED, else 0. A failure shows the seed."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            import mxnet as mx

            chosen = int(os.environ.get("MXNET_TEST_SEED", 0)) if seed is None else seed
            print(f"MXNET_TEST_SEED={chosen}")
            for generator in (random, np.random, mx.random):
                generator.seed(chosen)
            test(*args, **kwargs)

        return run

    return decorate
