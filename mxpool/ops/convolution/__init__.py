"""Channels-last convolution and deconvolution on the CPU, and the stages that fuse with them."""
