"""Channels-last convolution, deconvolution and dense layers, and the stages that fuse with them.

params, operators  what they take
plans              the routine of each pass, with the `tail` that follows the sums
passes             gives each pass to the first method that takes its `layer`
winograd, depthwise, gemm   the methods, which share `zones` and `writer`
    packing, packer    their weights
direct             oneDNN, for what none of them takes
"""
