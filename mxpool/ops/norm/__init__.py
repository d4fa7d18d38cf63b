"""Channels-last batch normalization, with the residual sum and the activation after it."""
