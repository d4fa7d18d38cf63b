"""Bindings to oneDNN and the CUDA driver. They know no operator."""
