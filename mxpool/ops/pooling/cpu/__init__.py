"""The Numba backend: vector kernels for every plan."""
