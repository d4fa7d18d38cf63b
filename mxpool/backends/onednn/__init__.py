"""Bindings to oneDNN 3."""
