"""3x3 convolution by Winograd's minimal filtering, with a quarter of the multiplications.

oneDNN's direct convolution already runs at the processor's peak, and its x86 builds have no
Winograd. A tile of 4x4 outputs is ``A (sum over channels of (G w G') * (B x B')) A'`` for the 6x6
inputs x around it, so the sum is 36 matrix products. The few results that this would spoil are
computed directly instead.

    method           which convolutions it takes, and their tasks
    forward          the kernel of the output and of the data's gradient
    products         its matrix products, which transform the weights
    weight_gradient  the kernel of the weights' gradient
    tiles, algebra   what both share: arguments, addressing, transforms and the matrix product
    accuracy         finds the spoilt results, for `direct_outputs` and `direct_taps` to compute
"""
