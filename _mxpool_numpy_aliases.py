"""Lets MXNet import on NumPy 1.24 to 1.26, the only choice on Python 3.12.

MXNet uses ``np.bool`` and ``np.int``, which NumPy 1.24 removed. ``mxpool.pth`` imports this module
at start-up, so that the aliases come back even if ``import mxnet`` comes before ``import mxpool``.
Nothing happens in a process that never imports MXNet.
"""

import sys


class _BeforeMxnet:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "mxnet":
            import numpy

            if (1, 24) <= tuple(map(int, numpy.__version__.split(".")[:2])) < (2, 0):
                vars(numpy).update(bool=bool, int=int)


sys.meta_path.insert(0, _BeforeMxnet)
