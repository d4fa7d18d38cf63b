"""Resizing: pooling with a weight for each tap.

operators.py     BilinearResize2D and UpSampling: parameters and shapes
feature_maps.py  what these operators share with region pooling
taps.py          each axis's table of weighted taps, and how staged code reads it
kernels.py       a weighted sum over two such tables, with lanes across channels or along rows
plans.py         the steps of each pass
precision.py     16-bit arrays, which are computed in float32
"""
