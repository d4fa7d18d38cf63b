"""Elementwise arithmetic: an operator for any formula, and steps that others' routines are made of.

formula     a formula's syntax and shapes
functions   the value and the derivatives of each function that it may call
plans       its routines, with broadcasting
activation  the few activations that kernels which are slow to compile have built in
sums        steps that sum or clear whole arrays
"""
