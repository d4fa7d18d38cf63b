"""Convolution as an implicit matrix product: positions by filters, summed over taps and channels.

The data is read where it lies, and any formula is applied to a result while it is in its register.
No code depends on a size. The same kernel is a deconvolution.

    zones      cuts the output into rectangles whose positions all have the same taps
    kernel     multiplies a register block and finishes it, given its `arguments`
    tasks      shares the work out
    method     which convolutions it takes, and how it packs their weights
"""
