"""All that depends on how MXNet's wheels were built: which they are, and `abi.h`."""
