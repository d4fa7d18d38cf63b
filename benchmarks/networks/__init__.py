"""Whole networks, which are built once, kept on disk, and read from there by every engine."""
