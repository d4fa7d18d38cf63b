"""The only code that knows MXNet's C++ interface: the bridge, its loader and what it is told."""
