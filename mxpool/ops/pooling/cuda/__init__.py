"""The GPU backend: CUDA C++ templates in `kernels/`, and the Python that specialises them."""
