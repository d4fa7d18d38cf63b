"""Region pooling: each box is cut into bins, and each bin becomes one pixel of the output.

The boxes are data, so their tables of taps (`resize/taps.py`) are made by a kernel, on each call.

    operators.py  ROIPooling, ROIAlign and PSROIPooling: parameters and shapes
    bins.py       each operator's geometry, and the kernel that checks the boxes and writes tables
    packing.py    the copy of the data that has an output pixel's channels side by side
    tasks.py      how the bins are shared out and walked
    kernels.py    the reduction of each bin, and the gradients
    plans.py      the steps of each pass
"""
