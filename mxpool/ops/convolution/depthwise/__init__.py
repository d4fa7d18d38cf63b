"""Convolutions whose groups each fit a vector, so that every lane takes channels of its own.

A depthwise layer has groups of one channel. A register block is one vector of some neighbouring
outputs of a row, so each vector of x that is loaded serves all the taps that read it.

    columns   which tap of which output reads each column
    kernels   the convolution, and the gradient of its weights
    method    which convolutions it takes, and their tasks
"""
