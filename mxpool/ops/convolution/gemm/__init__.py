"""Convolution as an implicit matrix product: positions by filters, summed over taps and channels.

The data is read where it lies, and any formula is applied to a result while it is in its register.
No code depends on a size. The same kernel is a deconvolution, and so the data's gradient.

    kernel           multiplies a register block and finishes it, given its `arguments`
    tasks            shares its work out
    weight_gradient  the product of filters by channels, summed over positions
    gradient_tasks   shares that out
    terms            how both kernels list and multiply their terms
    method           which convolutions it takes
"""
