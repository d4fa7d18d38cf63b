"""Pooling and unpooling, in every layout, on the CPU and on GPUs."""
