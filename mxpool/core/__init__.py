"""What every layer of the package shares: layouts, dtypes, parameters, routines. No kernels."""
