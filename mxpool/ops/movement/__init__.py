"""Operators that only move elements: concatenation, transposition, padding and cropping."""
