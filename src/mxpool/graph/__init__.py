"""Tools that work on a whole graph."""
