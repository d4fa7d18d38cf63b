"""Elementwise steps that other operators' routines are made of."""
