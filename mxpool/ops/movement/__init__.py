"""Operators that only move elements: concatenation and transposition."""
