"""Rewrites a graph to run channels-last or channels-first. `table` has each operator's rule."""
