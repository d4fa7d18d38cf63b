"""Resizing: pooling with a weight for each tap.

Region pooling builds on `feature_maps`, `taps` and `precision`.

    operators.py     BilinearResize2D and UpSampling: parameters and shapes
    feature_maps.py  4-D floats in either layout, and what stock's GPU code takes
    taps.py          each axis's table of weighted taps, and how staged code reads it
    kernels.py       a weighted sum over two such tables, with lanes across channels or along rows
    launches.py      the choice of kernel, its tables and its tasks
    plans.py         the steps of each pass
    precision.py     16-bit arrays, which are computed in float32
"""
