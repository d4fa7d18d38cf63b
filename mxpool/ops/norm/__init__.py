"""Channels-last normalizations. BatchNorm takes the residual sum and the activation after it."""
